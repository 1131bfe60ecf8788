"""A trained model, tile by tile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from densefield.datasets.loading import OpenedCase, empty_mask
from densefield.images.image import Image
from densefield.images.lazy import Voxels, Window, whole
from densefield.images.windows import sizes_of, split, within
from densefield.model.config import ModelConfig
from densefield.model.tile_plan import Regions, TilePlan
from densefield.prediction.memory import ModelCosts
from densefield.prediction.network import Logits, Prepared, Scales, as_model_takes
from densefield.prediction.shared_model import SharedModel
from densefield.preprocessing.intensities import Normalization
from densefield.preprocessing.resampling import as_label_values, most_likely
from densefield.preprocessing.statistics import intensity_scales
from densefield.tiling.channels import Channels
from densefield.tiling.job import TiledJob, batches
from densefield.tiling.logit_cache import LogitCache
from densefield.tiling.manifest import TILES
from densefield.tiling.store import TileStore, copying

# Resampling to more voxels than this for each of the scan's means a wrong header, and would take days.
_MOST_ENLARGEMENT = 512


def predict_tiles(job: TiledJob, model: SharedModel, case: OpenedCase, *, probabilities: bool, crf: bool) -> None:
    description, grid = model.get().description, case.grid
    shape, classes = grid.data.shape[1:], len(description.label_values)
    description.check_mask(is_given=case.mask is not None)
    voxel = (1,) * len(shape)
    corner = np.concatenate([image.voxels.read(whole(voxel)) for _, image in case.images])
    header = replace(grid, data=corner)
    as_model_takes(description, header, corner)
    geometry = TilePlan.of(model.get(), shape, grid.spacing, crf)
    if geometry.enlargement > _MOST_ENLARGEMENT and not description.preprocessing.resize:
        raise ValueError(
            f"Resampled from a spacing of {grid.spacing} to the model's {description.preprocessing.spacing}, the image "
            f"would have {geometry.enlargement:,.0f} times its voxels. Check the spacing and its unit in its header."
        )

    costs, is_given = ModelCosts(description, geometry, probabilities), job.runner.tile is not None
    own = job.tile("network", costs.network_sides(is_given=is_given), costs.network)
    tile = job.tile("result", costs.result_sides(shape, is_given=is_given), costs.result)
    labels = _drawn(description, header, np.zeros(voxel, np.uint8))
    scores = replace(grid, data=np.zeros((classes, *voxel), np.float32), channel_names=())
    outputs = job.outputs(shape, tile, labels, scores if probabilities else None)
    prepared, mask = _prepared(job, case, description, geometry, header, tile)
    logits = Logits(model, prepared)
    stored = TileStore(job.record.scratch, f"{TILES}-network", logits.shape, own)
    step = copying(logits, np.dtype(np.float32), stored, costs.network(own).memory)
    feed = LogitCache(step, stored, lambda window: (regions := geometry.regions(window)) and regions.refined)
    job.fill(_Tile(model, prepared, stored, mask, crf, *outputs), costs.result(tile).memory, feed)


def _prepared(
    job: TiledJob, case: OpenedCase, description: ModelConfig, geometry: TilePlan, header: Image, tile: tuple[int, ...]
) -> tuple[Prepared, Voxels | None]:
    """The image and its mask, checked and measured from end to end."""
    shape, preprocessing = case.grid.data.shape[1:], description.preprocessing
    as_pictures = description.takes_as_pictures(shape)
    reads = sizes_of(geometry.forth.needed_for(geometry.typical(tile).refined))
    reads = (1, *reads[1:]) if as_pictures else reads
    mask = case.mask and Channels.of(job, "mask", [case.mask], reads).parts[0]
    image = Channels.of(job, "image", case.images, reads).as_intensities(mask if preprocessing.masked else None)

    def measure() -> list[Scales]:
        if case.mask and mask and not any(job.scan(partial(_holds_any, mask), mask, whole(shape))):
            raise empty_mask(case.mask[0])
        kinds = preprocessing.normalization
        if not as_pictures:
            return [intensity_scales(image, kinds, job.scan, geometry.crop)]
        return job.run("Measuring", partial(_own_scales, image, kinds), split(geometry.crop, (1, *shape[1:])))

    return Prepared(description, geometry, header, image, job.record.remembered("scales", measure)), mask


@dataclass(frozen=True)
class _Tile:
    model: SharedModel
    prepared: Prepared
    logits: TileStore
    mask: Voxels | None
    crf: bool
    labels: TileStore
    probabilities: TileStore | None

    def __call__(self, tile: Window) -> int:
        description, geometry, shape = self.prepared.description, self.prepared.geometry, sizes_of(tile)
        classes, count = np.zeros(shape, np.uint8), len(description.label_values)
        probabilities = None
        if self.probabilities:
            probabilities = np.zeros((count, *shape), np.float32)
            probabilities[0] = 1
        inside = None if self.mask is None else self.mask.read(tile)[0] != 0
        regions = geometry.regions(tile)
        if regions and (inside is None or inside.any()):
            scores = self._scores(regions)
            place = within(geometry.in_image(regions.result), tile)
            fields = (geometry.back(score, regions.result) for score in scores)
            if probabilities is None:
                classes[place] = most_likely(fields)
            else:
                probabilities[:, *place] = list(fields)
                classes = most_likely(probabilities)
        if inside is not None:
            classes[~inside] = 0
        self.labels.write(tile, _drawn(description, self.prepared.header, classes).data)
        if self.probabilities and probabilities is not None:
            if inside is not None:
                probabilities[:, ~inside] = np.eye(count, 1)
            self.probabilities.write(tile, probabilities)
        return 0

    def _scores(self, regions: Regions) -> np.ndarray:
        model, origin = self.model.get(), [side.start for side in regions.refined]
        logits = torch.from_numpy(self.logits.read(regions.refined))
        if self.crf and model.crf and any(kernel.reference == "image" for kernel in model.crf.kernels):
            image = torch.from_numpy(self.prepared.read(regions.refined))
        else:  # nothing looks at it, so it is not read and prepared a second time
            image = torch.zeros(()).expand(len(model.description.channel_names), *logits.shape[1:])
        if len(origin) > model.description.network.axes:
            pictures = zip(logits.unbind(1), image.unbind(1), strict=True)
            scores = np.stack([model.probabilities_from(*one, self.crf, origin[1:]) for one in pictures], axis=1)
        else:
            scores = model.probabilities_from(logits, image, self.crf, origin)
        return scores[:, *within(regions.scores, regions.refined)]


def _drawn(description: ModelConfig, grid: Image, classes: np.ndarray) -> Image:
    values = as_label_values(classes, description.label_values)
    return description.as_drawn(replace(grid, data=values[None], channel_names=()))


def _own_scales(image: Voxels, kinds: Sequence[Normalization], picture: Window) -> Scales:
    return intensity_scales(image, kinds, lambda work, *where: list(map(work, batches(*where))), picture)


def _holds_any(mask: Voxels, window: Window) -> bool:
    return bool(mask.read(window).any())
