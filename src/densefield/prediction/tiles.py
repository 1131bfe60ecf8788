"""Segment a scan that is too large for memory: the steps of `model/inference.py`, with storage and workers.

No seam shows, because the intensity statistics, the coordinates of the network's windows and of the CRF's lattice, and
the connected components are all those of the whole scan.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from densefield.datasets.loading import OpenedCase, empty_mask
from densefield.images.image import Image
from densefield.images.lazy import Voxels, Window, whole
from densefield.images.windows import sizes_of
from densefield.model.config import ModelConfig
from densefield.model.inference import (
    ModelInput,
    PredictOptions,
    PreparedInput,
    network_logits,
    one_voxel_of,
    plan_tiles,
    segment_tile,
)
from densefield.model.postprocessing import label_image, probability_image
from densefield.model.tile_plan import TilePlan
from densefield.prediction.components import keep_largest_in_tiles, sum_labels_in_tiles
from densefield.prediction.measurements import NOTE, case_measurements
from densefield.prediction.memory import ModelCosts
from densefield.prediction.shared_model import SharedModel
from densefield.preprocessing.pipeline import Scales
from densefield.tiling.channels import Channels
from densefield.tiling.job import TiledJob, batches
from densefield.tiling.logit_cache import LogitCache
from densefield.tiling.manifest import TILES
from densefield.tiling.store import TileStore, copying


def predict_tiles(
    job: TiledJob, model: SharedModel, case: OpenedCase, options: PredictOptions, name: str | None
) -> None:
    """Segment a case that is turned for the model, and write the job's outputs. With a `name`, measure it too."""
    config = model.get().description
    grid = case.grid
    shape = grid.data.shape[1:]
    probabilities = options.probabilities
    allow_unusual = options.allow_unusual
    crfs = [member.crf for member in model.get().members if options.crf and member.crf is not None]
    plan = plan_tiles(config, grid, has_mask=case.mask is not None, allow_unusual=allow_unusual, crfs=crfs)

    costs = ModelCosts(config, plan, probabilities)
    is_given = job.runner.tile is not None
    network_tile = job.tile("network", costs.network_sides(is_given=is_given), costs.network)
    result_tile = job.tile("result", costs.result_sides(shape, is_given=is_given), costs.result)
    label_store, probability_store = _output_stores(job, config, grid, result_tile, probabilities)

    scan = _readable_input(job, case, config, plan, result_tile)
    measure = partial(_check_and_measure, job, case, scan, allow_unusual)
    # A run that was allowed an unusual scan has not checked it for one that is not.
    key = "unchecked scales" if allow_unusual else "checked scales"
    prepared = PreparedInput(scan, job.record.remembered(key, measure))

    logits = NetworkLogits(model, prepared, options)
    logit_store = TileStore(job.record.scratch, f"{TILES}-network", logits.shape, network_tile)
    network_step = copying(logits, np.dtype(np.float32), logit_store, costs.network(network_tile).memory)
    cache = LogitCache(network_step, logit_store, partial(_logits_needed, plan))
    work = PredictionTask(model, prepared, logit_store, options, label_store, probability_store)
    possible_voxels = job.run_tiles(work, costs.result(result_tile).memory, cache)
    if options.postprocess:
        keep_largest_in_tiles(job, config, scan.header, label_store, probability_store)
    if name is not None:
        sums = sum_labels_in_tiles(job, config, scan.header, label_store, scan.image)
        job.record.note[NOTE] = case_measurements(name, grid, sums, possible_voxels)
    job.write_outputs()


@dataclass(frozen=True)
class NetworkLogits:
    """The `Voxels` of the network's logits for the whole scan, each window of which is computed when it is read."""

    model: SharedModel
    prepared: PreparedInput
    options: PredictOptions

    @property
    def shape(self) -> tuple[int, ...]:
        scan = self.prepared.scan
        return (scan.config.logit_channels, *scan.plan.model_shape)

    @property
    def block(self) -> tuple[int, ...]:
        return self.prepared.scan.plan.patch

    def read(self, window: Window) -> np.ndarray:
        return network_logits(self.model.get(), self.prepared, window, self.options).contiguous().cpu().numpy()


@dataclass(frozen=True)
class PredictionTask:
    """What a worker does for one tile of the result: segment it from the stored logits, and store what it gives."""

    model: SharedModel
    prepared: PreparedInput
    logits: TileStore
    options: PredictOptions
    labels: TileStore
    probabilities: TileStore | None

    def __call__(self, tile: Window) -> list[int]:
        scan = self.prepared.scan
        result = segment_tile(self.model.get(), self.prepared, tile, self.options, self.logits)
        self.labels.write(tile, label_image(scan.config, scan.header, result.classes).data)
        if self.probabilities is not None and result.probabilities is not None:
            self.probabilities.write(tile, result.probabilities)
        return result.possible_voxels.tolist()


def _output_stores(
    job: TiledJob, config: ModelConfig, grid: Image, tile: tuple[int, ...], probabilities: bool
) -> tuple[TileStore, TileStore | None]:
    shape = grid.data.shape[1:]
    voxel = (1,) * len(shape)
    labels = label_image(config, grid, np.zeros(voxel, np.uint8))
    scores = None
    if probabilities:
        scores = probability_image(config, grid, np.zeros((len(config.label_values), *voxel), np.float32))
    return job.outputs(shape, tile, labels, scores)


def _readable_input(
    job: TiledJob, case: OpenedCase, config: ModelConfig, plan: TilePlan, tile: tuple[int, ...]
) -> ModelInput:
    """Return the scan and its mask in a form that workers can read cheaply, which may take a copy on disk."""
    read_shape = sizes_of(plan.to_model.needed_for(plan.typical_regions(tile).refined))
    if config.takes_as_pictures(case.grid.data.shape[1:]):
        read_shape = (1, *read_shape[1:])
    mask = None
    if case.mask is not None:
        (mask,) = Channels.of(job, "mask", [case.mask], read_shape).parts
    image = Channels.of(job, "image", case.images, read_shape).as_intensities()
    return ModelInput(config, plan, one_voxel_of(case.grid), image, mask)


def _check_and_measure(job: TiledJob, case: OpenedCase, scan: ModelInput, allow_unusual: bool) -> list[Scales]:
    if case.mask is not None and scan.mask is not None:
        mask_path, _ = case.mask
        if not any(job.scan(partial(_holds_any, scan.mask), scan.mask, whole(scan.shape[1:]))):
            raise empty_mask(mask_path)
    # The workers share out the pictures, and each goes through its picture alone.
    each_picture = partial(job.run, "Measuring", partial(scan.scales_of, _scan_in_turn))
    return scan.measure(job.scan, allow_unusual=allow_unusual, each_picture=each_picture)


def _scan_in_turn(work: Callable[[Window], object], voxels: Voxels, window: Window) -> list:
    return [work(part) for part in batches(voxels, window)]


def _holds_any(mask: Voxels, window: Window) -> bool:
    return bool(mask.read(window).any())


def _logits_needed(plan: TilePlan, tile: Window) -> Window | None:
    regions = plan.regions(tile)
    if regions is None:
        return None
    return regions.refined
