"""Refine predictions that lie in files."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from densefield.datasets.references import is_one_image
from densefield.images.files import WRITABLE
from densefield.images.formats.arrays import is_array
from densefield.images.guards import TooLarge
from densefield.images.names import suffix_of
from densefield.images.orientation import align
from densefield.images.prediction import label_image, probability_image
from densefield.outputs.checks import check_not_among_inputs
from densefield.outputs.ledger import Ledger, noted_splits
from densefield.outputs.result_files import Paths, ResultFiles, as_paths
from densefield.refinement.cases import ReorientedCase, given_voxel_size, open_upright
from densefield.refinement.inputs import IsLarge, PredictedCase
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.pairing import find_predictions
from densefield.refinement.refiner import usual_bytes
from densefield.refinement.settings import SettingsSource, choose_settings, plain_numbers
from densefield.refinement.tiles import recorded_outcome, refine_tiles
from densefield.tiling.batch import check_records, run_batch
from densefield.tiling.job import TiledJob
from densefield.tiling.manifest import TileManifest
from densefield.tiling.runner import Runner


@dataclass(frozen=True)
class Refined:
    """One case's label map, the settings that it got, and how many of its voxels changed their label."""

    path: Path
    settings: RefineSettings
    changed: int
    voxels: int
    was_upsampled: bool


def refine_files(
    prediction: str | Path,
    images: Paths = None,
    *,
    out: str | Path,
    kind: Kind = "probabilities",
    voxel_size: Sequence[float] | None = None,
    spacing: Sequence[float] | None = None,
    settings: SettingsSource = None,
    probabilities: bool = False,
    channels: Sequence[str] | None = None,
    axes: str | None = None,
    format: str | None = None,
    tile: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> list[Refined]:
    """Write a refined label map for a file, or for each file in a folder. The other arguments are `refine`'s.

    A case that fails does not stop the others: all failures are raised together at the end.

    Args:
        images: A file, folder or data set, or several, each of which adds its channels.
        out: A file for a file, and a folder for a folder.
        voxel_size: In millimetres, for files that state none. `spacing` is another name for it.
        probabilities: Also write the probabilities, to the subfolder `probabilities` beside the label maps.
        channels: The files or columns of a data set to use as the image.
        axes: For arrays that do not name theirs.
        format, tile, scheduler: As for `predict`.
    """
    settings = choose_settings(settings, options, kind)
    spacing = given_voxel_size(voxel_size, spacing)
    runner = Runner(tile, scheduler, device, progress=progress)
    source = Path(prediction)
    out = Path(out)
    predictions = find_predictions(
        source,
        as_paths(images),
        is_labels=kind == "labels",
        channels=channels,
        tuned_channels=settings.channel_names,
        axes=axes,
    )
    settings.check_channel_order(predictions.channel_names)

    recipe = {"settings": [vars(settings), kind, plain_numbers({"spacing": spacing}), probabilities, axes]}
    is_folder = _is_folder(out, source)
    ledger = Ledger(out) if is_folder else None
    splits = noted_splits(source)
    records = []
    for case in predictions.cases:
        files = _result_files(case, out, is_folder, probabilities, format)
        record = TileManifest(files, case.files, recipe, runner.tile, overwrite, ledger)
        if case.name in splits:  # so that `evaluate` still knows which scans the model has seen
            record.note["split"] = splits[case.name]
        records.append(record)
    check_records(records, inputs=predictions.protected, overwrite=overwrite)
    if not is_one_image(out):
        check_not_among_inputs(out, predictions.protected, [source])

    task = "Refining"
    if predictions.channel_names:
        task += f" on {', '.join(predictions.channel_names)}"
    refine_case = _CaseRefinement(runner, kind, settings, spacing, probabilities)
    with runner:
        return run_batch(refine_case, predictions.cases, records, task=task, progress=progress and len(records) > 1)


def _is_folder(out: Path, source: Path) -> bool:
    """Whether `out` names a folder, as it must if the predictions in `source` are one."""
    is_named_like_file = suffix_of(out) in WRITABLE
    if is_one_image(source):
        return not out.suffix or (out.is_dir() and not is_named_like_file)
    if is_named_like_file and not out.is_dir():
        raise ValueError(f"The predictions are a folder, but {out} is named like a file. Give a folder for --out.")
    return True


def _result_files(
    case: PredictedCase, out: Path, is_folder: bool, probabilities: bool, format: str | None
) -> ResultFiles:
    if not is_folder:
        return ResultFiles.at(out, probabilities, format)
    format_source = case.grid_file
    if is_array(format_source):
        format_source = format_source.with_suffix(".npy")
    return ResultFiles.in_folder(out, case.name, format_source, probabilities, format=format)


@dataclass(frozen=True)
class _CaseRefinement:
    """Opens a case, refines it as one tile if that fits in memory and otherwise as many, and writes the result."""

    runner: Runner
    kind: Kind
    settings: RefineSettings
    spacing: Sequence[float] | None
    probabilities: bool

    def __call__(self, files: PredictedCase, record: TileManifest) -> Refined:
        needs_tiles = partial(self._needs_tiles, record)
        case = self._open(files, needs_tiles)
        if not needs_tiles(case.prediction.voxels.shape, case.channels):
            # Only the voxels show how many labels there are, and how large the lattice is.
            with suppress(TooLarge):
                return self._in_one_tile(case, record)
        return self._in_tiles(case, record)

    def _needs_tiles(self, record: TileManifest, shape: tuple[int, ...], channels: int) -> bool:
        if self.runner.is_forced or record.is_begun:
            return True
        classes = max(shape[0], 2)
        return usual_bytes(shape[1:], classes, channels) > self.runner.memory

    def _open(self, files: PredictedCase, is_large: IsLarge) -> ReorientedCase:
        try:
            return open_upright(files, self.kind, self.spacing, is_large)
        except TooLarge as error:
            error.add_note(
                "To be read in parts, the case's files must be Zarr, HDF5, TIFF or .npy, with no doubt about their "
                "axes: give --axes, such as CZYX or YXC."
            )
            raise

    def _in_one_tile(self, case: ReorientedCase, record: TileManifest) -> Refined:
        refiner = case.refiner(self.kind, self.settings, self.runner.device)
        if math.prod(refiner.shape) * refiner.bytes_a_voxel > self.runner.memory:
            raise TooLarge
        settings = refiner.complete(self.settings)
        result = refiner.refine(settings, probabilities=self.probabilities)

        grid = case.prediction.grid
        label_values = refiner.unary.label_values
        labels = align(label_image(grid, result.classes, label_values), like=case.stored)
        probabilities = None
        if result.probabilities is not None:
            channels = case.result_channels(self.kind, label_values)
            scores = probability_image(grid, result.probabilities[-channels:], label_values)
            probabilities = align(scores, like=case.stored)
        with record.writing():
            record.files.write(labels, probabilities)
        return Refined(record.files.labels, settings, result.changed, result.classes.size, bool(case.strides))

    def _in_tiles(self, case: ReorientedCase, record: TileManifest) -> Refined:
        if not record.is_finished:
            with record.begun():
                job = TiledJob(record, self.runner, case.stored)
                refine_tiles(job, case, self.kind, self.settings, probabilities=self.probabilities)
        settings, changed = recorded_outcome(record)
        voxels = math.prod(case.stored.data.shape[1:])
        return Refined(record.files.labels, settings, changed, voxels, bool(case.strides))
