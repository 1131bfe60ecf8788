"""What checking and planning need to know about a case, small enough to keep for thousands of them."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from densefield.datasets.cases import Case
from densefield.datasets.loading import CaseError, LoadedCase
from densefield.images.image import GREY, Colour
from densefield.images.labels import MOST_LABELS, solid_values, too_many_values
from densefield.preprocessing.intensities import is_eight_bit
from densefield.preprocessing.pipeline import is_grey_picture

_SAMPLES_PER_LABEL = 1000
_MOST_SAMPLED_BYTES = 2**25


@dataclass(frozen=True, slots=True)
class Structure:
    """One label's voxels in one case."""

    intensities: np.ndarray  # (C, samples)
    radius: float  # of the ball with the same ratio of volume to surface
    voxels: int
    is_solid: bool = True  # anywhere, and not just a rim or a line
    beyond_mask: int = 0  # voxels


@dataclass(frozen=True, slots=True)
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


class Fingerprints:
    """Collects them, and bounds their intensity samples: the label that holds most has those of every case halved."""

    def __init__(self) -> None:
        self.cases: list[Fingerprint] = []
        self._samples: dict[int, int] = {}  # that a case keeps of each label
        self._bytes: Counter[int] = Counter()

    def add(self, case: Fingerprint) -> None:
        self.cases.append(case)
        for value in case.structures:
            self._samples.setdefault(value, _SAMPLES_PER_LABEL)
            self._bytes[value] += self._thin(case, value)
        while self._bytes.total() > _MOST_SAMPLED_BYTES:
            ((value, _),) = self._bytes.most_common(1)
            if self._samples[value] == 1:
                break
            self._samples[value] //= 2
            self._bytes[value] = sum(self._thin(held, value) for held in self.cases if value in held.structures)

    def _thin(self, case: Fingerprint, value: int) -> int:
        """The samples were drawn at random, so the first few are as good as any. Returns their bytes."""
        kept = case.structures[value].intensities[:, : self._samples[value]].copy()
        case.structures[value] = replace(case.structures[value], intensities=kept)
        return kept.nbytes


def fingerprint(
    case: Case, loaded: LoadedCase, *, ignore_label: int | None = None, in_voxels: bool = False
) -> Fingerprint:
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
        name=case.name,
        shape=image.data.shape[1:],
        spacing=stated,
        unit=unit,
        minima=minima,
        structures=_structures(values, labels.data[0], intensities, spacing, loaded.mask) if labels else {},
        checksum=checksum,
        channel_names=GREY if is_grey_picture(image) else image.channel_names,
        is_eight_bit=is_eight_bit(intensities),
        blank_channels=tuple(np.flatnonzero(intensities.max(1) == minima).tolist()),
        digest=hashlib.sha256(image.data.data).digest(),
        subject=case.subject,
        has_mask=case.mask is not None,
        label_names={value: labels.label_names[value] for value in values if labels and value in labels.label_names},
        palette={value: labels.palette[value] for value in values if labels and value in labels.palette},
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
            intensities=intensities[:, generator.choice(voxels, _SAMPLES_PER_LABEL)],
            radius=labels.ndim * len(voxels) / faces if faces else np.inf,
            voxels=len(voxels),
            is_solid=value in solid,
            beyond_mask=0 if mask is None else int(np.count_nonzero(inside & ~mask)),
        )
    return structures
