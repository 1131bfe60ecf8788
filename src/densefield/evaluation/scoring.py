"""Read one prediction with its reference and score them: whole or, if they would not fit, chunk by chunk."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from densefield.images.image import Image
from densefield.images.label_codes import FRACTIONS
from densefield.images.labels import (
    MOST_LABELS,
    open_labels,
    read_labels,
    renumbered_colour,
    solid_values,
    too_many_values,
)
from densefield.images.lazy import LazyImage, lazy_of, whole
from densefield.images.memory import memory_limit
from densefield.images.orientation import align, align_both
from densefield.images.windows import batch_of_blocks, split
from densefield.metrics.case import CaseScores, Protocol, as_scored, score_case, score_overlaps
from densefield.metrics.overlap import Overlap, count_overlap
from densefield.metrics.runs import holds_more_values_than
from densefield.outputs.progress import CountDisplay
from densefield.tiling.limits import check_tile_count

# For both maps, their connected components and their boundaries.
_BYTES_A_VOXEL = 16
_USUAL_CHUNK, _LARGEST_CHUNK = 2**24, 2**27


@dataclass(frozen=True)
class Scored:
    """`grid` is the reference's. `solid` has its values that fill a region, if any label is a fraction."""

    scores: CaseScores
    grid: Image
    solid: set[int]

    @property
    def distance_unit(self) -> str | None:
        """Many headers give a spacing but no unit, also in data sets whose other files state one."""
        return "voxel" if self.grid.spacing is None else self.grid.unit


@dataclass(frozen=True, kw_only=True)
class Scorer:
    labels: Collection[int] | None
    background: int
    ignore_label: int | None
    protocol: Protocol
    axes: str | None
    tile: int | None
    progress: bool

    def __call__(self, name: str, predicted: Path, reference: Path) -> Scored:
        pair = _Pair(name, predicted, reference)
        truth, guess = (open_labels(path, axes=self.axes) for path in (reference, predicted))
        opened = truth or guess
        if opened and (self.tile or _BYTES_A_VOXEL * math.prod(opened.voxels.shape) > memory_limit() // 2):
            truth = truth or lazy_of(read_labels(reference, axes=self.axes))
            guess = guess or lazy_of(read_labels(predicted, axes=self.axes))
            with pair.aligning():
                align(guess.grid, like=truth.grid)  # by their indices, as one of them states no directions
            return self._in_chunks(pair, guess, truth)
        return self._whole(pair)

    def read(self, name: str, predicted: Path, reference: Path) -> tuple[Image, Image]:
        """The prediction and its reference, whole and on one grid."""
        pair = _Pair(name, predicted, reference)
        truth, guess = (read_labels(path, axes=self.axes) for path in (pair.reference, pair.predicted))
        for path, image in ((pair.reference, truth), (pair.predicted, guess)):
            if self.labels is None and holds_more_values_than(image.data[0], MOST_LABELS):
                raise _too_many(path)
        if truth.palette and guess.palette:
            pair.check_palettes(guess, truth, np.unique(truth.data).tolist())
        with pair.aligning():
            return align_both(guess, truth)

    def _whole(self, pair: "_Pair") -> Scored:
        guess, truth = self.read(pair.name, pair.predicted, pair.reference)
        if self.tile:
            return self._in_chunks(pair, lazy_of(guess), lazy_of(truth))
        scores = score_case(
            guess.data[0],
            truth.data[0],
            spacing=truth.spacing,
            labels=self.labels,
            background=self.background,
            ignore_label=self.ignore_label,
            protocol=self.protocol,
        )
        return Scored(scores, lazy_of(truth).grid, _solid(scores.overlaps, truth.data[0]))

    def _in_chunks(self, pair: "_Pair", guess: LazyImage, truth: LazyImage) -> Scored:
        shape = truth.voxels.shape[1:]
        sides = (self.tile,) * len(shape) if self.tile else _chunk_for(guess, truth)
        check_tile_count(shape, sides)
        chunks = split(whole(shape), sides)
        totals: dict[int, Overlap] = defaultdict(Overlap)
        solid: set[int] = set()
        with CountDisplay(f"{pair.name}: Scoring chunks", len(chunks), 0, show=self.progress) as display:
            for chunk in chunks:
                (predicted,), (reference,) = guess.voxels.read(chunk), truth.voxels.read(chunk)
                overlaps = count_overlap(*as_scored(predicted, reference, self.protocol, self.ignore_label))
                for label, overlap in overlaps.items():
                    totals[label] += overlap
                solid |= _solid(overlaps, reference)
                for path, side in ((pair.reference, "reference"), (pair.predicted, "predicted")):
                    if self.labels is None and sum(getattr(one, side) > 0 for one in totals.values()) > MOST_LABELS:
                        raise _too_many(path)
                display.advance()
        pair.check_palettes(guess.grid, truth.grid, [label for label, one in totals.items() if one.reference])
        return Scored(score_overlaps(totals, self.ignore_label), truth.grid, solid)


@dataclass(frozen=True)
class _Pair:
    name: str
    predicted: Path
    reference: Path

    def check_palettes(self, guess: Image, truth: Image, present: Collection[int]) -> None:
        shown = {value: truth.palette[value] for value in present if value in truth.palette}
        if indices := renumbered_colour(shown, guess.palette):
            raise ValueError(
                f"case {self.name}: one colour is index {indices[0]} in {self.reference} but {indices[1]} in "
                f"{self.predicted}. Save both as RGB, or with one palette."
            )

    @contextmanager
    def aligning(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"case {self.name}: cannot score {self.predicted} against {self.reference}: {error}\n"
                "Resample the prediction onto the reference's grid, or correct its header."
            ) from error


def _chunk_for(guess: LazyImage, truth: LazyImage) -> tuple[int, ...]:
    """Whole blocks of both files. Where one has pages and the other cubes, memory may force cubes to be cut."""
    block = np.maximum(guess.voxels.block, truth.voxels.block).tolist()
    first, *others = batch_of_blocks(truth.voxels.shape[1:], block, _USUAL_CHUNK)
    return max(min(first, _LARGEST_CHUNK // math.prod(others)), 1), *others


def _solid(found: Collection[int], reference: np.ndarray) -> set[int]:
    return solid_values(reference) if any(label in FRACTIONS for label in found) else set()


def _too_many(path: Path) -> ValueError:
    return ValueError(
        f"{too_many_values(path, f'more than {MOST_LABELS}')} If these are labels, choose some with --labels."
    )
