"""Refine predictions that lie in files."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from densefield.datasets.references import is_one_image
from densefield.images.files import WRITABLE
from densefield.images.formats.arrays import is_array
from densefield.images.guards import TooLarge
from densefield.images.label_codes import as_drawn
from densefield.images.names import suffix_of
from densefield.outputs.checks import check_not_among_inputs
from densefield.outputs.progress import counted
from densefield.outputs.result_files import Paths, ResultFiles, as_paths
from densefield.preprocessing.resampling import as_label_values
from densefield.refinement.cases import ReorientedCase, load_upright, open_upright
from densefield.refinement.inputs import PredictedCase
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.pairing import find_predictions
from densefield.refinement.refiner import usual_bytes
from densefield.refinement.settings import SettingsSource, choose_settings, plain_numbers
from densefield.refinement.tiles import outcome, refine_tiles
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


def refine_files(
    prediction: str | Path,
    images: Paths = None,
    *,
    out: str | Path,
    kind: Kind = "probabilities",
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
        spacing: In millimetres, for files that state none.
        probabilities: Also write the probabilities, to the subfolder `probabilities` beside the label maps.
        channels: The files or columns of a data set to use as the image.
        axes: For arrays that do not name theirs.
        format, tile, scheduler: As for `predict`.
    """
    chosen, runner = choose_settings(settings, options, kind), Runner(tile, scheduler, device, progress=progress)
    source, out = Path(prediction), Path(out)
    found = find_predictions(
        source,
        as_paths(images),
        is_labels=kind == "labels",
        channels=channels,
        tuned_channels=chosen.channel_names,
        axes=axes,
    )
    chosen.check_channel_order(found.channel_names)
    cases, inputs = found.cases, found.protected
    recipe = {"settings": [vars(chosen), kind, plain_numbers({"spacing": spacing}), probabilities, axes]}
    in_folder = not is_one_image(source)
    records = [
        TileManifest(
            _result_files(case, out, in_folder, probabilities, format), case.files, recipe, runner.tile, overwrite
        )
        for case in cases
    ]
    check_records(records, inputs=inputs, overwrite=overwrite)
    if not is_one_image(out):
        check_not_among_inputs(out, inputs, [source])
    task = f"Refining on {', '.join(found.channel_names)}" if found.channel_names else "Refining"
    with runner:
        jobs = counted(list(zip(cases, records, strict=True)), task, show=progress and len(cases) > 1)
        return run_batch(_Refining(runner, kind, chosen, spacing, probabilities), jobs, out)


def _result_files(
    case: PredictedCase, out: Path, in_folder: bool, probabilities: bool, format: str | None
) -> ResultFiles:
    is_file = suffix_of(out) in WRITABLE
    if in_folder and is_file and not out.is_dir():
        raise ValueError(f"The predictions are a folder, but {out} is named like a file. Give a folder for --out.")
    if in_folder or not out.suffix or (out.is_dir() and not is_file):
        grid = case.grid_file
        return ResultFiles.in_folder(
            out, case.name, grid.with_suffix(".npy") if is_array(grid) else grid, probabilities, format=format
        )
    return ResultFiles.at(out, probabilities, format)


@dataclass(frozen=True)
class _Refining:
    runner: Runner
    kind: Kind
    settings: RefineSettings
    spacing: Sequence[float] | None
    probabilities: bool

    def __call__(self, case: PredictedCase, record: TileManifest) -> Refined:
        needs_tiles = partial(self._needs_tiles, record)
        if (upright := open_upright(case, self.kind, self.spacing, needs_tiles)) is None:
            upright = self._load(case)
            if not needs_tiles(upright.prediction.voxels.shape, upright.channels):
                # Only the voxels show how many labels there are, and how large the lattice is.
                with suppress(TooLarge):
                    return self._refine_whole(upright, record)
        if not record.is_finished:
            with record.begun():
                job = TiledJob(record, self.runner, upright.stored)
                refine_tiles(job, upright, self.kind, self.settings, probabilities=self.probabilities)
        return Refined(record.files.labels, *outcome(record), math.prod(upright.stored.data.shape[1:]))

    def _load(self, case: PredictedCase) -> ReorientedCase:
        try:
            return load_upright(case, self.kind, self.spacing)
        except TooLarge as error:
            error.add_note(
                "To be read in parts, the case's files must be Zarr, HDF5, TIFF or .npy, with no doubt about their "
                "axes: give --axes, such as CZYX or YXC."
            )
            raise

    def _needs_tiles(self, record: TileManifest, shape: tuple[int, ...], channels: int) -> bool:
        needed = usual_bytes(shape[1:], max(shape[0], 2), channels)
        return self.runner.is_forced or record.is_begun or needed > self.runner.memory

    def _refine_whole(self, case: ReorientedCase, record: TileManifest) -> Refined:
        refiner = case.refiner(self.kind, self.settings, self.runner.device)
        values = refiner.unary.label_values
        if math.prod(refiner.shape) * refiner.bytes_a_voxel > self.runner.memory:
            raise TooLarge
        if case.is_grey_photo:
            refiner.suit_colour_settings(self.settings)
        settings = refiner.complete(self.settings)
        classes, scores, changed = refiner.outcome(settings, probabilities=self.probabilities)
        labels = as_drawn(case.as_stored(as_label_values(classes, values)[None]), values)
        kept = None if scores is None else case.as_stored(scores[int(case.is_foreground(self.kind)) :])
        record.check_outputs()
        record.files.write(labels, kept and replace(kept, palette={}, label_names={}))
        return Refined(record.files.labels, settings, changed, classes.size)
