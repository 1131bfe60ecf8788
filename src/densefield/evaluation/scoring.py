"""Read one prediction with its reference and score them: whole or, if they would not fit, chunk by chunk."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from densefield.datasets.background import count_edge
from densefield.datasets.label_values import is_default_name
from densefield.datasets.loading import naming_case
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
from densefield.images.mask_files import MaskFiles, read_truth, undrawn_labels
from densefield.images.memory import memory_limit
from densefield.images.orientation import align, align_both
from densefield.images.sparse_labels import Labelling, labelling_of, without_empty_slices
from densefield.images.units import millimetres_or_one
from densefield.images.voxel_size import with_option_voxel_size
from densefield.images.windows import batch_of_blocks, split
from densefield.metrics.case import CaseScores, Protocol, against, as_scored, score_case, score_overlaps
from densefield.metrics.overlap import Overlap, count_with_regions
from densefield.metrics.runs import holds_more_values_than
from densefield.outputs.progress import CountDisplay
from densefield.tiling.limits import check_tile_count

_BYTES_PER_VOXEL = 16  # for both maps, their connected components and their boundaries
_USUAL_CHUNK_VOXELS = 2**24
_MAX_CHUNK_VOXELS = 2**27


@dataclass(frozen=True)
class ScoredPair:
    """The scores of one prediction, and what was learned about its reference on the way."""

    scores: CaseScores
    grid: Image  # the reference's
    solid_values: set[int]  # the reference's values that fill a region; looked for only if a label is a fraction
    edge: Counter[int]  # the labels along the reference's edges

    @property
    def distance_unit(self) -> str | None:
        """The unit of H95, or None if the header gives a spacing without one, as many do."""
        if self.grid.spacing is None:
            return "voxel"
        return self.grid.unit


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """Scores pairs of label files with one set of `evaluate`'s options."""

    labels: Collection[int] | None
    background: int
    ignore_label: int | None
    protocol: Protocol
    axes: str | None
    voxel_size: tuple[float, ...] | None
    tile: int | None
    progress: bool
    tolerance: float | None = None  # of the surface Dice, in millimetres
    only_painted_slices: bool = False  # whether the reference's other slices get the ignore label
    structures: Mapping[Path, MaskFiles] = field(default_factory=dict)  # of the references that are several files

    def __call__(self, name: str, predicted: Path, reference: Path) -> ScoredPair:
        files = _FilePair(name, predicted, reference)
        if reference in self.structures:
            scored = self._score_in_memory(files)
            undrawn = tuple(undrawn_labels(self.structures[reference]))
            return replace(scored, scores=replace(scored.scores, undrawn=undrawn))
        # Each is None if its format can only be read whole.
        truth = open_labels(reference, axes=self.axes)
        prediction = open_labels(predicted, axes=self.axes)
        if self.only_painted_slices or not self._needs_chunks(truth or prediction):
            return self._score_in_memory(files)
        if truth is None or prediction is None:  # one must be read whole, so the other fits in memory too
            whole_prediction, whole_truth = self.read(name, predicted, reference)
            return self._score_in_chunks(files, lazy_of(whole_prediction), lazy_of(whole_truth))
        with files.explaining_grid_errors():
            # This only checks the grids. Neither states directions, so their voxels are paired by index.
            align(prediction.grid, like=truth.grid)
        return self._score_in_chunks(files, prediction, truth)

    def read(self, name: str, predicted: Path, reference: Path) -> tuple[Image, Image]:
        """Return the prediction and its reference, whole and on one grid."""
        files = _FilePair(name, predicted, reference)
        masks = self.structures.get(reference, ())
        truth = read_truth(reference, masks, self.axes)
        prediction = read_labels(predicted, axes=self.axes)
        for label in undrawn_labels(masks):  # which may lie anywhere in the reference's background
            prediction = replace(prediction, data=prediction.data * (prediction.data != label))
        if self.labels is None:
            if holds_more_values_than(truth.data[0], MOST_LABELS):
                raise _too_many_labels_error(reference)
            if holds_more_values_than(prediction.data[0], MOST_LABELS):
                raise _too_many_labels_error(predicted)
        if truth.palette and prediction.palette:
            files.check_palettes(prediction, truth, np.unique(truth.data).tolist())
        files.check_segments(prediction, truth)
        with files.explaining_grid_errors():
            prediction, truth = align_both(prediction, truth)
        with naming_case(name):
            truth = with_option_voxel_size(truth, self.voxel_size)
        if self.only_painted_slices and self.ignore_label is not None:
            truth = replace(truth, data=without_empty_slices(truth.data[0], self.ignore_label)[None])
        return prediction.on_grid_of(truth), truth

    def _needs_chunks(self, label_map: LazyImage | None) -> bool:
        if label_map is None:
            return False
        if self.tile:
            return True
        return _BYTES_PER_VOXEL * math.prod(label_map.voxels.shape) > memory_limit() // 2

    def _score_in_memory(self, files: "_FilePair") -> ScoredPair:
        prediction, truth = self.read(files.name, files.predicted, files.reference)
        if self.tile:
            return self._score_in_chunks(files, lazy_of(prediction), lazy_of(truth))
        scores = score_case(
            prediction.data[0],
            truth.data[0],
            spacing=truth.spacing,
            labels=self.labels,
            background=self.background,
            ignore_label=self.ignore_label,
            protocol=self.protocol,
            tolerance=self._tolerance_in(truth.unit),
        )
        scores = against(scores, labelling_of(truth.data[0], self.ignore_label))
        solid = _solid_values_if_needed(scores.overlaps, truth.data[0])
        return ScoredPair(scores, lazy_of(truth).grid, solid, count_edge(truth.data[0]))

    def _tolerance_in(self, unit: str | None) -> float | None:
        if self.tolerance is None:
            return None
        return self.tolerance / millimetres_or_one(unit)

    def _score_in_chunks(self, files: "_FilePair", prediction: LazyImage, truth: LazyImage) -> ScoredPair:
        shape = truth.voxels.shape[1:]
        chunk_shape = self._chunk_shape(prediction, truth)
        check_tile_count(shape, chunk_shape)
        chunks = split(whole(shape), chunk_shape)
        totals: dict[int, Overlap] = defaultdict(Overlap)
        solid: set[int] = set()
        edge: Counter[int] = Counter()
        labellings: Counter[Labelling] = Counter()
        with CountDisplay(f"{files.name}: Scoring chunks", len(chunks), 0, show=self.progress) as display:
            for chunk in chunks:
                predicted = prediction.voxels.read(chunk)[0]
                reference = truth.voxels.read(chunk)[0]
                maps = as_scored(predicted, reference, self.protocol, self.ignore_label)
                overlaps = count_with_regions(*maps, self.labels or ())
                for label, overlap in overlaps.items():
                    totals[label] += overlap
                solid |= _solid_values_if_needed(overlaps, reference)
                labellings[labelling_of(reference, self.ignore_label)] += 1
                edge += count_edge(reference, chunk, shape)
                if self.labels is None:
                    files.check_label_counts(totals)
                display.advance()
        reference_labels = [label for label, total in totals.items() if total.reference]
        files.check_palettes(prediction.grid, truth.grid, reference_labels)
        scores = score_overlaps(totals, self.ignore_label)
        del labellings["none"]
        if labellings:
            scores = against(scores, max(labellings, key=lambda kind: labellings[kind]))
        return ScoredPair(scores, truth.grid, solid, edge)

    def _chunk_shape(self, prediction: LazyImage, truth: LazyImage) -> tuple[int, ...]:
        """Return the size that was asked for, or else one that holds whole blocks of both files."""
        shape = truth.voxels.shape[1:]
        if self.tile:
            return (self.tile,) * len(shape)
        block = np.maximum(prediction.voxels.block, truth.voxels.block).tolist()
        depth, *plane = batch_of_blocks(shape, block, _USUAL_CHUNK_VOXELS)
        # Where one file has pages and the other cubes, memory may force the cubes to be cut.
        max_depth = _MAX_CHUNK_VOXELS // math.prod(plane)
        depth = max(min(depth, max_depth), 1)
        return (depth, *plane)


@dataclass(frozen=True)
class _FilePair:
    """The two files of a case, with the checks whose messages name them."""

    name: str
    predicted: Path
    reference: Path

    def check_palettes(self, prediction: Image, truth: Image, reference_labels: Collection[int]) -> None:
        """Refuse palettes that give different indices to a colour that the reference uses."""
        used_colours = {label: truth.palette[label] for label in reference_labels if label in truth.palette}
        indices = renumbered_colour(used_colours, prediction.palette)
        if indices:
            raise ValueError(
                f"case {self.name}: one colour is index {indices[0]} in {self.reference} but {indices[1]} in "
                f"{self.predicted}. Save both as RGB, or with one palette."
            )

    def check_segments(self, prediction: Image, truth: Image) -> None:
        """Refuse files that give different values to a segment of one name. Slicer numbers them as they are made."""
        for value, name in truth.label_names.items():
            values = [other for other in prediction.label_names if prediction.label_names[other] == name]
            if values and value not in values and not is_default_name(name):
                raise ValueError(
                    f"case {self.name}: the segment {name!r} has the label value {value} in {self.reference} but "
                    f"{values[0]} in {self.predicted}. Export the segments in one order in both."
                )

    def check_label_counts(self, overlaps: Mapping[int, Overlap]) -> None:
        reference_labels = [label for label, overlap in overlaps.items() if overlap.reference]
        if len(reference_labels) > MOST_LABELS:
            raise _too_many_labels_error(self.reference)
        predicted_labels = [label for label, overlap in overlaps.items() if overlap.predicted]
        if len(predicted_labels) > MOST_LABELS:
            raise _too_many_labels_error(self.predicted)

    @contextmanager
    def explaining_grid_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"case {self.name}: cannot score {self.predicted} against {self.reference}: {error}\n"
                "Resample the prediction onto the reference's grid, or correct its header."
            ) from error


def _solid_values_if_needed(labels: Collection[int], reference: np.ndarray) -> set[int]:
    """Return the values that fill a region. They tell a fraction that is a label from one left by interpolation."""
    if any(label in FRACTIONS for label in labels):
        return solid_values(reference)
    return set()


def _too_many_labels_error(path: Path) -> ValueError:
    problem = too_many_values(path, f"more than {MOST_LABELS}")
    return ValueError(f"{problem} If these are labels, choose some with --labels.")
