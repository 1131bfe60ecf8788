"""What planning needs to know about a case, small enough to keep for thousands of them."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from densefield.datasets.cases import Case, load_case
from densefield.datasets.intensities import is_eight_bit
from densefield.images import Image, for_model

MAX_LABELS = 200
_SAMPLES_PER_LABEL = 1000


@dataclass(frozen=True)
class Structure:
    """One label's voxels in one case."""

    intensities: np.ndarray  # (C, samples)
    radius: float  # of the ball with the same ratio of volume to surface
    voxels: int


@dataclass(frozen=True)
class Fingerprint:
    name: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    unit: str | None
    minima: np.ndarray  # (C,)
    structures: dict[int, Structure]  # by label value, background included
    checksum: int
    channel_names: tuple[str, ...] = ()  # as the file gives them
    is_eight_bit: bool = False


def load_canonical(case: Case, *, slices: bool = False) -> tuple[Image, np.ndarray]:
    """A labelled case, turned so that every case has the same axes however it was stored."""
    image, labels = load_case(case)
    assert labels is not None
    return for_model(image, slices=slices), for_model(replace(image, data=labels[None]), slices=slices).data[0]


def fingerprint(
    case: Case, *, ignore_label: int | None = None, in_voxels: bool = False, slices: bool = False
) -> Fingerprint:
    """With `in_voxels`, the case is described as if its file gave no spacing."""
    image, labels = load_canonical(case, slices=slices)
    stated, unit = (None, None) if in_voxels else (image.spacing, image.unit)
    spacing = stated or (1.0,) * labels.ndim
    values = [value for value in np.unique(labels).tolist() if value != ignore_label]
    if len(values) > MAX_LABELS:
        raise ValueError(
            f"case {case.name}: {case.label} holds {len(values):,} different values; a label map may have "
            f"{MAX_LABELS}. Is it an image, or a map of instances or probabilities?"
        )
    intensities = image.data.reshape(len(image.data), -1)
    generator = np.random.default_rng(0)
    structures = {}
    for value in values:
        inside = labels == value
        voxels = np.flatnonzero(inside)
        # Surface over volume, from the faces across each axis.
        faces = sum(np.count_nonzero(np.diff(inside, axis=axis)) / size for axis, size in enumerate(spacing))
        radius = labels.ndim * len(voxels) / faces if faces else np.inf
        structures[value] = Structure(intensities[:, generator.choice(voxels, _SAMPLES_PER_LABEL)], radius, len(voxels))
    checksum = zlib.crc32(labels.data, zlib.crc32(image.data.data, zlib.crc32(np.array(spacing).data)))
    return Fingerprint(
        case.name,
        labels.shape,
        stated,
        unit,
        intensities.min(1),
        structures,
        checksum,
        image.channel_names,
        is_eight_bit(intensities),
    )
