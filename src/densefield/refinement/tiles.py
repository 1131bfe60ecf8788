"""Refine a case tile by tile. This adds storage, resuming and workers to the steps in `plan.py`."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from densefield.crf.halo import reach
from densefield.devices import choose_device_name
from densefield.images.image import Image
from densefield.images.lazy import Window
from densefield.images.prediction import label_image, probability_image
from densefield.images.windows import grown, within
from densefield.refinement.cases import ReorientedCase
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.plan import (
    RefinementInput,
    RefinementPlan,
    check_channel_count,
    plan_refinement,
    typical_part,
)
from densefield.refinement.settings import parse_settings
from densefield.tiling.channels import Channels
from densefield.tiling.job import TiledJob
from densefield.tiling.manifest import TileManifest
from densefield.tiling.sizing import Cost, Sides
from densefield.tiling.store import TileStore

# The side of a tile with its halo, by the number of axes. The true halo is known only once the settings are, and they
# need the input to be readable first.
_TYPICAL_READ = {2: 2048, 3: 160}


def refine_tiles(
    job: TiledJob, case: ReorientedCase, kind: Kind, settings: RefineSettings, *, probabilities: bool
) -> None:
    """Run the tiles that the job still lacks, and write its outputs."""
    check_channel_count(case.channels)  # before any input is copied
    inputs = _readable_input(job, case, kind, settings)
    decisions = job.record.remembered("plan", partial(_decide, job, inputs))
    plan = RefinementPlan(inputs, tuple(decisions["label_values"]), decisions["statistics"])
    halo = tuple(decisions["halo"])

    def footprint(tile: tuple[int, ...]) -> Cost:
        sides = zip(tile, halo, inputs.shape, strict=True)
        voxels = math.prod(min(side + 2 * margin, size) for side, margin, size in sides)
        return Cost(voxels / math.prod(tile), voxels * decisions["bytes_a_voxel"])

    tile = job.tile("result", Sides(inputs.shape), footprint)

    # One voxel of each output shows the job its type and its header.
    one_voxel = (1,) * len(inputs.shape)
    header = replace(case.prediction.grid, data=np.zeros((1, *one_voxel), np.uint8))
    label_voxel = label_image(header, header.data[0], plan.label_values)
    probability_voxel = None
    if probabilities:
        channels = case.result_channels(kind, plan.label_values)
        probability_voxel = probability_image(header, np.zeros((channels, *one_voxel), np.float32), plan.label_values)
    label_store, probability_store = job.outputs(inputs.shape, tile, label_voxel, probability_voxel)

    complete_settings = parse_settings(decisions["settings"])
    work = _TileRefinement(
        plan, complete_settings, halo, job.runner.worker_device, header, label_store, probability_store
    )
    job.run_tiles(work, footprint(tile).memory)
    job.write_outputs()


def recorded_outcome(record: TileManifest) -> tuple[RefineSettings, int]:
    """The settings that a finished job got, and how many voxels it changed."""
    return parse_settings(record["plan"]["settings"]), record["finished"]


def _readable_input(job: TiledJob, case: ReorientedCase, kind: Kind, settings: RefineSettings) -> RefinementInput:
    """The case in a form from which workers can read windows cheaply."""
    grid = case.prediction.grid
    axes = grid.data.ndim - 1
    reads = (max(job.runner.tile or 0, _TYPICAL_READ[axes]),) * axes
    prediction = job.readable("prediction0", case.prediction.voxels, grid.data.dtype, reads)
    image = None
    if case.images:
        image = Channels.of(job, "image", case.images, reads)
    return case.as_input(prediction, image, kind, settings)


def _decide(job: TiledJob, inputs: RefinementInput) -> dict[str, Any]:
    """All that is decided once for the whole image, as the manifest stores it."""
    plan, sample = plan_refinement(inputs, job.scan, in_tiles=True)
    assert sample is not None
    refiner, whole_image = typical_part(plan, sample, partial(job.run, "Measuring structures"), job.runner.device)
    settings = refiner.complete(inputs.settings, whole_image)
    kernels = refiner.kernels(settings)
    position_sigmas = [kernel.position_sigma for kernel in kernels]
    halo = reach(position_sigmas, settings.iterations or 0, (1,) * len(inputs.shape))
    return {
        "label_values": plan.label_values,
        "statistics": plan.statistics,
        "settings": vars(settings),
        "halo": [side + math.ceil(max(inputs.strides, default=0)) for side in halo],
        "bytes_a_voxel": refiner.measured_bytes(kernels),
    }


@dataclass(frozen=True)
class _TileRefinement:
    """A worker's task: refine one tile with its halo, store the tile, and return how many of its voxels changed."""

    plan: RefinementPlan
    settings: RefineSettings
    halo: tuple[int, ...]
    device: str | None
    header: Image
    labels: TileStore
    probabilities: TileStore | None

    def __call__(self, tile: Window) -> int:
        window = grown(tile, self.halo, self.plan.input.shape)
        refiner = self.plan.refiner([window], choose_device_name(self.device))
        result = refiner.refine(self.settings, within(tile, window), probabilities=self.probabilities is not None)
        self.labels.write(tile, label_image(self.header, result.classes, self.plan.label_values).data)
        if self.probabilities and result.probabilities is not None:
            channels = self.probabilities.shape[0]
            self.probabilities.write(tile, result.probabilities[-channels:])
        return result.changed
