"""Open a DICOM file so that damage gives a message, and never a warning or a huge allocation."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydicom import Dataset, dcmread
from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from densefield.images.guards import decoding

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
