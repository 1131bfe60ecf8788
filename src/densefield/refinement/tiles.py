"""Another model's output, refined tile by tile."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from densefield.crf.halo import reach
from densefield.devices import choose_device
from densefield.images.image import Image
from densefield.images.label_codes import as_drawn
from densefield.images.lazy import Window, whole
from densefield.images.windows import grown, within
from densefield.preprocessing.intensities import PerImage
from densefield.preprocessing.resampling import as_label_values
from densefield.preprocessing.statistics import intensity_scales
from densefield.refinement.cases import ReorientedCase
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.refiner import check_channel_count
from densefield.refinement.settings import parse_settings
from densefield.refinement.survey import Source, survey_prediction, typical_part
from densefield.tiling.channels import Channels
from densefield.tiling.job import TiledJob
from densefield.tiling.manifest import TileManifest
from densefield.tiling.sizing import Cost, Sides
from densefield.tiling.store import TileStore

# The halo is known only once the settings are, and they need the input to be readable first.
_TYPICAL_READ = {2: 2048, 3: 160}


def refine_tiles(
    job: TiledJob, case: ReorientedCase, kind: Kind, given: RefineSettings, *, probabilities: bool
) -> None:
    grid = case.prediction.grid
    shape = grid.data.shape[1:]
    check_channel_count(case.channels)
    reads = (max(job.runner.tile or 0, _TYPICAL_READ[len(shape)]),) * len(shape)
    prediction = Channels.of(job, "prediction", [(case.case.prediction, case.prediction)], reads)
    image = Channels.of(job, "image", case.images, reads) if case.images else None
    source = Source(prediction, image, kind, given, grid.spacing, case.in_millimetres, case.is_grey_photo)

    plan = job.record.remembered("plan", lambda: _plan(job, source))
    source = replace(source, label_values=tuple(plan["label_values"]), statistics=plan["statistics"])
    halo = tuple(plan["halo"])

    def footprint(tile: tuple[int, ...]) -> Cost:
        voxels = math.prod(min(side + 2 * more, size) for side, more, size in zip(tile, halo, shape, strict=True))
        return Cost(voxels / math.prod(tile), voxels * plan["bytes_a_voxel"])

    tile = job.tile("result", Sides(shape), footprint)
    voxel, channels = (1,) * len(shape), len(source.label_values) - case.is_foreground(kind)
    header = replace(grid, data=np.zeros((1, *voxel), np.uint8))
    labels = _drawn(header, header.data[0], source.label_values)
    scores = replace(grid, data=np.zeros((channels, *voxel), np.float32), palette={}, label_names={})
    outputs = job.outputs(shape, tile, labels, scores if probabilities else None)
    work = _Tile(source, parse_settings(plan["settings"]), halo, job.runner.worker_device, header, *outputs)
    job.fill(work, footprint(tile).memory)


def outcome(record: TileManifest) -> tuple[RefineSettings, int]:
    """Of a finished job: the settings that it got, and how many voxels it changed."""
    return parse_settings(record["plan"]["settings"]), record["finished"]


def _plan(job: TiledJob, source: Source) -> dict[str, Any]:
    """All that is decided once for the whole image."""
    values, sample = survey_prediction(job, source)
    statistics: list = []
    if source.image:
        kinds = [PerImage()] * source.image.shape[0]
        statistics = intensity_scales(source.image, kinds, job.scan, whole(source.shape))
    source = replace(source, label_values=values, statistics=statistics)
    refiner, beyond = typical_part(job, source, sample)
    settings = refiner.complete(source.options, beyond)
    kernels = refiner.kernels(settings)
    return {
        "label_values": values,
        "statistics": statistics,
        "settings": vars(settings),
        "halo": reach([kernel.position_sigma for kernel in kernels], settings.iterations, (1,) * len(source.shape)),
        "bytes_a_voxel": refiner.measured_bytes(kernels),
    }


def _drawn(grid: Image, classes: np.ndarray, values: tuple[int, ...]) -> Image:
    return as_drawn(replace(grid, data=as_label_values(classes, values)[None]), values)


@dataclass(frozen=True)
class _Tile:
    source: Source
    settings: RefineSettings
    halo: tuple[int, ...]
    device: str | None
    header: Image
    labels: TileStore
    probabilities: TileStore | None

    def __call__(self, tile: Window) -> int:
        window = grown(tile, self.halo, self.source.shape)
        refiner = self.source.refiner([window], choose_device(self.device))
        classes, scores, changed = refiner.outcome(
            self.settings, within(tile, window), probabilities=self.probabilities is not None
        )
        self.labels.write(tile, _drawn(self.header, classes, self.source.label_values).data)
        if self.probabilities and scores is not None:
            self.probabilities.write(tile, scores[-self.probabilities.shape[0] :])
        return changed
