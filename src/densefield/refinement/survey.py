"""What refining must know of a whole prediction before its first tile: is it sound, and which defaults suit it?"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from densefield.images.label_codes import as_code
from densefield.images.lazy import Voxels, Window, whole
from densefield.images.windows import grown, split, within
from densefield.metrics.runs import find_runs
from densefield.preprocessing.intensities import sample_step
from densefield.preprocessing.resampling import most_likely
from densefield.preprocessing.statistics import Sample, joined, sample_of
from densefield.refinement.components import THICK_RADIUS, Extent, extents
from densefield.refinement.defaults import WholeImage
from densefield.refinement.inputs import MOST_CLASSES
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.refiner import Refiner, usual_bytes
from densefield.refinement.unary import Unary, as_unary, part_as_unary
from densefield.tiling.job import TiledJob

_SAMPLED_VOXELS, _SAMPLES_IN_BLOCK = 2**18, 16
# The defaults are chosen from this much of an image, in blocks of these sides.
_TYPICAL_BYTES = 1e9
_BLOCK_SIDES = {2: 512, 3: 64}
_VALUES_IN_RADIUS_TILE = 2**23


@dataclass(frozen=True)
class Source:
    """A case that can be read window by window. The last two fields are known once it has been surveyed."""

    prediction: Voxels
    image: Voxels | None
    kind: Kind
    options: RefineSettings
    spacing: tuple[float, ...] | None
    in_millimetres: bool
    is_grey_photo: bool
    label_values: tuple[int, ...] = ()
    statistics: Sequence[Sequence[float]] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.prediction.shape[1:]

    def unary(self, windows: Sequence[Window]) -> Unary:
        values = _stacked(self.prediction, windows)
        return part_as_unary(values, self.kind, self.options, self.spacing, self.label_values)

    def refiner(self, windows: Sequence[Window], device: torch.device) -> Refiner:
        """Of one window in its place, or of several, end to end."""
        refiner = Refiner(
            self.unary(windows),
            None if self.image is None else _stacked(self.image, windows),
            self.spacing,
            in_millimetres=self.in_millimetres,
            device=device,
            origin=[side.start for side in windows[0]],
            statistics=self.statistics,
        )
        if self.is_grey_photo:
            refiner.suit_colour_settings(self.options)
        return refiner


def survey_prediction(job: TiledJob, source: Source) -> tuple[tuple[int, ...], np.ndarray]:
    """Check it as a whole one is checked. Returns its label values, and the logits of an even sample, (C, n)."""
    step = _step(source.shape)
    samples, telling = zip(
        *job.scan(partial(_digest, source, step), source.prediction, whole(source.shape)), strict=True
    )
    sample = joined(samples)
    digest = np.concatenate([sample, *telling], axis=1)
    unknown = source.options.unknown
    if source.kind == "labels" and unknown is not None and (digest == as_code(unknown)).any():
        raise ValueError(
            f"Voxels of the unknown label {unknown} start from the nearest known one, however far off, so this map "
            "cannot be refined in tiles. Fill them first, or refine a crop that fits in memory."
        )
    unary = as_unary(digest[:, :, None], source.kind, source.options, None)
    return unary.label_values, unary.logits[:, : sample.shape[1], 0]


def typical_part(job: TiledJob, source: Source, sample: np.ndarray) -> tuple[Refiner, WholeImage | None]:
    """The whole case if it is small. Otherwise blocks from where it is not empty, and what they cannot tell."""
    shape, classes, channels = source.shape, len(source.label_values), len(source.statistics)
    if usual_bytes(shape, classes, channels) <= _TYPICAL_BYTES:
        return source.refiner([whole(shape)], job.runner.device), None
    block = tuple(min(size, _BLOCK_SIDES[len(shape)]) for size in shape)
    counts = -(-np.array(shape) // block)
    foreground = _step(shape) * np.flatnonzero(most_likely(sample))
    cells = np.transpose(np.unravel_index(foreground if len(foreground) else [0], shape)) // block
    occupied = np.unique(np.ravel_multi_index(tuple(cells.T), counts))
    wanted = max(int(_TYPICAL_BYTES // usual_bytes(block, classes, channels)), 1)
    chosen = np.random.default_rng(0).permutation(occupied)[:wanted]
    starts = np.minimum(np.transpose(np.unravel_index(chosen, counts)) * block, np.subtract(shape, block))
    windows = [tuple(map(slice, start.tolist(), (start + block).tolist())) for start in starts]
    share = len(occupied) / int(counts.prod())
    return source.refiner(windows, job.runner.device), WholeImage(sample, share, partial(_radius, job, source))


def _step(shape: tuple[int, ...]) -> int:
    voxels = math.prod(shape)
    return sample_step(
        voxels, max(_SAMPLED_VOXELS, _SAMPLES_IN_BLOCK * voxels // _BLOCK_SIDES[len(shape)] ** len(shape))
    )


def _radius(job: TiledJob, source: Source) -> float:
    """`Survey.radius`, from every voxel."""
    axes = sum(size > 1 for size in source.shape)
    side = round((_VALUES_IN_RADIUS_TILE / len(source.label_values)) ** (1 / axes))
    tiles = split(whole(source.shape), (side,) * len(source.shape))
    totals: dict[int, Extent] = defaultdict(Extent)
    for found in job.run("Measuring structures", partial(_extents, source), tiles):
        for index, extent in found.items():
            totals[index] += extent
    return min((extent.radius(axes) for extent in totals.values()), default=0.0)


def _extents(source: Source, tile: Window) -> dict[int, Extent]:
    window = grown(tile, [math.ceil(2 * THICK_RADIUS)] * len(tile), source.shape)
    return extents(most_likely(source.unary([window]).logits), within(tile, window))


def _digest(source: Source, step: int, part: Window) -> tuple[Sample, np.ndarray]:
    """With the part's share of the sample come those of its voxels, (C, n), on which a check could turn."""
    values = source.prediction.read(part)
    sample, flat = sample_of(values, part, whole(source.shape), step), values.reshape(len(values), -1)
    if source.kind == "labels":
        found = np.unique(np.concatenate([np.unique(runs.values[0]) for runs in find_runs(values[0])]))
        return sample, found[None, : MOST_CLASSES + 1]
    voxels = [flat.argmin() % flat.shape[1], flat.argmax() % flat.shape[1]]
    if len(flat) > 1:
        with np.errstate(over="ignore"):
            totals = flat.sum(0, dtype=np.result_type(flat, np.float32))
        voxels += [totals.argmax(), np.where(totals > 0, totals, np.inf).argmin()]
    return sample, flat[:, voxels]


def _stacked(voxels: Voxels, windows: Sequence[Window]) -> np.ndarray:
    parts = list(map(voxels.read, windows))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
