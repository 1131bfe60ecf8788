"""A block of voxels that a header describes, in the header's file or beside it.

NRRD and MetaImage are decoded here because ITK skips the checksum of compressed data, and so returns the wrong
voxels of a damaged file without a word.
"""

import bz2
import math
import os
import zlib
from pathlib import Path
from typing import IO, Literal

import numpy as np

from densefield.images.formats.voxel_types import portable_type
from densefield.images.guards import check_size, damaged, decoding
from densefield.images.image import Image

Encoding = Literal["raw", "deflate", "bzip2", "text"]

_CHUNK = 2**24
_PIECE = 2**18
# Some writers pad a file. A larger surplus means that the header has the wrong type or shape.
_PADDING = 4096
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


def read_bytes(stream: IO[bytes], size: int) -> bytearray:
    """At most `size` bytes. Memory grows with what the file holds, not with what its header claims."""
    content = bytearray()
    while len(content) < size and (chunk := stream.read(min(_CHUNK, size - len(content)))):
        content += chunk
    return content


def read_block(
    stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, encoding: Encoding, path: Path, *, skip: int = 0
) -> np.ndarray:
    """The rest of `stream`, the file `path`. `skip` counts decoded bytes; -1 means that the voxels come last."""
    check_size(shape, path, itemsize=dtype.itemsize)
    size = math.prod(shape) * dtype.itemsize
    if encoding == "raw" and skip < 0:
        stream.seek(max(stream.tell(), path.stat().st_size - size))
        skip = 0
    with decoding(path):
        content = _decoded(stream, encoding, dtype, skip, size)
    if not size <= len(content) <= size + _PADDING:
        found = f"{len(content):,}" if len(content) < size else "more"
        raise damaged(path, f"the header describes {size:,} bytes of voxels, but there are {found}")
    return np.frombuffer(content, dtype, math.prod(shape)).reshape(shape)


def _decoded(stream: IO[bytes], encoding: Encoding, dtype: np.dtype, skip: int, size: int) -> memoryview:
    limit = size + _PADDING + 1
    if encoding in ("raw", "text"):
        stream.seek(skip, os.SEEK_CUR)
        if encoding == "raw":
            return memoryview(read_bytes(stream, limit))
        return np.fromstring(stream.read().replace(b",", b" "), dtype, sep=" ").view(np.uint8).data
    limit += skip if skip >= 0 else _CHUNK
    content, has_ended = _decompressed(stream, encoding, limit)
    if not has_ended and (len(content) < limit or skip < 0):
        raise EOFError("its compressed voxels do not end where they should")
    return memoryview(content)[skip if skip >= 0 else -size :]


def _decompressed(stream: IO[bytes], encoding: Encoding, limit: int) -> tuple[bytearray, bool]:
    """At most `limit` bytes, and whether that was all. In pieces, so that memory holds the voxels only once."""
    decoder = bz2.BZ2Decompressor() if encoding == "bzip2" else zlib.decompressobj(_ZLIB_OR_GZIP)
    content, piece = bytearray(), b""
    while len(content) < limit and not decoder.eof:
        # Bzip2 keeps the input that it has not used, and zlib hands it back.
        pending = getattr(decoder, "unconsumed_tail", b"")
        if not (piece or pending or (pending := stream.read(_PIECE))):
            break
        piece = decoder.decompress(pending, min(_PIECE, limit - len(content)))
        content += piece
    return content, decoder.eof


def check_shape(sizes: list[int], spatial: list[int], path: Path) -> None:
    """`spatial` lists the axes of `sizes` that lie in space."""
    others = [size for axis, size in enumerate(sizes) if axis not in spatial]
    if len(spatial) < 2 or min(sizes) < 1 or sum(size > 1 for size in others) > 1:
        raise ValueError(
            f"{path} has shape {tuple(sizes)}, but a 2D or 3D image with at most one axis of channels was expected. "
            "Save the part to segment as a file of its own."
        )


def channels_first(stored: np.ndarray, spatial: list[int]) -> np.ndarray:
    """`(C, *S)` from voxels as stored, whose axes `spatial`, counted from the fastest, lie in space."""
    axes = [stored.ndim - 1 - axis for axis in reversed(spatial)]
    shape = [stored.shape[axis] for axis in axes]
    data = np.moveaxis(stored, axes, range(-len(axes), 0)).reshape(-1, *(shape[-2:] if shape[0] == 1 else shape))
    return np.require(data, data.dtype.newbyteorder("="), ["C", "W", "A"])


def interleaved(image: Image) -> np.ndarray:
    """The voxels as they are written: little-endian, with the channels last."""
    return np.ascontiguousarray(np.moveaxis(image.data, 0, -1), portable_type(image.data.dtype))
