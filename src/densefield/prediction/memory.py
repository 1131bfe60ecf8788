"""The memory and work that a prediction takes, whole or in tiles, and which sides of a tile may vary."""

import math
from dataclasses import dataclass, replace

from densefield.images.image import Image
from densefield.images.lazy import Window
from densefield.images.windows import sizes_of
from densefield.model.config import ModelConfig
from densefield.model.inference import turn_for_model
from densefield.model.tile_plan import TilePlan
from densefield.tiling.sizing import Cost, Sides

_Shape = tuple[int, ...]

# The network takes many times longer than the CRF, and little memory for each voxel.
_MOST_NETWORK_OVERHEAD = 1.25
_NETWORK_ADVICE = (
    "The model's patches, with all their classes and at the scan's own spacing, are too large: check that spacing, "
    "or use a machine with more memory."
)


def whole_bytes(config: ModelConfig, image: Image, probabilities: bool) -> int:
    """Estimate the memory that predicting without tiles takes."""
    without_channels = replace(image, data=image.data[:0])  # which costs nothing to turn
    grid = turn_for_model(without_channels, config)
    shape = grid.data.shape[1:]
    model_shape = shape
    if len(shape) >= config.network.axes:  # an image with fewer axes is refused later
        model_shape = config.preprocessing.shape_for(shape, grid.spacing)
    return _bytes(config, probabilities, read=shape, covered=model_shape, refined=model_shape, result=shape)


@dataclass(frozen=True)
class ModelCosts:
    """What `choose_tile` needs to know of a model's two kinds of tile: those of logits, and those of the result."""

    config: ModelConfig
    plan: TilePlan
    probabilities: bool

    def network(self, tile: _Shape) -> Cost:
        """Return the cost of a tile of logits, on the model's grid."""
        plan = self.plan
        middle = []
        for side, stride, size in zip(tile, plan.strides, plan.model_shape, strict=True):
            start = (size - side) // 2 // stride * stride
            middle.append(slice(start, start + side))
        covered = plan.under_windows(tuple(middle))

        overhead = 1.0
        for axis, length in enumerate(sizes_of(covered)):
            is_cut = plan.patch[axis] < length and tile[axis] < plan.model_shape[axis]
            if is_cut:
                # Without tiles, each of these windows would advance the result by one stride.
                overhead *= (length - plan.patch[axis] + plan.strides[axis]) / tile[axis]
        return Cost(overhead, self._tile_bytes(covered, refined=(), result=()))

    def result(self, tile: _Shape) -> Cost:
        """Return the cost of a tile of the result, whose logits are ready."""
        regions = self.plan.typical_regions(tile)
        refined = sizes_of(regions.refined)
        overhead = math.prod(refined) / math.prod(sizes_of(regions.scores))
        return Cost(overhead, self._tile_bytes(regions.refined, refined, sizes_of(regions.result)))

    def network_sides(self, *, is_given: bool) -> Sides:
        sides = self.result_sides(self.plan.model_shape, is_given=is_given)
        return replace(sides, multiples=self.plan.strides, most_overhead=_MOST_NETWORK_OVERHEAD, advice=_NETWORK_ADVICE)

    def result_sides(self, shape: _Shape, *, is_given: bool) -> Sides:
        """Return the shapes that a tile may have. `is_given` says whether the user chose its size."""
        fixed = {}
        if len(shape) > self.config.network.axes and not is_given:
            fixed[0] = 1  # a 2D model gains nothing from several slices
        resized_axes = len(self.config.preprocessing.resize or ())
        for axis in range(len(shape) - resized_axes, len(shape)):
            fixed[axis] = shape[axis]  # a model that resizes sees each picture whole
        return Sides(shape, fixed)

    def _tile_bytes(self, covered: Window, refined: _Shape, result: _Shape) -> int:
        read = sizes_of(self.plan.to_model.needed_for(covered))
        return _bytes(
            self.config, self.probabilities, read=read, covered=sizes_of(covered), refined=refined, result=result
        )


def _bytes(
    config: ModelConfig, probabilities: bool, *, read: _Shape, covered: _Shape, refined: _Shape, result: _Shape
) -> int:
    """Estimate the memory from the shapes that are read, covered by the network, refined by the CRF and returned."""
    channels = len(config.channel_names)
    bytes_a_result_voxel = 12
    if probabilities:
        bytes_a_result_voxel += 8 * len(config.label_values)
    return (
        12 * channels * math.prod(read)
        + (4 * channels + 8 * config.logit_channels) * math.prod(covered)
        + config.bytes_to_segment * math.prod(refined[-config.network.axes :])
        + bytes_a_result_voxel * math.prod(result)
    )
