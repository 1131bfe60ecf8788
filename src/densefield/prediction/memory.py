"""What a model's tiles take, and which of their sides may vary."""

import math
from dataclasses import dataclass, replace

from densefield.images.image import Image
from densefield.images.lazy import Window
from densefield.images.orientation import for_model
from densefield.images.windows import sizes_of
from densefield.model.config import ModelConfig
from densefield.model.tile_plan import TilePlan
from densefield.prediction.network import logit_channels
from densefield.tiling.sizing import Cost, Sides

_Shape = tuple[int, ...]

# The network takes many times longer than the CRF, and little memory for each voxel.
_MOST_NETWORK_OVERHEAD = 1.25
_NETWORK_ADVICE = (
    "The model's patches, with all their classes and at the scan's own spacing, are too large: check that spacing, "
    "or use a machine with more memory."
)


@dataclass(frozen=True)
class ModelCosts:
    description: ModelConfig
    geometry: TilePlan
    probabilities: bool

    def network(self, tile: _Shape) -> Cost:
        """Of a tile of logits, on the model's grid."""
        geometry, middle = self.geometry, []
        for side, stride, size in zip(tile, geometry.strides, geometry.forth.target, strict=True):
            start = (size - side) // 2 // stride * stride
            middle.append(slice(start, start + side))
        covered = geometry.under_windows(tuple(middle))
        # A stride for each window, along the axes that are cut.
        sides = zip(sizes_of(covered), geometry.patch, geometry.strides, tile, geometry.forth.target, strict=True)
        overhead = math.prod(
            (size - patch + stride) / own for size, patch, stride, own, length in sides if patch < size and own < length
        )
        return Cost(overhead, self._bytes(covered, (), ()))

    def result(self, tile: _Shape) -> Cost:
        """Of a tile of the result, whose logits are ready."""
        result, scores, refined = self.geometry.typical(tile)
        memory = self._bytes(refined, sizes_of(refined), sizes_of(result))
        return Cost(math.prod(sizes_of(refined)) / math.prod(sizes_of(scores)), memory)

    def network_sides(self, *, is_given: bool) -> Sides:
        sides = self.result_sides(self.geometry.forth.target, is_given=is_given)
        return replace(
            sides, multiples=self.geometry.strides, most_overhead=_MOST_NETWORK_OVERHEAD, advice=_NETWORK_ADVICE
        )

    def result_sides(self, shape: _Shape, *, is_given: bool) -> Sides:
        """A model that resizes sees each picture whole. One of 2D patches gains nothing from several slices."""
        fixed = {0: 1} if len(shape) > self.description.network.axes and not is_given else {}
        resized = range(len(shape) - len(self.description.preprocessing.resize or ()), len(shape))
        return Sides(shape, fixed | {axis: shape[axis] for axis in resized})

    def _bytes(self, covered: Window, refined: _Shape, result: _Shape) -> int:
        read = sizes_of(self.geometry.forth.needed_for(covered))
        return _bytes(self.description, self.probabilities, read, sizes_of(covered), refined, result)


def whole_bytes(description: ModelConfig, image: Image, probabilities: bool) -> int:
    """What predicting without tiles takes."""
    without_channels = replace(image, data=image.data[:0])  # which costs nothing to turn
    grid = for_model(without_channels, slices=description.preprocessing.slices)
    shape = grid.data.shape[1:]
    is_flat = len(shape) < description.network.axes  # it will be refused, in tiles without being read
    own = shape if is_flat else description.preprocessing.shape_for(shape, grid.spacing)
    return _bytes(description, probabilities, shape, own, own, shape)


def _bytes(
    description: ModelConfig, probabilities: bool, read: _Shape, covered: _Shape, refined: _Shape, result: _Shape
) -> int:
    """For the shapes that are read, covered by windows, refined and given back."""
    channels, classes = len(description.channel_names), len(description.label_values)
    return (
        12 * channels * math.prod(read)
        + (4 * channels + 8 * logit_channels(description)) * math.prod(covered)
        + description.bytes_to_segment * math.prod(refined[-description.network.axes :])
        + (12 + 8 * classes * probabilities) * math.prod(result)
    )
