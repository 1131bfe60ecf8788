"""What checking and planning need to know about a case, small enough to keep for thousands of them."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from densefield.datasets.cases import Case
from densefield.datasets.intensities import is_eight_bit
from densefield.datasets.loading import CaseError, Loaded
from densefield.datasets.preprocessing import is_grey_picture
from densefield.images.image import GREY, Colour
from densefield.images.labels import MOST_LABELS, solid_values, too_many_values

_SAMPLES_PER_LABEL = 1000


@dataclass(frozen=True)
class Structure:
    """One label's voxels in one case."""

    intensities: np.ndarray  # (C, samples)
    radius: float  # of the ball with the same ratio of volume to surface
    voxels: int
    is_solid: bool = True  # anywhere, and not just a rim or a line
    beyond_mask: int = 0  # voxels


@dataclass(frozen=True)
class Fingerprint:
    name: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    unit: str | None
    minima: np.ndarray  # (C,)
    structures: dict[int, Structure]  # by label value, background included; empty without a label map
    checksum: int
    channel_names: tuple[str, ...] = ()  # as the file gives them
    is_eight_bit: bool = False
    blank_channels: tuple[int, ...] = ()
    digest: bytes | None = None  # of the voxels alone, so a copy has it in any format and orientation
    subject: str | None = None
    has_mask: bool = False
    label_names: Mapping[int, str] = field(default_factory=dict)  # as the label map gives them
    palette: Mapping[int, Colour] = field(default_factory=dict)


def fingerprint(case: Case, loaded: Loaded, *, ignore_label: int | None = None, in_voxels: bool = False) -> Fingerprint:
    """`loaded` is turned for the model. With `in_voxels`, the case is described as if its file gave no spacing."""
    image, labels = loaded.image, loaded.labels
    stated, unit = (None, None) if in_voxels else (image.spacing, image.unit)
    spacing = stated or (1.0,) * (image.data.ndim - 1)
    intensities = image.data.reshape(len(image.data), -1)
    values = [value for value in np.unique(labels.data).tolist() if value != ignore_label] if labels else []
    if len(values) > MOST_LABELS:
        raise CaseError(case.name, too_many_values(case.label or "", f"{len(values):,}"))
    checksum = 0
    for part in (np.array(spacing), image.data, labels.data if labels else None, loaded.mask):
        checksum = checksum if part is None else zlib.crc32(part.data, checksum)
    minima = intensities.min(1)
    return Fingerprint(
        case.name,
        image.data.shape[1:],
        stated,
        unit,
        minima,
        _structures(values, labels.data[0], intensities, spacing, loaded.mask) if labels else {},
        checksum,
        GREY if is_grey_picture(image) else image.channel_names,
        is_eight_bit(intensities),
        tuple(np.flatnonzero(intensities.max(1) == minima).tolist()),
        hashlib.sha256(image.data.data).digest(),
        case.subject,
        case.mask is not None,
        {value: labels.label_names[value] for value in values if labels and value in labels.label_names},
        {value: labels.palette[value] for value in values if labels and value in labels.palette},
    )


def _structures(
    values: list[int], labels: np.ndarray, intensities: np.ndarray, spacing: tuple[float, ...], mask: np.ndarray | None
) -> dict[int, Structure]:
    generator, solid = np.random.default_rng(0), solid_values(labels)
    structures = {}
    for value in values:
        inside = labels == value
        voxels = np.flatnonzero(inside)
        # Surface over volume, from the faces across each axis.
        faces = sum(np.count_nonzero(np.diff(inside, axis=axis)) / size for axis, size in enumerate(spacing))
        structures[value] = Structure(
            intensities[:, generator.choice(voxels, _SAMPLES_PER_LABEL)],
            labels.ndim * len(voxels) / faces if faces else np.inf,
            len(voxels),
            value in solid,
            0 if mask is None else int(np.count_nonzero(inside & ~mask)),
        )
    return structures
