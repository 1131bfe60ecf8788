"""Segment scans with a trained model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from densefield.datasets.cases import Case
from densefield.datasets.inputs import find_cases
from densefield.datasets.loading import LoadedCase, open_case
from densefield.datasets.splits import Part
from densefield.devices import is_out_of_memory
from densefield.images.axes import checked_axes
from densefield.images.files import open_image
from densefield.images.formats.dicom import segmentation
from densefield.images.formats.ome_zarr import is_store
from densefield.images.guards import first_few
from densefield.images.image import Image
from densefield.images.labels import as_label_map
from densefield.images.lazy import LazyImage
from densefield.images.names import is_image
from densefield.images.voxel_size import checked_voxel_size
from densefield.model.config import ModelConfig
from densefield.model.inference import PredictOptions, turn_for_model
from densefield.model.model import load
from densefield.options.base import Precision
from densefield.outputs.checks import check_not_among_inputs
from densefield.outputs.ledger import Ledger
from densefield.outputs.progress import note
from densefield.outputs.result_files import DICOM_SEG, MASKS, ResultFiles, as_paths
from densefield.prediction.measurements import NOTE, case_measurements, sum_labels
from densefield.prediction.memory import whole_bytes
from densefield.prediction.report import check_summary, write_summary
from densefield.prediction.shared_model import SharedModel
from densefield.prediction.tiles import predict_tiles
from densefield.prediction.training_scans import TrainingScans
from densefield.tiling.batch import check_records, run_batch
from densefield.tiling.job import TiledJob
from densefield.tiling.manifest import TileManifest
from densefield.tiling.runner import Runner

_IDENTITY_LENGTH = 16
_FIRST_SMALLER_TILE = 128
_LAST_SMALLER_TILE = 16


def predict(
    run: str | Path,
    inputs: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    probabilities: bool = False,
    crf: bool = True,
    postprocess: bool = True,
    mirror: bool = False,
    precision: Precision | None = None,
    split: Part | None = None,
    channels: Sequence[str] | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    allow_unusual: bool = False,
    format: str | None = None,
    tile: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> list[Path]:
    """Write a label map for each scan in `inputs` to `out`, and return their paths.

    Each has its scan's grid and the training labels' values.

    A folder also gets measurements.csv, with each label's size and each case's trust, and measurements.html, which
    shows the least trusted cases. Both cover all the results in it.

    A scan that fails does not stop the others: all failures are raised together at the end.

    Args:
        run: The folder that `train` wrote.
        inputs: Images, folders of them, or data sets.
        out: A folder or, for one scan, a file.
        probabilities: Also write each label's probability, to the subfolder `probabilities`.
        crf, postprocess, mirror, precision: As in `Model.predict`.
        split: Which cases of a data set. By default its test cases, or else those that `train` held out, or else
            all.
        channels: The names of the inputs' files or columns, in the order of the model's channels.
        axes: For arrays that do not name theirs. By default those given in training.
        voxel_size: In millimetres, slowest axis first, for files that state none.
        allow_unusual: Segment a scan even if it is far from all that the model was trained on.
        format: Such as "zarr", "seg.nrrd" or, for DICOM scans, "dicom-seg". By default that of each input.
            "masks" adds a file for each label, in the subfolder `masks`.
        tile: Work in tiles of this many voxels a side. By default only a scan that would not fit in memory is tiled.
        scheduler: The address of a Dask scheduler, whose workers then do the tiles.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        overwrite: Replace earlier results. In a folder, those are only the files that densefield wrote there.

    Example:
        paths = densefield.predict("run", "hippocampus/imagesTs", out="predicted")
    """
    runner = Runner(tile, scheduler, device, progress=progress)
    model = SharedModel(load(run, device=runner.device), Path(run), device)
    config = model.get().description
    options = PredictOptions(
        probabilities=probabilities,
        crf=crf,
        postprocess=postprocess,
        mirror=mirror,
        precision=precision,
        allow_unusual=allow_unusual,
    )
    options.check(config)
    out = Path(out)
    sources = as_paths(inputs)
    axes = checked_axes(axes) or config.axes
    voxel_size = checked_voxel_size(voxel_size)
    known = TrainingScans(Path(run), axes=axes)
    cases, protected = find_cases(sources, config.needs, channels=channels, split=split, resplit=known.with_run_splits)
    cases = [replace(case, axes=axes, voxel_size=voxel_size) for case in cases]
    outputs = _result_files(cases, out, config, probabilities, format)

    predictor = Predictor(model, runner, options, known)
    ledger = None if _is_file(out) else Ledger(out)
    records = [predictor.record(case, files, overwrite, ledger) for case, files in zip(cases, outputs, strict=True)]
    check_records(records, inputs=[*sources, *protected], overwrite=overwrite)
    if ledger is None:
        # The file may lie beside a scan that was named alone, since no later command reads that folder as a whole.
        check_not_among_inputs(out.parent, (), sources)
    else:
        check_not_among_inputs(out, protected)
        _check_one_model(ledger, predictor.source, outputs)
        check_summary(out, [*sources, *protected])
        # So that `evaluate` misses a test case that fails, though the data set itself does not call it one.
        held_out = [files for case, files in zip(cases, outputs, strict=True) if known.listed_split(case) == "test"]
        ledger.expect({files.labels: {"split": "test"} for files in held_out})
    try:
        predictor.run(cases, records)
    except ValueError:  # the other cases have their results
        with suppress(OSError):  # such as a full disk, which the first error names already
            predictor.summarize(ledger)
        raise
    predictor.summarize(ledger)
    return [files.labels for files in outputs]


@dataclass(frozen=True)
class Predictor:
    """Segments cases and writes their results: each in memory or, if it would not fit, in tiles."""

    model: SharedModel
    runner: Runner
    options: PredictOptions
    known: TrainingScans | None = None
    _whole_scans: dict[Path, Case] = field(default_factory=dict)  # by their results

    @property
    def source(self) -> str:
        """What makes the results, so that a folder holds those of one model."""
        config = self.model.get().description
        source = self.model.identity[:_IDENTITY_LENGTH]
        if config.crf is not None and not self.options.crf:
            source += " without its CRF"
        if config.largest_component and not self.options.postprocess:
            source += " without post-processing"
        if self.options.mirror:
            source += " with mirroring"
        return source

    def record(self, case: Case, files: ResultFiles, overwrite: bool, ledger: Ledger | None) -> TileManifest:
        """Return the manifest of one case's job, by which a stopped run is recognised."""
        inputs = list(case.images)
        if case.mask is not None:
            inputs.append(case.mask)
        settings = vars(self.options) | {"axes": case.axes, "size": case.voxel_size, "masks": bool(files.masks)}
        del settings["allow_unusual"]  # which changes no result
        recipe = {"model": self.model.identity, "settings": settings}
        record = TileManifest(files, inputs, recipe, self.runner.tile, overwrite, ledger)
        if ledger is not None:
            config = self.model.get().description
            record.note["source"] = self.source
            record.note["label_names"] = dict(zip(config.label_values, config.label_names, strict=True))
        return record

    def run(self, cases: Sequence[Case], records: Sequence[TileManifest]) -> None:
        with self.runner:
            run_batch(self._predict, cases, records, task="Predicting", progress=self.runner.progress)

    def summarize(self, ledger: Ledger | None) -> None:
        if ledger is not None:
            write_summary(ledger.folder, self.model.get().description, self.source, self._whole_scans)

    def _predict(self, case: Case, record: TileManifest) -> None:
        if record.is_finished:
            return
        runner = self.runner
        while not self._fits_in_memory(runner, case, record):
            side = _FIRST_SMALLER_TILE
            if runner.tile is not None:
                side = runner.tile // 2
            if side < _LAST_SMALLER_TILE:
                raise ValueError("out of memory, even in small tiles. Free some memory, or choose another --device.")
            note(f"{case.name}: out of memory. Starting it again in tiles of {side}.", show=runner.progress)
            record.discard_tiles()
            runner = runner.with_tile(side)

    def _fits_in_memory(self, runner: Runner, case: Case, record: TileManifest) -> bool:
        """Predict the case, and return False if memory ran out. The error's traceback would hold that memory."""
        try:
            self._predict_with(runner, case, record)
        except (MemoryError, RuntimeError) as error:
            # Once a job is under way, its tiles do fit, and they are worth more than going on unasked.
            is_under_way = record.finished_tiles > runner.tiles_at_once or (record.is_begun and record.written)
            if is_under_way or not is_out_of_memory(error):
                raise
            return False
        return True

    def _predict_with(self, runner: Runner, case: Case, record: TileManifest) -> None:
        model = self.model.get()
        on_disk = self._open_if_tiled(runner, case, record)
        opened = open_case(replace(case, label=None), on_disk)
        if on_disk is None and not self._needs_tiles(runner, opened.grid, record):
            loaded = opened.loaded()
            del opened  # which holds a second copy of channels that came from several files
            result = model.predict(loaded.image, mask=loaded.mask, **vars(self.options))
            self._note_split(record, case, loaded.image, loaded)
            if record.ledger is not None:
                codes = as_label_map(result.labels, record.files.labels).data[0]
                sums = sum_labels(codes, loaded.image.data, list(model.description.reported))
                record.note[NOTE] = case_measurements(case.name, loaded.image, sums, result.possible_voxels)
                self._whole_scans[record.files.labels] = case
            with record.writing():
                record.files.write(result.labels, result.probabilities)
            return
        stored_grid = opened.grid
        self._note_split(record, case, stored_grid, None)
        opened = opened.turned(partial(turn_for_model, config=model.description))
        with record.begun():
            name = None if record.ledger is None else case.name
            predict_tiles(TiledJob(record, runner, stored_grid), self.model, opened, self.options, name)

    def _note_split(self, record: TileManifest, case: Case, grid: Image, loaded: LoadedCase | None) -> None:
        """Leave word for `evaluate` of whether the model has seen this scan."""
        if self.known is None or record.ledger is None:
            return
        split = self.known.split_of(case, grid, loaded)
        if split is not None:
            record.note["split"] = split

    def _open_if_tiled(self, runner: Runner, case: Case, record: TileManifest) -> LazyImage | None:
        """Return the case's first file, if it can be read in parts and needs to be."""
        try:
            first = open_image(case.images[0], axes=case.axes)
        except (ValueError, OSError):
            return None  # `open_case` reports it, with the faults of the case's other files
        if first is not None and self._needs_tiles(runner, first.grid, record):
            return first
        return None

    def _needs_tiles(self, runner: Runner, grid: Image, record: TileManifest) -> bool:
        if runner.is_forced or record.is_begun:
            return True
        return whole_bytes(self.model.get().description, grid, self.options.probabilities) > runner.memory


def _check_one_model(ledger: Ledger, source: str, outputs: Sequence[ResultFiles]) -> None:
    """Refuse to leave another model's results beside the new ones, where they would be scored and used as one set."""
    replaced = {files.labels for files in outputs}
    others = []
    for path, other_source in ledger.notes("source").items():
        if other_source != source and path not in replaced:
            others.append(path.name)
    if others:
        raise FileExistsError(
            f"{ledger.folder} holds results of another model, or of this one with other options, which would be "
            f"mixed with the new ones: {first_few(others)}. Delete them, or choose another --out."
        )


def _is_file(out: Path) -> bool:
    """Tell whether `out` names one result. A Zarr store is a folder, and a folder may be named like a file."""
    return is_image(out) and (not out.is_dir() or is_store(out))


def _result_files(
    cases: Sequence[Case], out: Path, config: ModelConfig, probabilities: bool, format: str | None
) -> list[ResultFiles]:
    is_file = _is_file(out)
    if is_file and len(cases) > 1:
        raise ValueError(f"There are {len(cases)} scans, but {out} is named like a file. Give a folder for --out.")
    if format is None and is_file and out.name.lower().endswith(segmentation.SUFFIX):
        format = DICOM_SEG
    format_name = str(format).strip().lower()
    outputs = []
    if format_name == DICOM_SEG:
        for case in cases:
            path = out
            if not is_file:
                path = out / f"{case.name}{segmentation.SUFFIX}"
            outputs.append(ResultFiles.for_series(path, case.images[0], probabilities))
        return outputs

    wants_masks = format_name == MASKS
    if is_file and wants_masks:
        raise ValueError(f"--format {MASKS} writes several files, but {out} is named like one. Give a folder.")
    if is_file:
        return [ResultFiles.at(out, probabilities, format)]
    if wants_masks:
        format = None  # the label map and its masks take the scan's
    for case in cases:
        files = ResultFiles.in_folder(out, case.name, case.images[0], probabilities, config.label_values, format)
        with_masks = files.with_masks(config.reported)
        # Earlier masks would pass for those of the new label map, so they are written again.
        if wants_masks or any(path.exists() for path in with_masks.masks.values()):
            files = with_masks
        outputs.append(files)
    return outputs
