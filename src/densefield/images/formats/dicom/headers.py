"""Open a DICOM file safely, and read the tags that place and scale its pixels. Nothing about the patient is kept."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.multival import MultiValue
from pydicom.uid import (
    UID,
    ExplicitVRBigEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    MediaStorageDirectoryStorage,
)

from densefield.images.guards import decoding
from densefield.images.modality import modality_code

_FLOAT_PIXELS = {"FloatPixelData": "float32", "DoubleFloatPixelData": "float64"}
# These have pixels, but no meaning without tags that are not read here.
_NOT_SCANS = ("Segmentation Storage", "RT Dose Storage")
# Longer values, such as the pixels, are read only when they are used.
_DEFERRED_BYTES = 4096

Numbers = tuple[float, ...]


@dataclass(frozen=True)
class Frame:
    """One picture in a file. Positions and directions are LPS, and lengths are millimetres.

    Attributes:
        name: what a message calls it.
        orientation: the direction in which x grows, then that in which y grows.
        pixel_size: the size along y, then along x.
        thickness: its depth, which is used only if it is the image's only frame.
    """

    name: str
    position: Numbers | None
    orientation: Numbers | None
    pixel_size: Numbers | None
    thickness: float
    slope: float
    intercept: float

    @property
    def is_oriented(self) -> bool:
        # Some radiographs state a position, with an orientation of zeros.
        return self.orientation is not None and any(self.orientation)

    @property
    def is_rescaled(self) -> bool:
        return self.slope != 1 or self.intercept != 0


@dataclass(frozen=True)
class DicomHeader:
    """The tags of a file that holds an image.

    Attributes:
        frames: Empty if the file has several but does not describe each.
        padding: The lowest and the highest stored value of pixels that were not measured, if it names any.
    """

    path: Path
    series_uid: str
    series_name: str
    syntax: UID
    photometric: str
    shape: tuple[int, int]
    dtype: np.dtype
    frame_count: int
    frames: tuple[Frame, ...]
    has_modality_table: bool
    is_mosaic: bool
    was_lossy: bool
    modality: str | None
    padding: tuple[int, int] | None


@dataclass(frozen=True)
class NotAScan:
    """A report, a structure set, a segmentation or the like."""

    path: Path
    kind: str


def read_header(path: Path) -> DicomHeader | NotAScan:
    with open_dataset(path) as dataset:
        sop_class = UID(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
        kind = "private"
        if sop_class.keyword:
            kind = sop_class.name.partition(" Storage")[0]
        if sop_class.name.endswith(_NOT_SCANS) or sop_class == MediaStorageDirectoryStorage:
            return NotAScan(path, kind)
        if any(keyword in dataset for keyword in ("PixelData", *_FLOAT_PIXELS)):
            return _image_header(dataset, path)
        # The instance UID is stored after the class UID. If it is missing, the class may itself be cut short.
        if "Image" in kind or "SOPInstanceUID" not in dataset or (kind == "private" and "Rows" in dataset):
            raise ValueError("its pixels are missing or break off")
        return NotAScan(path, kind)


@contextmanager
def open_dataset(path: Path) -> Iterator[Dataset]:
    """Open a file so that damage gives a message, and never a warning or a huge allocation.

    pydicom parses a value only when it is used, so a failure anywhere in the block is reported as damage to the file.
    """
    # pydicom warns of every departure from the standard, and may quote a patient's tags as it does.
    with decoding(path), warnings.catch_warnings(action="ignore"), _BoundedReader(path) as stream:
        dataset = dcmread(stream, defer_size=_DEFERRED_BYTES, force=True)
        # Without a buffer, pydicom would open the file again for deferred values, with no bound on what it reads.
        dataset.buffer = dataset.buffer or stream
        if not dataset.file_meta.get("TransferSyntaxUID"):
            dataset.file_meta.TransferSyntaxUID = _detected_syntax(dataset)
        yield dataset


class _BoundedReader(io.BufferedReader):
    """Never asks for more than the file's size: Python allocates all of it, and a damaged tag may claim gigabytes."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(str(path)))
        self._file_size = path.stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None:
            size = min(size, self._file_size)
        return super().read(size)


def _detected_syntax(dataset: Dataset) -> UID:
    is_implicit, is_little_endian = dataset.original_encoding
    if is_implicit:
        return ImplicitVRLittleEndian
    if is_little_endian:
        return ExplicitVRLittleEndian
    return ExplicitVRBigEndian


def _image_header(dataset: Dataset, path: Path) -> DicomHeader:
    rows = int(dataset.Rows)
    columns = int(dataset.Columns)
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if min(rows, columns, frame_count) < 1:
        raise ValueError(f"it claims {frame_count} frame(s) of {columns}×{rows} pixels")

    number = dataset.get("SeriesNumber")
    series_name = f"series {number}"
    if number in (None, ""):
        series_name = "a series with no number"
    series_uid = str(dataset.get("SeriesInstanceUID") or series_name)
    description = dataset.get("SeriesDescription")
    if description:
        series_name += f" {str(description)!r}"

    return DicomHeader(
        path,
        series_uid=series_uid,
        series_name=series_name,
        syntax=UID(dataset.file_meta.TransferSyntaxUID),
        photometric=str(dataset.PhotometricInterpretation),
        shape=(rows, columns),
        dtype=_stored_type(dataset),
        frame_count=frame_count,
        frames=describe_frames(dataset, frame_count, path),
        has_modality_table=bool(dataset.get("ModalityLUTSequence")),
        is_mosaic="MOSAIC" in (dataset.get("ImageType") or ()),
        was_lossy=dataset.get("LossyImageCompression") == "01",
        modality=modality_code(dataset.get("Modality")),
        padding=_padding(dataset),
    )


def _padding(dataset: Dataset) -> tuple[int, int] | None:
    value = dataset.get("PixelPaddingValue")
    limit = dataset.get("PixelPaddingRangeLimit")
    if not isinstance(value, int) or dataset.get("SamplesPerPixel") != 1:
        return None
    if not isinstance(limit, int):
        limit = value
    # Scanners write these with either sign, as 63536 for -2000. Their bits mean what the pixels' bits do.
    dtype = np.int16 if dataset.get("PixelRepresentation") else np.uint16
    ends = np.array([value, limit]).astype(dtype)
    return int(ends.min()), int(ends.max())


def _stored_type(dataset: Dataset) -> np.dtype:
    for keyword, name in _FLOAT_PIXELS.items():
        if keyword in dataset:
            return np.dtype(name)
    allocated = dataset.BitsAllocated
    stored = dataset.BitsStored
    high_bit = dataset.get("HighBit")
    if allocated not in (1, 8, 16, 32, 64) or not 0 < stored <= allocated or (high_bit or 0) >= stored:
        raise ValueError(f"it claims {stored} of {allocated} bits a value, up to bit {high_bit}")
    kind = "i" if dataset.PixelRepresentation else "u"
    return np.dtype(f"{kind}{math.ceil(allocated / 8)}")


def describe_frames(dataset: Dataset, frame_count: int, path: Path) -> tuple[Frame, ...]:
    shared_groups = list(dataset.get("SharedFunctionalGroupsSequence") or ())
    frame_groups = dataset.get("PerFrameFunctionalGroupsSequence")
    if not frame_groups:
        if frame_count > 1:
            return ()
        return (_describe_frame(path.name, _FrameTags(dataset, shared_groups)),)
    if len(frame_groups) != frame_count:
        raise ValueError(f"it claims {frame_count} frames but describes {len(frame_groups)}")
    frames = []
    for number, group in enumerate(frame_groups, start=1):
        tags = _FrameTags(dataset, [group, *shared_groups])
        frames.append(_describe_frame(f"{path.name} frame {number}", tags))
    return tuple(frames)


@dataclass(frozen=True)
class _FrameTags:
    """Looks up a frame's tags.

    Enhanced files state a value in a functional group, for one frame or for all. Classic files state it at the top.
    """

    dataset: Dataset
    groups: list[Dataset]

    def numbers(self, sequence: str, keyword: str, count: int) -> Numbers | None:
        """Return the `count` numbers of the tag `keyword`, which enhanced files keep in `sequence`."""
        items: list[Dataset] = []
        for group in self.groups:
            items.extend(group.get(sequence) or ())
        for item in (*items, self.dataset):
            numbers = _parse_numbers(item, keyword, count)
            if numbers:
                return numbers
        return None

    def number(self, sequence: str, keyword: str, default: float) -> float:
        numbers = self.numbers(sequence, keyword, 1)
        if numbers is None:
            return default
        return numbers[0]


def _describe_frame(name: str, tags: _FrameTags) -> Frame:
    pixel_size = _pixel_size(tags)
    slope = tags.number("PixelValueTransformationSequence", "RescaleSlope", default=1.0)
    intercept = tags.number("PixelValueTransformationSequence", "RescaleIntercept", default=0.0)
    if slope == 0:
        raise ValueError("its RescaleSlope is 0")
    return Frame(
        name,
        position=tags.numbers("PlanePositionSequence", "ImagePositionPatient", 3),
        orientation=tags.numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6),
        pixel_size=pixel_size,
        thickness=_thickness(tags),
        slope=slope,
        intercept=intercept,
    )


def _pixel_size(tags: _FrameTags) -> Numbers | None:
    in_patient = tags.numbers("PixelMeasuresSequence", "PixelSpacing", 2)
    on_detector = tags.numbers("FramePixelDataPropertiesSequence", "ImagerPixelSpacing", 2)
    for size in (in_patient, on_detector):
        if size and min(size) > 0:  # 0 is written for "unknown"
            return size
    return None


def _thickness(tags: _FrameTags) -> float:
    for keyword in ("SpacingBetweenSlices", "SliceThickness"):  # in ITK's order of preference
        with suppress(ValueError):  # a bad value is harmless, since no voxel's place depends on it
            thickness = tags.number("PixelMeasuresSequence", keyword, default=0.0)
            if thickness:
                return abs(thickness)
    return 1.0


def _parse_numbers(dataset: Dataset, keyword: str, count: int) -> Numbers:
    """Return the tag's `count` numbers, or none if it is absent or empty."""
    values = dataset.get(keyword)
    if not isinstance(values, MultiValue):
        values = [values]
    numbers = tuple(float(value) for value in values if value not in (None, ""))
    are_valid = len(numbers) == count and all(math.isfinite(number) for number in numbers)
    if numbers and not are_valid:
        raise ValueError(f"its {keyword} is not {count} finite number(s)")
    return numbers
