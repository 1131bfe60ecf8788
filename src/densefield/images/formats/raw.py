"""Files that are a header and a block of voxels, which follows the header or lies in a file beside it.

NRRD and MetaImage are decoded here because ITK skips the checksum of compressed data, and so returns the wrong
voxels of a damaged file without a word. It also ignores their units. NIfTI and Analyze share the parts that do not
concern a text header.
"""

import bz2
import math
import os
import unicodedata
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

import numpy as np
from numpy.typing import ArrayLike

from densefield.images.atomic import atomic_write, write_together
from densefield.images.formats.voxel_types import portable_type
from densefield.images.guards import check_size, damaged, decoding
from densefield.images.image import Image

Encoding = Literal["raw", "deflate", "bzip2", "text"]

_READ_BYTES = 2**24
_DECOMPRESS_BYTES = 2**18
# Some writers pad a file. A larger surplus means that the header has the wrong type or shape.
_MAX_PADDING = 4096
# How much may precede compressed voxels of which the header says only that they come last.
_MAX_UNSTATED_SKIP = 2**24
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


# The block of voxels


def read_block(
    stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, encoding: Encoding, path: Path, *, skip: int = 0
) -> np.ndarray:
    """Decode the rest of `stream`, which reads `path`, as an array of `shape`.

    Args:
        skip: How many decoded bytes precede the voxels, or -1 if the voxels are the file's last bytes.
    """
    check_size(shape, path, itemsize=dtype.itemsize)
    size = math.prod(shape) * dtype.itemsize
    if encoding == "raw" and skip < 0:
        stream.seek(max(stream.tell(), path.stat().st_size - size))
        skip = 0
    with decoding(path):
        content = _decode(stream, encoding, dtype, skip, size)
    if len(content) < size:
        raise damaged(path, f"the header describes {size:,} bytes of voxels, but there are {len(content):,}")
    if len(content) > size + _MAX_PADDING:
        raise damaged(path, f"the header describes {size:,} bytes of voxels, but there are more")
    return np.frombuffer(content, dtype, math.prod(shape)).reshape(shape)


def read_bytes(stream: IO[bytes], size: int) -> bytearray:
    """Read at most `size` bytes. Memory grows with what the file holds, not with what its header claims."""
    content = bytearray()
    while len(content) < size:
        part = stream.read(min(_READ_BYTES, size - len(content)))
        if not part:
            break
        content += part
    return content


def _decode(stream: IO[bytes], encoding: Encoding, dtype: np.dtype, skip: int, size: int) -> memoryview:
    """Return the `size` bytes of the voxels, and enough of what follows to tell whether that is too much."""
    limit = size + _MAX_PADDING + 1
    if encoding == "raw":
        stream.seek(skip, os.SEEK_CUR)
        return memoryview(read_bytes(stream, limit))
    if encoding == "text":
        stream.seek(skip, os.SEEK_CUR)
        numbers = np.fromstring(stream.read().replace(b",", b" "), dtype, sep=" ")
        return numbers.view(np.uint8).data

    if skip >= 0:
        content, has_ended = _decompress(stream, encoding, skip + limit)
        if has_ended or len(content) >= skip + limit:
            return memoryview(content)[skip:]
    else:
        content, has_ended = _decompress(stream, encoding, _MAX_UNSTATED_SKIP + limit)
        if has_ended:
            return memoryview(content)[-size:]
    raise EOFError("its compressed voxels do not end where they should")


def _decompress(stream: IO[bytes], encoding: Encoding, limit: int) -> tuple[bytearray, bool]:
    """Return at most `limit` bytes, and whether that was all. It works in parts, to hold the voxels only once."""
    decoder: bz2.BZ2Decompressor | zlib._Decompress = zlib.decompressobj(_ZLIB_OR_GZIP)
    if encoding == "bzip2":
        decoder = bz2.BZ2Decompressor()
    content = bytearray()
    decoded = b""
    while len(content) < limit and not decoder.eof:
        # Bzip2 keeps the input that it has not used, and zlib hands it back. So read on only when both have run dry.
        compressed = getattr(decoder, "unconsumed_tail", b"")
        if not compressed and not decoded:
            compressed = stream.read(_DECOMPRESS_BYTES)
            if not compressed:
                break
        decoded = decoder.decompress(compressed, min(_DECOMPRESS_BYTES, limit - len(content)))
        content += decoded
    return content, decoder.eof


def check_shape(sizes: list[int], spatial: list[int], path: Path) -> None:
    """Refuse `sizes` that are not those of one image. `spatial` lists the axes that lie in space."""
    channel_axes = [axis for axis, size in enumerate(sizes) if axis not in spatial and size > 1]
    if len(spatial) < 2 or min(sizes) < 1 or len(channel_axes) > 1:
        raise ValueError(
            f"{path} has shape {tuple(sizes)}, but a 2D or 3D image with at most one axis of channels was expected. "
            "Save the part to segment as a file of its own."
        )


def channels_first(stored: np.ndarray, spatial: list[int]) -> np.ndarray:
    """Rearrange stored voxels to `(C, *S)`. `spatial` lists the axes that lie in space, counted from the fastest."""
    axes = [stored.ndim - 1 - axis for axis in reversed(spatial)]
    shape = [stored.shape[axis] for axis in axes]
    if shape[0] == 1:  # a volume of one slice is read as 2D
        shape = shape[-2:]
    data = np.moveaxis(stored, axes, range(-len(axes), 0)).reshape(-1, *shape)
    return np.require(data, data.dtype.newbyteorder("="), ["C", "W", "A"])


def interleaved(image: Image) -> np.ndarray:
    """Return the voxels as they are written: little-endian, with the channels last."""
    return np.ascontiguousarray(np.moveaxis(image.data, 0, -1), portable_type(image.data.dtype))


# The text header


def read_header_line(stream: IO[bytes]) -> str | None:
    """Return the next line without its ending, or None at the end of the file."""
    line = stream.readline()
    if not line:
        return None
    return line.rstrip(b"\r\n").decode("utf-8-sig", errors="replace")


def format_numbers(numbers: ArrayLike, separator: str = " ") -> str:
    """Spell numbers with all their digits, and whole ones without a point."""
    return separator.join(repr(float(number)).removesuffix(".0") for number in np.ravel(numbers))


def write_with_header(path: Path, lines: list[str], voxels: bytes | memoryview, *, beside: Path | None = None) -> None:
    """Write the header's `lines`, with the voxels after them or in the file `beside`."""
    header = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
    if beside:
        write_together({path: lambda file: file.write_bytes(header), beside: lambda file: file.write_bytes(voxels)})
    else:
        with atomic_write(path) as temporary, temporary.open("wb") as stream:
            stream.writelines([header, voxels])


# The data file beside a header


def find_data_file(header: Path, name: str) -> Path:
    """Find the file `name` in which a header says that its voxels are."""
    path = find_file(header.parent, name, name.replace("\\", "/"))
    if path is not None:
        return path
    words = name.split()
    is_list = words[:1] == ["LIST"]
    is_numbered_pattern = "%" in name and words[-1].lstrip("-").isdigit()
    if is_list or is_numbered_pattern:
        raise ValueError(
            f"{header} keeps its voxels in several files ({name}), but one was expected. "
            "Open it in 3D Slicer or ITK-SNAP and save it as one file."
        )
    raise ValueError(
        f"{header} keeps its voxels in {name!r}, which is missing from {header.parent}. "
        "Copy that file there or, if it was renamed, correct the name in the header."
    )


def find_file(folder: Path, *names: str) -> Path | None:
    """Find the first of `names` in `folder`, whatever its letter case and however its accents are stored."""
    for name in names:
        with suppress(OSError):  # a damaged header can name what no file system allows
            if (folder / name).is_file():
                return folder / name
        matches = [path for path in folder.iterdir() if _fold(path.name) == _fold(name) and path.is_file()]
        if len(matches) == 1:
            return matches[0]
    return None


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def new_data_file(header: Path, suffix: str) -> Path:
    """Return where to write the voxels of a detached header."""
    # ITK would take a % for a pattern of numbered slices.
    return header.with_name(header.stem.replace("%", "percent") + suffix)


def name_in_header(data_file: Path) -> str:
    """Return how a header must name its data file."""
    # ITK takes a leading LIST or LOCAL for a keyword, and drops a leading space.
    name = data_file.name
    if not name[0].isalnum() or name.upper().startswith(("LIST", "LOCAL")):
        return f"./{name}"
    return name
