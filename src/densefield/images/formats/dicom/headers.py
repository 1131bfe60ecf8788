"""Take from a file's tags what places and scales its pixels. Nothing about the patient is kept."""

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

_FLOAT_PIXELS = {"FloatPixelData": "float32", "DoubleFloatPixelData": "float64"}
# These have pixels, but no meaning without tags that are not read here.
_NOT_SCANS = ("Segmentation Storage", "RT Dose Storage")

Numbers = tuple[float, ...]


@dataclass(frozen=True)
class Frame:
    """One picture in a file. Positions and directions are LPS, and lengths are millimetres.

    Attributes:
        name: what a message calls it.
        orientation: the direction in which x grows, then that in which y grows.
        pixel_size: along y, then along x.
        thickness: how deep it is if it stands alone.
    """

    name: str
    position: Numbers | None
    orientation: Numbers | None
    pixel_size: Numbers | None
    thickness: float
    slope: float
    intercept: float


@dataclass(frozen=True)
class Header:
    """A file that holds an image. If it does not describe each of several frames, `frames` is empty."""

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


@dataclass(frozen=True)
class NotAScan:
    """A report, a structure set, a segmentation or the like."""

    path: Path
    kind: str


def read_header(path: Path) -> Header | NotAScan:
    with opened(path) as dataset:
        sop_class = UID(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
        kind = sop_class.name.partition(" Storage")[0] if sop_class.keyword else "private"
        if sop_class.name.endswith(_NOT_SCANS) or sop_class == MediaStorageDirectoryStorage:
            return NotAScan(path, kind)
        if any(keyword in dataset for keyword in ("PixelData", *_FLOAT_PIXELS)):
            return _header(dataset, path)
        # The instance follows the class, so without it the class may itself be cut short.
        if "Image" in kind or "SOPInstanceUID" not in dataset or (kind == "private" and "Rows" in dataset):
            raise ValueError("its pixels are missing or break off")
        return NotAScan(path, kind)


def _header(dataset: Dataset, path: Path) -> Header:
    rows, columns = int(dataset.Rows), int(dataset.Columns)
    count = int(dataset.get("NumberOfFrames") or 1)
    if min(rows, columns, count) < 1:
        raise ValueError(f"it claims {count} frame(s) of {columns}×{rows} pixels")
    number, description = dataset.get("SeriesNumber"), dataset.get("SeriesDescription")
    series_name = "a series with no number" if number in (None, "") else f"series {number}"
    return Header(
        path,
        series_uid=str(dataset.get("SeriesInstanceUID") or series_name),
        series_name=series_name + (f" {str(description)!r}" if description else ""),
        syntax=UID(dataset.file_meta.TransferSyntaxUID),
        photometric=str(dataset.PhotometricInterpretation),
        shape=(rows, columns),
        dtype=_stored_type(dataset),
        frame_count=count,
        frames=_frames(dataset, count, path),
        has_modality_table=bool(dataset.get("ModalityLUTSequence")),
        is_mosaic="MOSAIC" in (dataset.get("ImageType") or ()),
        was_lossy=dataset.get("LossyImageCompression") == "01",
    )


def _stored_type(dataset: Dataset) -> np.dtype:
    for keyword, name in _FLOAT_PIXELS.items():
        if keyword in dataset:
            return np.dtype(name)
    allocated, stored = dataset.BitsAllocated, dataset.BitsStored
    if allocated not in (1, 8, 16, 32, 64) or not 0 < stored <= allocated or (dataset.get("HighBit") or 0) >= stored:
        raise ValueError(f"it claims {stored} of {allocated} bits a value, up to bit {dataset.get('HighBit')}")
    return np.dtype(f"{'i' if dataset.PixelRepresentation else 'u'}{math.ceil(allocated / 8)}")


def _frames(dataset: Dataset, count: int, path: Path) -> tuple[Frame, ...]:
    shared = list(dataset.get("SharedFunctionalGroupsSequence") or ())
    each = dataset.get("PerFrameFunctionalGroupsSequence")
    if not each:
        return (_frame(path.name, shared, dataset),) if count == 1 else ()
    if len(each) != count:
        raise ValueError(f"it claims {count} frames but describes {len(each)}")
    return tuple(
        _frame(f"{path.name} frame {number}", [own, *shared], dataset) for number, own in enumerate(each, start=1)
    )


def _frame(name: str, groups: list[Dataset], dataset: Dataset) -> Frame:
    def stated(sequence: str, keyword: str, count: int) -> Numbers | None:
        """Enhanced files state a value for one frame or for all. Classic files state it at the top."""
        places = [*(item for group in groups for item in group.get(sequence) or ()), dataset]
        return next(filter(None, (_numbers(place, keyword, count) for place in places)), None)

    def thickness() -> float:
        for keyword in ("SpacingBetweenSlices", "SliceThickness"):  # ITK takes the first, if it is there
            with suppress(ValueError):  # no voxel's place depends on it
                (depth,) = stated("PixelMeasuresSequence", keyword, 1) or (0.0,)
                if depth:
                    return abs(depth)
        return 1.0

    sizes = (
        stated("PixelMeasuresSequence", "PixelSpacing", 2),
        stated("FramePixelDataPropertiesSequence", "ImagerPixelSpacing", 2),
    )
    (slope,) = stated("PixelValueTransformationSequence", "RescaleSlope", 1) or (1.0,)
    (intercept,) = stated("PixelValueTransformationSequence", "RescaleIntercept", 1) or (0.0,)
    if slope == 0:
        raise ValueError("its RescaleSlope is 0")
    return Frame(
        name,
        position=stated("PlanePositionSequence", "ImagePositionPatient", 3),
        orientation=stated("PlaneOrientationSequence", "ImageOrientationPatient", 6),
        pixel_size=next((size for size in sizes if size and min(size) > 0), None),  # 0 is written for "unknown"
        thickness=thickness(),
        slope=slope,
        intercept=intercept,
    )


def _numbers(dataset: Dataset, keyword: str, count: int) -> Numbers | None:
    value = dataset.get(keyword)
    parts = value if isinstance(value, MultiValue) else [value]
    numbers = tuple(float(part) for part in parts if part not in (None, ""))
    if numbers and (len(numbers) != count or not all(map(math.isfinite, numbers))):
        raise ValueError(f"its {keyword} is not {count} finite number(s)")
    return numbers or None


_BYTES_WORTH_SKIPPING = 4096


class _BoundedReader(io.BufferedReader):
    """Python allocates all the bytes that are asked for, and a damaged tag may claim gigabytes."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(str(path)))
        self._file_size = path.stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self._file_size))


@contextmanager
def opened(path: Path) -> Iterator[Dataset]:
    """pydicom parses a value only when it is used, so failures anywhere in the block are the file's."""
    # It warns of every departure from the standard, and may quote a patient's tags as it does.
    with decoding(path), warnings.catch_warnings(action="ignore"), _BoundedReader(path) as stream:
        dataset = dcmread(stream, defer_size=_BYTES_WORTH_SKIPPING, force=True)
        dataset.buffer = dataset.buffer or stream  # or skipped values are fetched from the file opened anew
        if not dataset.file_meta.get("TransferSyntaxUID"):
            is_implicit, is_little_endian = dataset.original_encoding
            explicit = ExplicitVRLittleEndian if is_little_endian else ExplicitVRBigEndian
            dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if is_implicit else explicit
        yield dataset
