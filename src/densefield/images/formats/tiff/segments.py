"""Read a box of a TIFF from the segments, which are strips or tiles, that it touches.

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

# The tags that list the offsets of a page's segments, and their lengths.
_STRIP_TAGS = (273, 279)
_TILE_TAGS = (324, 325)
_JPEG_TABLES_TAG = 347
_TAG_TYPES = {1: "u1", 3: "u2", 4: "u4", 7: "u1", 16: "u8"}


def stored_array(
    tiff: TiffFile, all_series: list[TiffPageSeries], shape: tuple[int, ...], path: Path
) -> StoredArray | None:
    """Return the pixels as an array of `shape`, or None for a variant that only tifffile can put together."""
    first = all_series[0]
    keyframe = first.keyframe
    for series in all_series:
        if series.transform or series.keyframe.parent is not tiff or series.keyframe.hash != keyframe.hash:
            return None
    # tifffile gives a series an offset only if its pixels are uncompressed and contiguous.
    if len(all_series) == 1 and not first.is_multifile and first.dataoffset is not None:
        return FlatArray(stamp_of(path), first.dataoffset, shape, first.dtype.newbyteorder(tiff.byteorder))

    pages: list[Any] = [page for series in all_series for page in series]
    grid_of_pages = _grid_of_pages(shape, keyframe.shaped)
    if grid_of_pages is None or math.prod(grid_of_pages) != len(pages):
        return None
    if not _has_usual_segments(tiff, pages, keyframe):
        return None

    offsets = [page.offset for page in pages]
    is_uncompressed = keyframe.compression == COMPRESSION.NONE and keyframe.predictor == keyframe.fillorder == 1
    has_whole_bytes = keyframe.bitspersample == 8 * first.dtype.itemsize
    return _SegmentedArray(
        file=stamp_of(path),
        shape=shape,
        dtype=first.dtype,
        directories=np.array(offsets, np.min_scalar_type(max(offsets))).reshape(grid_of_pages),
        page_shape=keyframe.shaped,
        segment_shape=_segment_shape(keyframe),
        encoding=_PageEncoding((keyframe.hash, keyframe.is_jfif), path.absolute(), keyframe.offset),
        byte_order=tiff.byteorder,
        is_bigtiff=tiff.is_bigtiff,
        segment_tags=_segment_tags(keyframe),
        has_raw_strips=is_uncompressed and has_whole_bytes and not keyframe.is_tiled,
        fill=keyframe.nodata,
    )


def _grid_of_pages(shape: tuple[int, ...], page_shape: tuple[int, ...]) -> list[int] | None:
    """Return the axes of `shape` that come before a page's, or None if it does not end with those.

    Axes of length 1 are left out.
    """
    sizes = [size for size in shape if size > 1]
    page_sizes = [size for size in page_shape if size > 1]
    leading_sizes = sizes[: len(sizes) - len(page_sizes)]
    if sizes != leading_sizes + page_sizes:
        return None
    return leading_sizes


def _has_usual_segments(tiff: TiffFile, pages: list[Any], keyframe: TiffPage) -> bool:
    """Tell whether all pages are in this file, are encoded alike, and list each of their segments in the usual tags."""
    if tiff.is_lsm or tiff.is_ndpi:  # tifffile mends the offsets of these as it parses them
        return False
    segment_count = math.prod(tile_counts(keyframe.shaped, _segment_shape(keyframe)))
    for page in pages:
        if page.parent is not tiff or page.is_virtual or len(page.dataoffsets) != segment_count:
            return False
        if page.keyframe.hash != keyframe.hash:
            return False
    return all(code in keyframe.tags for code in _segment_tags(keyframe))


def _segment_tags(page: TiffPage) -> tuple[int, int]:
    if page.is_tiled:
        return _TILE_TAGS
    return _STRIP_TAGS


def _segment_shape(page: TiffPage) -> tuple[int, ...]:
    if page.is_tiled:
        sides = (page.tiledepth, page.tilelength, page.tilewidth)
    else:
        sides = (1, page.rowsperstrip, page.imagewidth)
    samples = page.shaped[-1]
    return (1, *(max(side, 1) for side in sides), samples)


@dataclass(frozen=True)
class _PageEncoding:
    """The key to a decoder, and a page to make it from. Files that are encoded alike, as slices are, share one."""

    key: tuple[int, bool]
    path: Path = field(compare=False)
    directory: int = field(compare=False)


@lru_cache(maxsize=8)
def _decoder(encoding: _PageEncoding) -> Callable[..., Any]:
    with TiffFile(encoding.path) as tiff:
        tiff.filehandle.seek(encoding.directory)
        return TiffPage(tiff, index=0).decode


@dataclass(frozen=True, eq=False)
class _SegmentedArray:
    """The pages of a TIFF, as one array. The tables of their segments are long, so they stay in the file.

    Attributes:
        directories: the offset of each page's directory of tags, along the axes that run over pages.
        page_shape: tifffile's planes, depth, rows, columns and samples.
        segment_shape: the shape of a strip or tile, along the same axes.
        segment_tags: the codes of the tags with the segments' offsets and lengths.
        has_raw_strips: whether a part of a strip can be read without the rest.
        fill: the value of a segment that a sparse file leaves out.
    """

    file: Stamp
    shape: tuple[int, ...]
    dtype: np.dtype
    directories: np.ndarray
    page_shape: tuple[int, ...]
    segment_shape: tuple[int, ...]
    encoding: _PageEncoding
    byte_order: Literal["<", ">"]
    is_bigtiff: bool
    segment_tags: tuple[int, int]
    has_raw_strips: bool
    fill: float

    @property
    def block(self) -> tuple[int, ...]:
        if self.has_raw_strips:
            return (1,) * len(self.shape)
        paged_block = (1,) * self.directories.ndim + self.segment_shape
        return _match_axes(paged_block, self._paged_shape, self.shape, filler=1)

    def read(self, box: Window) -> np.ndarray:
        self.file.check()
        paged_box = _match_axes(box, self.shape, self._paged_shape, filler=slice(0, 1))
        directories = np.ravel(self.directories[paged_box[: self.directories.ndim]]).tolist()
        page_box = paged_box[self.directories.ndim :]

        parts = split(page_box, self.segment_shape)
        corners = np.array([[side.start for side in part] for part in parts])
        cells = corners // self.segment_shape
        indices = np.ravel_multi_index(tuple(cells.T), tile_counts(self.page_shape, self.segment_shape))

        pages = np.empty((len(directories), *sizes_of(page_box)), self.dtype)
        with self.file.path.open("rb", buffering=0) as stream:
            for page, directory in zip(pages, directories, strict=True):
                self._read_page(stream, directory, page_box, parts, indices, out=page)
        return pages.reshape(sizes_of(box))

    @property
    def _paged_shape(self) -> tuple[int, ...]:
        """The axes that run over pages, then all five of a page. It differs from `shape` only in axes of length 1."""
        return self.directories.shape + self.page_shape

    def _read_page(
        self, stream: RawIOBase, directory: int, box: Window, parts: list[Window], indices: np.ndarray, out: np.ndarray
    ) -> None:
        """Read `box` of one page. `parts` are its parts in each segment, and `indices` say which segments those are."""
        tags = _TagDirectory(stream, directory, self.byte_order, is_bigtiff=self.is_bigtiff)
        offsets_tag, lengths_tag = self.segment_tags
        offsets = tags.read_values(offsets_tag, indices)
        lengths = tags.read_values(lengths_tag, indices)
        if self._can_read_directly(box, offsets, lengths):
            out[0, 0] = self._read_directly(stream, box, int(offsets[0]))
            return

        jpeg_tables = tags.read_bytes(_JPEG_TABLES_TAG)
        segments = zip(parts, indices.tolist(), offsets.tolist(), lengths.tolist(), strict=True)
        for part, index, offset, length in segments:
            target = out[within(part, box)]
            if offset == 0 or length == 0:
                target[...] = self.fill
            elif self._can_read_directly(part, [offset], [length]):
                target[0, 0] = self._read_directly(stream, part, offset)
            else:
                decode = _decoder(self.encoding)
                segment = decode(_bytes_at(stream, offset, length), index, jpegtables=jpeg_tables)[0]
                # The decoder leaves out the axis of planes.
                target[...] = segment[None][self._within_segment(part)].reshape(target.shape)

    def _within_segment(self, part: Window) -> Window:
        sides = []
        for side, size in zip(part, self.segment_shape, strict=True):
            corner = side.start - side.start % size
            sides.append(slice(side.start - corner, side.stop - corner))
        return tuple(sides)

    def _can_read_directly(self, box: Window, offsets: Any, lengths: Any) -> bool:
        """Tell whether the strips under `box` are uncompressed and whole, and follow each other in one plane."""
        if not self.has_raw_strips or sizes_of(box[:2]) != (1, 1) or offsets[0] == 0:
            return False
        strip_rows = self.segment_shape[2]
        row_bytes = math.prod(self.page_shape[3:]) * self.dtype.itemsize
        if (np.diff(offsets) != strip_rows * row_bytes).any():
            return False
        # As in tifffile, the length of a page's only strip does not count: writers get it wrong.
        if self.segment_shape == self.page_shape:
            return True
        rows_from_each_strip = self._rows_in_strips(box).stop - strip_rows * np.arange(len(offsets))
        needed_bytes = np.minimum(strip_rows, rows_from_each_strip) * row_bytes
        return bool((lengths >= needed_bytes).all())

    def _read_directly(self, stream: RawIOBase, box: Window, offset: int) -> np.ndarray:
        """Read `box` from adjoining strips, of which the first is at `offset`, as if they were one array."""
        rows = self._rows_in_strips(box)
        shape = (rows.stop, *self.page_shape[3:])
        return read_box(stream, offset, shape, self.dtype.newbyteorder(self.byte_order), (rows, *box[3:]))

    def _rows_in_strips(self, box: Window) -> slice:
        """Return the rows of `box`, counted from the top of the first strip that it touches."""
        rows = box[2]
        top = rows.start - rows.start % self.segment_shape[2]
        return slice(rows.start - top, rows.stop - top)


class _TagDirectory:
    """A page's tags. Only the values that are asked for are read."""

    def __init__(self, stream: RawIOBase, offset: int, byte_order: str, *, is_bigtiff: bool) -> None:
        self._stream = stream
        self._byte_order = byte_order
        if is_bigtiff:
            count_format = struct.Struct(byte_order + "Q")
            entry_format = struct.Struct(byte_order + "HHQQ")
            self._field_bytes = 8
        else:
            count_format = struct.Struct(byte_order + "H")
            entry_format = struct.Struct(byte_order + "HHII")
            self._field_bytes = 4

        (count,) = count_format.unpack(_bytes_at(stream, offset, count_format.size))
        position = offset + count_format.size
        entries = _bytes_at(stream, position, count * entry_format.size)
        self._entries = {}
        for code, type_code, length, pointer in entry_format.iter_unpack(entries):
            position += entry_format.size
            self._entries[code] = (type_code, length, pointer, position - self._field_bytes)

    def read_values(self, code: int, indices: np.ndarray) -> np.ndarray:
        """Read a tag's values at `indices`, which must be in rising order."""
        dtype, length, start = self._locate(code)
        first = int(indices[0])
        last = int(indices[-1])
        if last >= length:
            raise ValueError("some of its pixels are missing")
        table = _bytes_at(self._stream, start + first * dtype.itemsize, (last + 1 - first) * dtype.itemsize)
        return np.frombuffer(table, dtype)[indices - first].astype(np.int64)

    def read_bytes(self, code: int) -> bytes | None:
        if code not in self._entries:
            return None
        dtype, length, start = self._locate(code)
        return _bytes_at(self._stream, start, length * dtype.itemsize)

    def _locate(self, code: int) -> tuple[np.dtype, int, int]:
        """Return the type of a tag's values, their number, and their offset in the file."""
        type_code, length, pointer, field_offset = self._entries[code]
        dtype = np.dtype(self._byte_order + _TAG_TYPES[type_code])
        # Values that fit in the entry's last field are stored there, in place of a pointer.
        if length * dtype.itemsize <= self._field_bytes:
            return dtype, length, field_offset
        return dtype, length, pointer


def _bytes_at(stream: RawIOBase, offset: int, length: int) -> bytes:
    content = bytearray(length)
    read_into(stream, offset, content)
    return bytes(content)


def _match_axes(
    values: tuple[Any, ...], shape: tuple[int, ...], new_shape: tuple[int, ...], *, filler: Any
) -> tuple[Any, ...]:
    """Move a value for each axis of `shape` to `new_shape`, which differs only in its axes of length 1."""
    long_axis_values = [value for value, size in zip(values, shape, strict=True) if size > 1]
    new_values = []
    for size in new_shape:
        if size > 1:
            new_values.append(long_axis_values.pop(0))
        else:
            new_values.append(filler)
    return tuple(new_values)
