"""Plan a refinement once for the whole image, so that any window of it can then be refined on its own.

`plan_refinement` checks the prediction and measures the image. The plan gives a `Refiner` for a window, which chooses
the settings that are still open and runs the CRF. An image that fits in memory is one such window. Nothing here opens
a file or prints: the caller brings the voxels and, for a large image, the means to visit its parts.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import numpy as np

from densefield.crf.kernel import Numbers
from densefield.images.lazy import InMemory, Voxels, Window, whole
from densefield.images.windows import grown, split, tile_counts, within
from densefield.options.base import check_choice
from densefield.options.crf import Backend
from densefield.preprocessing.intensities import PerImage, sample_step
from densefield.preprocessing.resampling import most_likely
from densefield.preprocessing.statistics import Sample, Scan, intensity_scales, joined, sample_of, scan_whole
from densefield.refinement.axes import view
from densefield.refinement.checks import ValueSummary, check_image, check_prediction, merged, summarize_values
from densefield.refinement.coarse import without_steps
from densefield.refinement.components import THICK_RADIUS, Extent, extents
from densefield.refinement.defaults import WholeImage
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.refiner import Refiner, standardise, usual_bytes
from densefield.refinement.unary import UnaryLogits, as_unary, unknown_code

MOST_CHANNELS = 64

_SAMPLED_VOXELS = 2**18
_SAMPLES_IN_BLOCK = 16
# The defaults of an image that is refined in tiles are chosen from this much of it, in blocks of these sides.
_TYPICAL_BYTES = 1e9
_BLOCK_SIDES = {2: 512, 3: 64}
_VALUES_IN_RADIUS_TILE = 2**23

RunWindows = Callable[[Callable[[Window], dict[int, Extent]], Sequence[Window]], list[dict[int, Extent]]]
"""Calls the work on each of the windows."""


@dataclass(frozen=True)
class RefinementInput:
    """A prediction, (C, *S), and perhaps its image, (channels, *S), both of which can be read window by window."""

    prediction: Voxels
    image: Voxels | None
    kind: Kind
    settings: RefineSettings
    spacing: Numbers | None
    in_millimetres: bool
    is_grey_photo: bool = False
    strides: tuple[float, ...] = ()  # by which the prediction was upsampled, if it was

    @property
    def shape(self) -> tuple[int, ...]:
        return self.prediction.shape[1:]


@dataclass(frozen=True)
class RefinementPlan:
    """A checked input, with what every window must know of the whole.

    Attributes:
        label_values: The label that each class stands for.
        statistics: The mean and the standard deviation of each channel of the image.
    """

    input: RefinementInput
    label_values: tuple[int, ...]
    statistics: Sequence[Sequence[float]]

    def unary(self, windows: Sequence[Window]) -> UnaryLogits:
        values = _read_end_to_end(self.input.prediction, windows)
        unary = as_unary(values, self.input.kind, self.input.settings, self.input.spacing, self.label_values)
        if self.input.kind == "labels":
            return replace(unary, logits=without_steps(unary.logits, self.input.strides))
        return unary

    def refiner(self, windows: Sequence[Window], device: str, backend: Backend | None = None) -> Refiner:
        """The refiner of one window in its place, or of several windows laid end to end."""
        unary = self.unary(windows)
        image = None
        if self.input.image is not None:
            image = standardise(_read_end_to_end(self.input.image, windows), self.statistics)
        refiner = Refiner(
            unary,
            image,
            np.array([deviation for _, deviation in self.statistics]),
            self.input.spacing,
            in_millimetres=self.input.in_millimetres,
            device=device,
            backend=backend,
            origin=[side.start for side in windows[0]],
            stride=max(self.input.strides, default=1.0),
        )
        if self.input.is_grey_photo:
            refiner.suit_colour_settings(self.input.settings)
        return refiner


def one_tile_refiner(inputs: RefinementInput, device: str, backend: Backend | None = None) -> Refiner:
    """Plan an image that fits in memory, and return the refiner of its only tile."""
    plan, _ = plan_refinement(inputs)
    return plan.refiner([whole(inputs.shape)], device, backend)


def plan_refinement(
    inputs: RefinementInput, scan: Scan = scan_whole, *, in_tiles: bool = False
) -> tuple[RefinementPlan, np.ndarray | None]:
    """Check the prediction and measure the image, with one `scan` over each.

    With the plan of an image that is refined `in_tiles` comes an even sample of the prediction's values, (C, n), for
    `typical_part`.
    """
    check_choice("kind", inputs.kind, get_args(Kind))
    step = None
    if in_tiles:
        step = _sample_step(inputs.shape)
    parts = scan(partial(_look_at_part, inputs, step), inputs.prediction, whole(inputs.shape))
    summary = merged([summary for summary, _ in parts])
    label_values = check_prediction(summary, inputs.prediction.shape, inputs.kind, inputs.settings)
    sample = None
    if in_tiles:
        _check_no_unknown_voxels(inputs, summary)
        sample = joined([sample for _, sample in parts])
    return RefinementPlan(inputs, label_values, _intensity_statistics(inputs.image, scan)), sample


def check_channel_count(channels: int) -> None:
    if channels > MOST_CHANNELS:
        raise ValueError(
            f"The image has {channels} channels; the limit is {MOST_CHANNELS}. Keep the telling ones, or a few "
            "principal components."
        )


def typical_part(
    plan: RefinementPlan, sample: np.ndarray, run: RunWindows, device: str
) -> tuple[Refiner, WholeImage | None]:
    """The part from which an image's defaults are chosen before its first tile: all of it, if it is small.

    Otherwise it is blocks from where the prediction is not empty, with what they cannot tell of the whole.
    """
    inputs = plan.input
    shape = inputs.shape
    classes = len(plan.label_values)
    channels = len(plan.statistics)
    if usual_bytes(shape, classes, channels) <= _TYPICAL_BYTES:
        return plan.refiner([whole(shape)], device), None

    sampled_logits = as_unary(sample[:, :, None], inputs.kind, inputs.settings, None, plan.label_values).logits[..., 0]
    block = tuple(min(size, _BLOCK_SIDES[len(shape)]) for size in shape)
    block_counts = tile_counts(shape, block)
    occupied = _blocks_with_foreground(sampled_logits, shape, block)
    affordable = max(int(_TYPICAL_BYTES // usual_bytes(block, classes, channels)), 1)
    windows = []
    for number in np.random.default_rng(0).permutation(occupied)[:affordable]:
        corner = np.multiply(np.unravel_index(number, block_counts), block)
        starts = np.minimum(corner, np.subtract(shape, block)).tolist()  # the last blocks move back to stay whole
        windows.append(tuple(slice(start, start + side) for start, side in zip(starts, block, strict=True)))
    share = len(occupied) / math.prod(block_counts)
    return plan.refiner(windows, device), WholeImage(sampled_logits, share, partial(_smallest_radius, plan, run))


def _read_end_to_end(voxels: Voxels, windows: Sequence[Window]) -> np.ndarray:
    parts = [view(voxels, window) for window in windows]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts, axis=1)


def _sample_step(shape: tuple[int, ...]) -> int:
    voxels = math.prod(shape)
    voxels_in_block = _BLOCK_SIDES[len(shape)] ** len(shape)
    return sample_step(voxels, max(_SAMPLED_VOXELS, _SAMPLES_IN_BLOCK * voxels // voxels_in_block))


def _look_at_part(inputs: RefinementInput, step: int | None, part: Window) -> tuple[ValueSummary, Sample | None]:
    """Summarise a part of the prediction and, if there is a `step`, take its share of the sample."""
    values = view(inputs.prediction, part)
    summary = summarize_values(values, [side.start for side in part], inputs.kind, inputs.settings)
    if step is None:
        return summary, None
    return summary, sample_of(values, part, whole(inputs.shape), step)


def _check_no_unknown_voxels(inputs: RefinementInput, summary: ValueSummary) -> None:
    if inputs.kind == "labels" and unknown_code(inputs.settings) in summary.distinct:
        raise ValueError(
            f"Voxels of the unknown label {inputs.settings.unknown} start from the nearest known one, however far "
            "off, so this map cannot be refined in tiles. Fill them first, or refine a crop that fits in memory."
        )


def _intensity_statistics(image: Voxels | None, scan: Scan) -> list:
    """The mean and the deviation by which `train` would scale each channel of this image."""
    if image is None:
        return []
    channels, *shape = image.shape
    check_channel_count(channels)
    if isinstance(image, InMemory):
        # The same statistics, without a copy. An image that is read in parts is checked as each part is read.
        check_image(image.data)
        return [PerImage.statistics(channel) for channel in image.data]
    return intensity_scales(image, [PerImage()] * channels, scan, whole(tuple(shape)))


def _blocks_with_foreground(sampled_logits: np.ndarray, shape: tuple[int, ...], block: tuple[int, ...]) -> np.ndarray:
    """The numbers of the blocks in which the sample has any foreground, or else that of the first block."""
    foreground = _sample_step(shape) * np.flatnonzero(most_likely(sampled_logits))
    if len(foreground) == 0:
        return np.array([0])
    coordinates = np.unravel_index(foreground, shape)
    cells = tuple(along_axis // side for along_axis, side in zip(coordinates, block, strict=True))
    return np.unique(np.ravel_multi_index(cells, tile_counts(shape, block)))


def _smallest_radius(plan: RefinementPlan, run: RunWindows) -> float:
    """`ComponentStatistics.radius` of the whole image, from every voxel."""
    shape = plan.input.shape
    axes = sum(size > 1 for size in shape)
    side = round((_VALUES_IN_RADIUS_TILE / len(plan.label_values)) ** (1 / axes))
    tiles = split(whole(shape), (side,) * len(shape))
    totals: dict[int, Extent] = defaultdict(Extent)
    for extents_in_tile in run(partial(_extents_in_tile, plan), tiles):
        for index, extent in extents_in_tile.items():
            totals[index] += extent
    return min((extent.radius(axes) for extent in totals.values()), default=0.0)


def _extents_in_tile(plan: RefinementPlan, tile: Window) -> dict[int, Extent]:
    halo = [math.ceil(2 * THICK_RADIUS)] * len(tile)
    window = grown(tile, halo, plan.input.shape)
    classes = most_likely(plan.unary([window]).logits)
    return extents(classes, within(tile, window))
