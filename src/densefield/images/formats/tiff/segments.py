"""Read a box of a TIFF from the strips or tiles that it touches.

tifffile's own way to do so needs Zarr, and parses every page again in each process that opens the file.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from io import RawIOBase
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tifffile import COMPRESSION, TiffFile, TiffPage, TiffPageSeries

from densefield.images.formats.flat import FlatArray, read_box, read_into
from densefield.images.formats.stamp import Stamp, stamp_of
from densefield.images.formats.stored import StoredArray
from densefield.images.lazy import Window
from densefield.images.windows import sizes_of, split, tile_counts, within

_STRIP_TABLES, _TILE_TABLES, _JPEG_TABLES = (273, 279), (324, 325), 347
_TAG_TYPES = {1: "u1", 3: "u2", 4: "u4", 7: "u1", 16: "u8"}


def stored_array(tiff: TiffFile, found: list[TiffPageSeries], shape: tuple[int, ...], path: Path) -> StoredArray | None:
    """The pixels as an array of `shape`, or None for a variant that only tifffile can put together."""
    series, key = found[0], found[0].keyframe
    if any(one.transform or one.keyframe.parent is not tiff or one.keyframe.hash != key.hash for one in found):
        return None
    if len(found) == 1 and not series.is_multifile and series.dataoffset is not None:
        return FlatArray(stamp_of(path), series.dataoffset, shape, series.dtype.newbyteorder(tiff.byteorder))
    pages: list[Any] = [page for one in found for page in one]
    sizes, in_page = ([size for size in one if size > 1] for one in (shape, key.shaped))
    over_pages, segment = sizes[: len(sizes) - len(in_page)], _segment_shape(key)
    count = math.prod(tile_counts(key.shaped, segment))
    if (
        sizes != over_pages + in_page
        or math.prod(over_pages) != len(pages)
        # tifffile mends the offsets of these as it parses them.
        or tiff.is_lsm
        or tiff.is_ndpi
        or any(page.parent is not tiff or page.is_virtual or len(page.dataoffsets) != count for page in pages)
        or any(page.keyframe.hash != key.hash for page in pages)
        or any(code not in key.tags for code in (_TILE_TABLES if key.is_tiled else _STRIP_TABLES))
    ):
        return None
    is_plain = key.compression == COMPRESSION.NONE and key.predictor == key.fillorder == 1
    return SegmentedArray(
        file=stamp_of(path),
        shape=shape,
        dtype=series.dtype,
        directories=_narrow([page.offset for page in pages]).reshape(over_pages),
        page_shape=key.shaped,
        segment=segment,
        encoding=_Encoding((key.hash, key.is_jfif), path.absolute(), key.offset),
        byte_order=tiff.byteorder,
        is_big=tiff.is_bigtiff,
        is_tiled=key.is_tiled,
        has_flat_rows=is_plain and not key.is_tiled and key.bitspersample == 8 * series.dtype.itemsize,
        fill=key.nodata,
    )


@dataclass(frozen=True)
class _Encoding:
    """Files that are encoded alike, as the slices in a folder are, share a decoder."""

    key: tuple[int, bool]
    path: Path = field(compare=False)
    directory: int = field(compare=False)


@lru_cache(maxsize=8)
def _decoder(encoding: _Encoding) -> Callable[..., Any]:
    with TiffFile(encoding.path) as tiff:
        tiff.filehandle.seek(encoding.directory)
        return TiffPage(tiff, index=0).decode


@dataclass(frozen=True, eq=False)
class SegmentedArray:
    """Holds only where each page's directory is. The tables of its strips or tiles, which are long, stay in the file.

    Attributes:
        page_shape: tifffile's planes, depth, rows, columns and samples.
        segment: the shape of a strip or tile, along the same axes.
        has_flat_rows: whether a part of a strip can be read without the rest.
        fill: the value of a segment that a sparse file leaves out.
    """

    file: Stamp
    shape: tuple[int, ...]
    dtype: np.dtype
    directories: np.ndarray
    page_shape: tuple[int, ...]
    segment: tuple[int, ...]
    encoding: _Encoding
    byte_order: Literal["<", ">"]
    is_big: bool
    is_tiled: bool
    has_flat_rows: bool
    fill: float

    @property
    def block(self) -> tuple[int, ...]:
        if self.has_flat_rows:
            return (1,) * len(self.shape)
        return _along((1,) * self.directories.ndim + self.segment, self._paged_shape, self.shape, 1)

    def read(self, box: Window) -> np.ndarray:
        self.file.check()
        paged = _along(box, self.shape, self._paged_shape, slice(0, 1))
        over_pages, in_page = paged[: self.directories.ndim], paged[self.directories.ndim :]
        directories = np.ravel(self.directories[over_pages]).tolist()
        pages = np.empty((len(directories), *sizes_of(in_page)), self.dtype)
        parts = split(in_page, self.segment)
        cells = np.array([[side.start for side in part] for part in parts]) // self.segment
        numbers = np.ravel_multi_index(tuple(cells.T), tile_counts(self.page_shape, self.segment))
        with self.file.path.open("rb", buffering=0) as stream:
            for page, directory in zip(pages, directories, strict=True):
                self._read_page(stream, directory, in_page, parts, numbers, page)
        return pages.reshape(sizes_of(box))

    @property
    def _paged_shape(self) -> tuple[int, ...]:
        return self.directories.shape + self.page_shape

    def _read_page(
        self, stream: RawIOBase, directory: int, box: Window, parts: list[Window], numbers: np.ndarray, out: np.ndarray
    ) -> None:
        """`parts` are those of `box` in each segment, and `numbers` count those segments."""
        tags = _Directory(stream, directory, self.byte_order, is_big=self.is_big)
        offsets, lengths = (tags.values(code, numbers) for code in (_TILE_TABLES if self.is_tiled else _STRIP_TABLES))
        if self.has_flat_rows and self._read_adjoining(stream, box, offsets, lengths, out):
            return
        jpeg_tables = tags.content(_JPEG_TABLES)
        for part, number, offset, length in zip(
            parts, *(one.tolist() for one in (numbers, offsets, lengths)), strict=True
        ):
            place = within(part, box)
            if not (offset and length):
                out[place] = self.fill
            elif not (self.has_flat_rows and self._read_adjoining(stream, part, [offset], [length], out[place])):
                encoded = _bytes_at(stream, offset, length)
                decoded = _decoder(self.encoding)(encoded, number, jpegtables=jpeg_tables)[0]
                starts = [side.start % size for side, size in zip(part, self.segment, strict=True)]
                own = (slice(start, start + size) for start, size in zip(starts, sizes_of(part), strict=True))
                out[place] = decoded[None][tuple(own)].reshape(sizes_of(part))

    def _read_adjoining(self, stream: RawIOBase, box: Window, offsets: Any, lengths: Any, out: np.ndarray) -> bool:
        """Read uncompressed strips as one array, if they are whole and follow each other in one plane."""
        strip, row = self.segment[2], math.prod(self.page_shape[3:]) * self.dtype.itemsize
        top = box[2].start - box[2].start % strip
        rows = box[2].stop - top
        # As in tifffile, the length of a page's only strip does not count: writers get it wrong.
        is_only_strip = self.segment == self.page_shape
        is_short = (lengths < np.minimum(strip, rows - strip * np.arange(len(offsets))) * row).any()
        if (
            sizes_of(box[:2]) != (1, 1)
            or not offsets[0]
            or (np.diff(offsets) != strip * row).any()
            or (is_short and not is_only_strip)
        ):
            return False
        inner = (slice(box[2].start - top, rows), *box[3:])
        stored = self.dtype.newbyteorder(self.byte_order)
        out[0, 0] = read_box(stream, int(offsets[0]), (rows, *self.page_shape[3:]), stored, inner)
        return True


class _Directory:
    """A page's tags, of whose values only those asked for are read."""

    def __init__(self, stream: RawIOBase, offset: int, byte_order: str, *, is_big: bool) -> None:
        self._stream, self._byte_order = stream, byte_order
        counter, entry = (struct.Struct(byte_order + one) for one in (("Q", "HHQQ") if is_big else ("H", "HHII")))
        (count,) = counter.unpack(_bytes_at(stream, offset, counter.size))
        first, self._room = offset + counter.size, 8 if is_big else 4
        self._tags = {
            code: (kind, length, pointer, first + (index + 1) * entry.size - self._room)
            for index, (code, kind, length, pointer) in enumerate(
                entry.iter_unpack(_bytes_at(stream, first, count * entry.size))
            )
        }

    def values(self, code: int, indices: np.ndarray) -> np.ndarray:
        """`indices` rise."""
        dtype, length, start = self._locate(code)
        first, last = int(indices[0]), int(indices[-1])
        if last >= length:
            raise ValueError("some of its pixels are missing")
        table = _bytes_at(self._stream, start + first * dtype.itemsize, (last + 1 - first) * dtype.itemsize)
        return np.frombuffer(table, dtype)[indices - first].astype(np.int64)

    def content(self, code: int) -> bytes | None:
        if code not in self._tags:
            return None
        dtype, length, start = self._locate(code)
        return _bytes_at(self._stream, start, length * dtype.itemsize)

    def _locate(self, code: int) -> tuple[np.dtype, int, int]:
        kind, length, pointer, inline = self._tags[code]
        dtype = np.dtype(self._byte_order + _TAG_TYPES[kind])
        return dtype, length, inline if length * dtype.itemsize <= self._room else pointer


def _bytes_at(stream: RawIOBase, offset: int, length: int) -> bytes:
    content = bytearray(length)
    read_into(stream, offset, content)
    return bytes(content)


def _segment_shape(page: TiffPage) -> tuple[int, ...]:
    sides = (
        (page.tiledepth, page.tilelength, page.tilewidth) if page.is_tiled else (1, page.rowsperstrip, page.imagewidth)
    )
    return (1, *(max(side, 1) for side in sides), page.shaped[-1])


def _along(values: tuple[Any, ...], shape: tuple[int, ...], other: tuple[int, ...], filler: Any) -> tuple[Any, ...]:
    """Move a value for each axis to another shape, which differs only in its axes of length 1."""
    kept = (value for value, size in zip(values, shape, strict=True) if size > 1)
    return tuple(next(kept) if size > 1 else filler for size in other)


def _narrow(offsets: list[int]) -> np.ndarray:
    return np.array(offsets, np.min_scalar_type(max(offsets)))
