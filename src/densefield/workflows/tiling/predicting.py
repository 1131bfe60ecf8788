"""A trained model, tile by tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from densefield.datasets.intensities import NonZero, Normalization, PerImage
from densefield.datasets.loading import empty_mask
from densefield.datasets.opening import Opened
from densefield.datasets.preprocessing import as_label_values, most_likely
from densefield.images import Image, for_model
from densefield.images.lazy import Voxels, Window, placeholder, whole
from densefield.images.windows import sizes_of, split, within
from densefield.saved.description import Description
from densefield.workflows.tiling.channels import Channels
from densefield.workflows.tiling.job import Job, batches
from densefield.workflows.tiling.measuring import intensity_scales
from densefield.workflows.tiling.pieces import Pieces
from densefield.workflows.tiling.regions import Geometry, Regions
from densefield.workflows.tiling.shared_model import SharedModel
from densefield.workflows.tiling.sizing import Cost

# Resampling to more voxels than this for each of the scan's means a wrong header, and would take days.
_MOST_ENLARGEMENT = 512

_Scales = Sequence[Sequence[float] | None]


def whole_bytes(description: Description, image: Image, probabilities: bool) -> int:
    """What predicting without tiles takes."""
    without_channels = replace(image, data=image.data[:0])  # which costs nothing to turn
    grid = for_model(without_channels, slices=description.preprocessing.slices)
    shape = grid.data.shape[1:]
    if len(shape) < description.network.axes:
        return 0  # it will be refused
    own = description.preprocessing.shape_for(shape, grid.spacing)
    return _bytes(description, probabilities, read=shape, windows=own, refined=own, result=shape)


def predict_tiles(job: Job, shared: SharedModel, case: Opened, *, probabilities: bool, crf: bool) -> None:
    description, grid = shared.get().description, case.grid
    shape, preprocessing = grid.data.shape[1:], description.preprocessing
    description.check_mask(is_given=case.mask is not None)
    one_voxel = (slice(0, 1),) * len(shape)
    corner = np.concatenate([image.voxels.read(one_voxel) for _, image in case.images])
    _as_model_takes(description, grid, corner)
    geometry = Geometry.of(shared.get(), shape, grid.spacing, crf)
    if geometry.enlargement > _MOST_ENLARGEMENT and not preprocessing.resize:
        raise ValueError(
            f"Resampled from a spacing of {grid.spacing} to the model's {preprocessing.spacing}, the image would have "
            f"{geometry.enlargement:,.0f} times its voxels. Check the spacing and its unit in its header."
        )

    def footprint(tile: tuple[int, ...]) -> Cost:
        sizes = {name: sizes_of(window) for name, window in geometry.typical(tile)._asdict().items()}
        scores = sizes.pop("scores")
        return Cost(math.prod(sizes["windows"]) / math.prod(scores), _bytes(description, probabilities, **sizes))

    # A model that resizes sees each picture whole. One of 2D patches gains nothing from several slices.
    fixed: list[int | None] = [None] * len(shape)
    if len(shape) > description.network.axes and not job.runner.tile:
        fixed[0] = 1
    if resized := len(preprocessing.resize or ()):
        fixed[-resized:] = shape[-resized:]
    tile = job.tile(shape, footprint, fixed)

    drawn = _drawn(description, grid, np.zeros(sizes_of(one_voxel), np.uint8))
    classes = len(description.label_values)
    labels, scores = job.outputs(
        tile,
        replace(drawn, data=placeholder((len(drawn.data), *shape), drawn.data.dtype)),
        replace(grid, data=placeholder((classes, *shape), np.float32), channel_names=()) if probabilities else None,
    )
    as_pictures, reads = description.takes_as_pictures(shape), sizes_of(geometry.typical(tile).read)
    reads = (1, *reads[1:]) if as_pictures else reads
    mask = case.mask and Channels.of(job, "mask", [case.mask], reads).parts[0]
    image = Channels.of(job, "image", case.images, reads).as_intensities(mask if preprocessing.masked else None)

    def measure() -> list[_Scales]:
        if case.mask and mask and not any(job.scan(partial(_holds_any, mask), mask, whole(shape))):
            raise empty_mask(case.mask[0])
        kinds = preprocessing.normalization
        if not as_pictures:
            return [intensity_scales(image, kinds, job.scan, geometry.crop)]
        return job.run("Measuring", partial(_own_scales, image, kinds), split(geometry.crop, (1, *shape[1:])))

    scales = job.record.remembered("scales", measure)
    job.fill(
        _Tile(shared, geometry, replace(grid, data=corner), image, mask, scales, crf, labels, scores),
        footprint(tile).memory,
    )


@dataclass(frozen=True)
class _Tile:
    """`scales` has an entry for each slice of the crop, if each is a picture, and otherwise one.

    `grid` is the image's header with one voxel, since even a placeholder would be pickled at full size.
    """

    model: SharedModel
    geometry: Geometry
    grid: Image
    image: Voxels
    mask: Voxels | None
    scales: Sequence[_Scales]
    crf: bool
    labels: Pieces
    probabilities: Pieces | None

    def __call__(self, tile: Window) -> int:
        description, shape = self.model.get().description, sizes_of(tile)
        classes, count = np.zeros(shape, np.uint8), len(description.label_values)
        probabilities = None
        if self.probabilities:
            probabilities = np.zeros((count, *shape), np.float32)
            probabilities[0] = 1
        inside = None if self.mask is None else self.mask.read(tile)[0] != 0
        regions = self.geometry.regions(tile)
        if regions and (inside is None or inside.any()):
            scores = self._scores(regions)
            place = within(self.geometry.in_image(regions.result), tile)
            fields = (self.geometry.back(score, regions.result) for score in scores)
            if probabilities is None:
                classes[place] = most_likely(fields)
            else:
                probabilities[:, *place] = list(fields)
                classes = most_likely(probabilities)
        if inside is not None:
            classes[~inside] = 0
        self.labels.write(tile, _drawn(description, self.grid, classes).data)
        if self.probabilities and probabilities is not None:
            if inside is not None:
                probabilities[:, ~inside] = np.eye(count, 1)
            self.probabilities.write(tile, probabilities)
        return 0

    def _scores(self, regions: Regions) -> np.ndarray:
        model = self.model.get()
        prepared = torch.from_numpy(self._prepared(model.description, regions))
        kept, origin = within(regions.refined, regions.windows), [side.start for side in regions.refined]
        if len(kept) > model.description.network.axes:
            scores = np.stack([model.segment(one, self.crf, kept[1:], origin[1:]) for one in prepared.unbind(1)], 1)
        else:
            scores = model.segment(prepared, self.crf, kept, origin)
        return scores[:, *within(regions.scores, regions.refined)]

    def _prepared(self, description: Description, regions: Regions) -> np.ndarray:
        data = _as_model_takes(description, self.grid, self.image.read(self.geometry.in_image(regions.read)))
        kinds = description.preprocessing.normalization
        if description.takes_as_pictures(data.shape[1:]):
            pictures = zip(data.swapaxes(0, 1), self.scales[regions.read[0]], strict=True)
            data = np.stack([list(map(_normalized, picture, kinds, scales)) for picture, scales in pictures], axis=1)
        else:
            data = np.stack(list(map(_normalized, data, kinds, self.scales[0])))
        return np.stack([self.geometry.forth(channel, regions.windows) for channel in data])


def _normalized(channel: np.ndarray, kind: Normalization, scale: Sequence[float] | None) -> np.ndarray:
    return kind.scaled(channel, *scale) if scale and isinstance(kind, PerImage | NonZero) else kind(channel)


def _as_model_takes(description: Description, grid: Image, data: np.ndarray) -> np.ndarray:
    data = description.preprocessing.channels_of(replace(grid, data=data))
    description.check_channels(data.shape)
    return data


def _drawn(description: Description, grid: Image, classes: np.ndarray) -> Image:
    values = as_label_values(classes, description.label_values)
    return description.as_drawn(replace(grid, data=values[None], channel_names=()))


def _own_scales(image: Voxels, kinds: Sequence[Normalization], picture: Window) -> _Scales:
    return intensity_scales(image, kinds, lambda work, *where: list(map(work, batches(*where))), picture)


def _holds_any(mask: Voxels, window: Window) -> bool:
    return bool(mask.read(window).any())


def _bytes(
    description: Description,
    probabilities: bool,
    *,
    read: tuple[int, ...],
    windows: tuple[int, ...],
    refined: tuple[int, ...],
    result: tuple[int, ...],
) -> int:
    channels, classes, axes = len(description.channel_names), len(description.label_values), description.network.axes
    return (
        12 * channels * math.prod(read)
        + (4 * channels + 8 * classes) * math.prod(windows)
        + description.bytes_to_segment * math.prod(refined[-axes:])
        + (12 + 8 * classes * probabilities) * math.prod(result)
    )
