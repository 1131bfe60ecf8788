"""What checking and planning need to know about a case, small enough to keep for thousands of them."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial import KDTree

from densefield.checking.unpainted import PaintSigns, paint_signs
from densefield.datasets.background import LabelCounts, count_edge
from densefield.datasets.cases import Case
from densefield.datasets.label_values import FEWEST_INSTANCES, VISIBLE_CONTRAST
from densefield.datasets.loading import CaseError, LoadedCase
from densefield.images.image import GREY, Colour, Image
from densefield.images.labels import MOST_LABELS, solid_values, too_many_values
from densefield.images.sparse_labels import Labelling, labelling_of
from densefield.metrics.components import count_components
from densefield.metrics.runs import box_around
from densefield.preprocessing.intensities import is_eight_bit
from densefield.preprocessing.pipeline import is_grey_picture
from densefield.preprocessing.summary import ScanSummary, summarize_scan

_SAMPLES_PER_LABEL = 1000
_MOST_SAMPLED_BYTES = 2**25
_MOST_STROKE_VOXELS = 20_000  # among which the nearest is looked for


@dataclass(frozen=True, slots=True)
class Structure:
    """One label's voxels in one case."""

    intensities: np.ndarray  # (C, samples)
    radius: float  # of the ball with the same ratio of volume to surface, or a guess at that from strokes
    voxels: int
    is_solid: bool = True  # whether it fills a region anywhere, and is not just a rim or a line
    beyond_mask: int = 0  # its voxels outside the brain mask
    # These four are estimated from the samples, before any are dropped.
    mean: tuple[float, ...] = ()  # of each channel
    deviation: tuple[float, ...] = ()
    centre: tuple[float, ...] = ()  # from 0 to 1 along each axis
    spread: float = 0.0  # the deviation of those positions
    # These two are measured only where a check could need them.
    is_one_piece: bool = False
    contacts: Mapping[int, int] = field(default_factory=dict)  # the voxel faces that it shares with each other value


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """A summary of one case, turned as the model will see it."""

    name: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    unit: str | None
    minima: np.ndarray  # (C,)
    structures: dict[int, Structure]  # by label value, background included; empty without a label map
    checksum: int  # of all that training sees, to notice a change on resuming
    channel_names: tuple[str, ...] = ()  # as the file gives them
    is_eight_bit: bool = False
    blank_channels: tuple[int, ...] = ()
    digest: bytes | None = None  # of the voxels alone, so a copy has it in any format and orientation
    subject: str | None = None
    has_mask: bool = False
    summary: ScanSummary | None = None
    label_names: Mapping[int, str] = field(default_factory=dict)  # as the label map gives them
    palette: Mapping[int, Colour] = field(default_factory=dict)
    edge: Counter[int] = field(default_factory=Counter)  # the labels along the label map's edges
    labelling: Labelling = "dense"
    paint: PaintSigns | None = None  # for a dense label map with some foreground

    @property
    def label_counts(self) -> LabelCounts:
        voxels = Counter({value: structure.voxels for value, structure in self.structures.items()})
        return LabelCounts(voxels, self.edge)

    @property
    def is_blank(self) -> bool:
        return len(self.blank_channels) == len(self.minima)


def fingerprint(
    case: Case, loaded: LoadedCase, *, ignore_label: int | None = None, in_voxels: bool = False
) -> Fingerprint:
    """Summarise a case that is turned for the model. With `in_voxels`, any spacing that it states is left out."""
    image = loaded.image
    if in_voxels:
        image = replace(image, spacing=None, unit=None)
    spacing = image.spacing or (1.0,) * (image.data.ndim - 1)
    intensities = image.data.reshape(len(image.data), -1)
    minima = intensities.min(1)
    channel_names = GREY if is_grey_picture(image) else image.channel_names

    structures: dict[int, Structure] = {}
    label_names: dict[int, str] = {}
    palette: dict[int, Colour] = {}
    edge: Counter[int] = Counter()
    labelling: Labelling = "none"
    paint = None
    labels = loaded.labels
    if labels is not None:
        values = _label_values(case, labels, ignore_label)
        structures = _structures(values, labels.data[0], intensities, spacing, loaded.mask)
        labelling = labelling_of(labels.data[0], ignore_label)
        if labelling == "dense" and len(values) > 1:
            paint = paint_signs(labels.data[0], values, image.data, spacing)
        elif labelling != "dense":
            for value, structure in structures.items():
                radius = _sparse_radius(labels.data[0], value, ignore_label, labelling, spacing)
                structures[value] = replace(structure, radius=radius)
        label_names = {value: labels.label_names[value] for value in values if value in labels.label_names}
        palette = {value: labels.palette[value] for value in values if value in labels.palette}
        edge = count_edge(labels.data[0])
    return Fingerprint(
        name=case.name,
        shape=image.data.shape[1:],
        spacing=image.spacing,
        unit=image.unit,
        minima=minima,
        structures=structures,
        checksum=_checksum(loaded, spacing),
        channel_names=channel_names,
        is_eight_bit=is_eight_bit(image.data),
        blank_channels=tuple(np.flatnonzero(intensities.max(1) == minima).tolist()),
        digest=loaded.digest,
        subject=case.subject,
        has_mask=case.mask is not None,
        summary=summarize_scan(image, loaded.mask),
        label_names=label_names,
        palette=palette,
        edge=edge,
        labelling=labelling,
        paint=paint,
    )


def _label_values(case: Case, labels: Image, ignore_label: int | None) -> list[int]:
    values = [value for value in np.unique(labels.data).tolist() if value != ignore_label]
    if len(values) > MOST_LABELS:
        raise CaseError(case.name, too_many_values(case.label or "the label map", f"{len(values):,}"))
    return values


def _checksum(loaded: LoadedCase, spacing: tuple[float, ...]) -> int:
    arrays = [np.array(spacing), loaded.image.data]
    if loaded.labels is not None:
        arrays.append(loaded.labels.data)
    if loaded.mask is not None:
        arrays.append(loaded.mask)
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return checksum


def _structures(
    values: list[int], labels: np.ndarray, intensities: np.ndarray, spacing: tuple[float, ...], mask: np.ndarray | None
) -> dict[int, Structure]:
    generator = np.random.default_rng(0)
    solid = solid_values(labels)
    # Only labels that could number instances, or be a void rim, need their pieces and neighbours known.
    may_be_instances = len(values) > FEWEST_INSTANCES
    may_have_void = len(values) > 2 and (values[0] < 0 or values[-1] > VISIBLE_CONTRAST)
    is_doubtful = may_be_instances or may_have_void
    structures = {}
    for value in values:
        inside = labels == value
        voxels = np.flatnonzero(inside)
        beyond_mask = 0
        if mask is not None:
            beyond_mask = int(np.count_nonzero(inside & ~mask))
        sampled = generator.choice(voxels, _SAMPLES_PER_LABEL)
        samples = intensities[:, sampled]
        positions = (np.column_stack(np.unravel_index(sampled, labels.shape)) + 0.5) / labels.shape

        box = box_around(inside)
        is_one_piece = False
        contacts: Counter[int] = Counter()
        if is_doubtful and 2 * len(voxels) < labels.size:
            is_one_piece = count_components(inside[box]) == 1
            contacts = _contacts(labels[box], inside[box])
        structures[value] = Structure(
            intensities=samples,
            radius=_radius(inside[box], spacing),
            voxels=len(voxels),
            is_solid=value in solid,
            beyond_mask=beyond_mask,
            mean=tuple(samples.mean(axis=1, dtype=float).tolist()),
            deviation=tuple(samples.std(axis=1, dtype=float).tolist()),
            centre=tuple(positions.mean(0).tolist()),
            spread=float(np.linalg.norm(positions.std(0))),
            is_one_piece=is_one_piece,
            contacts=dict(contacts),
        )
    return structures


def _contacts(labels: np.ndarray, inside: np.ndarray) -> Counter[int]:
    """Count the voxel faces that the region `inside` shares with each other label."""
    neighbours = []
    for axis in range(labels.ndim):
        before = (*[slice(None)] * axis, slice(None, -1))
        after = (*[slice(None)] * axis, slice(1, None))
        neighbours.append(labels[after][inside[before] > inside[after]])
        neighbours.append(labels[before][inside[after] > inside[before]])
    values, faces = np.unique(np.concatenate(neighbours), return_counts=True)
    return Counter(dict(zip(values.tolist(), faces.tolist(), strict=True)))


def _radius(inside: np.ndarray, spacing: tuple[float, ...], is_labelled: np.ndarray | None = None) -> float:
    """The radius of the ball that has the same ratio of volume to surface as the region `inside`."""
    # Both are in units of a voxel's volume. The surface is that of the voxel faces across each axis.
    surface = 0.0
    for axis, size in enumerate(spacing):
        faces = np.diff(inside, axis=axis)
        if is_labelled is not None:
            faces &= ~np.diff(is_labelled, axis=axis)
        surface += np.count_nonzero(faces) / size
    if surface == 0:
        return np.inf
    return inside.ndim * np.count_nonzero(inside) / surface


def _sparse_radius(
    labels: np.ndarray, value: int, unlabelled: int | None, labelling: Labelling, spacing: tuple[float, ...]
) -> float:
    """A structure's radius, from the part of its outline that is drawn, or else halfway to other labels' strokes."""
    inside = labels == value
    is_labelled = labels != unlabelled
    if labelling == "slices":
        return _radius(inside, spacing, is_labelled)
    generator = np.random.default_rng(0)

    def some_positions(region: np.ndarray, most: int) -> np.ndarray:
        voxels = generator.permutation(np.flatnonzero(region))[:most]
        return np.column_stack(np.unravel_index(voxels, labels.shape)) * spacing

    others = KDTree(some_positions(is_labelled & ~inside, _MOST_STROKE_VOXELS))
    distances, _ = others.query(some_positions(inside, _SAMPLES_PER_LABEL))
    return float(np.median(distances)) / 2


class Fingerprints:
    """Collects fingerprints, and bounds the memory of their intensity samples.

    Whenever those grow too large, the label that has the most keeps only half as many in every case.
    """

    def __init__(self) -> None:
        self.cases: list[Fingerprint] = []
        self._samples_per_case: dict[int, int] = {}  # by label value
        self._bytes: Counter[int] = Counter()  # by label value

    def add(self, case: Fingerprint) -> None:
        self.cases.append(case)
        for value in case.structures:
            self._samples_per_case.setdefault(value, _SAMPLES_PER_LABEL)
            self._bytes[value] += self._thin(case, value)
        while self._bytes.total() > _MOST_SAMPLED_BYTES:
            largest = max(self._bytes, key=lambda value: self._bytes[value])
            if self._samples_per_case[largest] == 1:
                break
            self._samples_per_case[largest] //= 2
            holders = [other for other in self.cases if largest in other.structures]
            self._bytes[largest] = sum(self._thin(holder, largest) for holder in holders)

    def _thin(self, case: Fingerprint, value: int) -> int:
        """Drop the samples of one label that a case may not keep, and return the bytes of the rest."""
        structure = case.structures[value]
        # They were drawn at random, so the first few are as good as any.
        samples = structure.intensities[:, : self._samples_per_case[value]].copy()
        case.structures[value] = replace(structure, intensities=samples)
        return samples.nbytes
