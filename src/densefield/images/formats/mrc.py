"""MRC and CCP4 maps.

Only the layout of the header comes from mrcfile. Its reader allocates what a header claims before that can be checked,
and knows neither unsigned bytes nor colour.

The axes are ordered by mapc, mapr and maps. Rows are never flipped, and the cell's angles are only passed on.
"""

import gzip
import textwrap
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from io import BufferedIOBase
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np

from densefield.images.atomic import atomic_write
from densefield.images.axes import find_layout, spatial_axes, to_image_order, to_stored_order
from densefield.images.embedded import text_to_embed, with_embedded
from densefield.images.formats.voxel_types import is_colour
from densefield.images.guards import check_size, damaged, decoding
from densefield.images.image import RGB, Image, UnorientedHeader, spacing_in_millimetres, unoriented_image
from densefield.images.units import spacing_from

_HEADER_BYTES = 1024
_GZIP_SIGNATURE = b"\x1f\x8b\x08"
_MRC_2014 = 20140
_TITLE_LENGTH = 80
_ANGSTROMS_PER_MILLIMETRE = 1e7
_VOLUME_STACK_SPACE_GROUPS = range(401, 631)
_GRID_FIELDS = ("nxstart", "nystart", "nzstart", "mx", "my", "mz", "cella", "cellb", "ispg")
# These say which axis runs along the sections, the rows and the columns: 1 for x, 2 for y and 3 for z.
_AXIS_FIELDS = ("maps", "mapr", "mapc")

# The mode is the type of the voxels.
_INT8_MODE = 0
_INT16_MODE = 1
_FLOAT32_MODE = 2
_UINT16_MODE = 6
_FLOAT16_MODE = 12
_RGB_MODE = 16
_TYPES = {
    _INT8_MODE: "i1",
    _INT16_MODE: "i2",
    _FLOAT32_MODE: "f4",
    _UINT16_MODE: "u2",
    _FLOAT16_MODE: "f2",
    _RGB_MODE: "u1",
}
_UNSUPPORTED_MODES = {3: "complex", 4: "complex", 101: "4-bit"}

# IMOD puts a stamp and flags among the header's spare words.
_IMOD_WORDS = slice(38, 40)
_IMOD_STAMP = 1146047817
_IMOD_SIGNED_BYTES = 1
_IMOD_INVERTED_ORIGIN = 4
_IMOD_PACKED_BYTES = 16


@dataclass(frozen=True)
class MrcHeader(UnorientedHeader):
    """What an output keeps of its MRC source.

    Attributes:
        fields: The header's fields that place the grid.
        spacing: The spacing that they gave, by which the writer sees whether the image's has been changed.
        imod_flags: IMOD's flags, if the file has them.
    """

    fields: Mapping[str, Any] = field(default_factory=dict)
    spacing: tuple[float, ...] | None = None
    imod_flags: int | None = None


def read_mrc(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    with path.open("rb") as file:
        stream: BufferedIOBase = file
        if file.peek(len(_GZIP_SIGNATURE)).startswith(_GZIP_SIGNATURE):
            stream = gzip.GzipFile(fileobj=file)
        header, imod_flags = _read_header(stream, path)
        axis_numbers = _axis_numbers(header, path)
        voxels = _read_voxels(stream, header, path)
    if header["mode"] == _INT8_MODE and _has_unsigned_bytes(voxels, header, imod_flags, path):
        voxels = voxels.view(np.uint8)

    letters = _axis_letters(axis_numbers)
    channel_names: tuple[str, ...] = ()
    if header["mode"] == _RGB_MODE:
        letters += "C"
        channel_names = RGB
    layout = find_layout(voxels.shape, path, as_labels=False, axes=None, names=letters)
    spacing, unit = _spacing(header, dict(zip(letters, voxels.shape, strict=True)), spatial_axes(layout), path)

    fields = {name: header[name].item() for name in _GRID_FIELDS}
    if header["map"].startswith(b"MAP"):  # before that word was added, the origin was elsewhere
        fields["origin"] = header["origin"].item()
    fields.update(zip(_AXIS_FIELDS, axis_numbers, strict=True))
    image = unoriented_image(
        to_image_order(voxels, layout),
        MrcHeader(fields=fields, spacing=spacing, imod_flags=imod_flags),
        spacing=spacing,
        unit=unit,
        channel_names=channel_names,
    )
    # Programs add titles of their own after ours, which alone have no spaces.
    titles = [title.decode("latin-1").strip() for title in header["label"]]
    text = "".join(takewhile(lambda title: " " not in title, titles))
    return with_embedded(image, text, path)


def write_mrc(path: Path, image: Image) -> None:
    mode, data = _encode_voxels(image, path)
    if data.ndim == 3:
        data = data[:, None]
    source = image.header
    if not isinstance(source, MrcHeader):
        source = MrcHeader()
    fields = _grid_fields(image, source, data.shape[1:])
    layout = _axis_letters([fields[name] for name in _AXIS_FIELDS]) + "C"
    voxels = np.ascontiguousarray(to_stored_order(data, layout), data.dtype.newbyteorder("<"))
    header = _make_header(fields, voxels, mode, source.imod_flags)
    titles = textwrap.wrap(text_to_embed(image, with_placement=True), _TITLE_LENGTH)
    header["label"][0, : len(titles)] = titles
    header["nlabl"] = len(titles)
    with atomic_write(path) as temporary, temporary.open("wb") as file, ExitStack() as stack:
        stream: BufferedIOBase = file
        if path.suffix.lower() == ".gz":
            stream = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0))
        stream.write(header.tobytes())
        stream.write(voxels.reshape(-1).view(np.uint8).data)


def check_mrc_channels(path: Path, image: Image) -> None:
    channels = len(image.data)
    if channels > 1 and not is_colour(image):
        raise ValueError(
            f"cannot write {path}: the image has {channels} channels, but MRC holds one. Write an .ome.tif instead."
        )


# Reading


def _read_header(stream: BufferedIOBase, path: Path) -> tuple[Any, int | None]:
    """Return the header as a NumPy record, and IMOD's flags if it has them."""
    from mrcfile.dtypes import HEADER_DTYPE

    with decoding(path):
        block = stream.read(_HEADER_BYTES)
    if len(block) < _HEADER_BYTES:
        raise damaged(path, "it is shorter than an MRC header")
    byte_order = _byte_order(block)
    header = np.frombuffer(block, HEADER_DTYPE.newbyteorder(byte_order))[0]
    stamp, flags = np.frombuffer(block, f"{byte_order}i4")[_IMOD_WORDS].tolist()
    imod_flags = flags if stamp == _IMOD_STAMP else None
    _check_header(header, imod_flags, path)
    return header, imod_flags


def _byte_order(block: bytes) -> Literal["<", ">"]:
    # Programs leave out the machine stamp or get it wrong, but sizes and mode are small in only one byte order.
    if np.frombuffer(block, "<u4", count=4).max() <= np.frombuffer(block, ">u4", count=4).max():
        return "<"
    return ">"


def _check_header(header: Any, imod_flags: int | None, path: Path) -> None:
    mode = int(header["mode"])
    unsupported = _UNSUPPORTED_MODES.get(mode)
    if mode == _INT8_MODE and imod_flags is not None and imod_flags & _IMOD_PACKED_BYTES:
        unsupported = "4-bit"
    if unsupported:
        raise ValueError(
            f"{path} holds {unsupported} voxels (MRC mode {mode}), but real numbers of 8 to 32 bits were expected. "
            "Save the real-space image in mode 0, 1, 2 or 6."
        )
    if mode not in _TYPES or min(header["nx"], header["ny"], header["nz"]) < 1 or header["nsymbt"] < 0:
        raise damaged(path, "it does not start with an MRC header")
    if header["ispg"] in _VOLUME_STACK_SPACE_GROUPS and 0 < header["mz"] < header["nz"]:
        raise ValueError(
            f"{path} is a stack of {header['nz'] // header['mz']} volumes, but one image was expected. "
            "Save each volume as a file of its own."
        )


def _axis_numbers(header: Any, path: Path) -> list[int]:
    """Return the values of `_AXIS_FIELDS`, or the usual order if they are unset."""
    numbers = [int(header[name]) for name in _AXIS_FIELDS]
    if not any(numbers):
        return [3, 2, 1]
    if sorted(abs(number) for number in numbers) != [1, 2, 3]:
        raise damaged(path, f"its mapc, mapr and maps are {numbers[::-1]}, not 1, 2 and 3 in some order")
    return numbers


def _axis_letters(axis_numbers: list[int]) -> str:
    # A sign says only which way up to show the rows.
    return "".join("XYZ"[abs(number) - 1] for number in axis_numbers)


def _read_voxels(stream: BufferedIOBase, header: Any, path: Path) -> np.ndarray:
    shape = tuple(int(header[name]) for name in ("nz", "ny", "nx"))
    if header["mode"] == _RGB_MODE:
        shape = (*shape, 3)
    dtype = np.dtype(_TYPES[header["mode"]]).newbyteorder(header.dtype["mode"].byteorder)
    check_size(shape, path, itemsize=dtype.itemsize)
    voxels = np.empty(shape, dtype)
    with decoding(path):
        stream.seek(_HEADER_BYTES + int(header["nsymbt"]))
        bytes_read = stream.readinto(voxels.reshape(-1).view(np.uint8).data)
        stream.read(1)  # gzip compares its checksum only at the end
    if bytes_read < voxels.nbytes:
        raise damaged(path, f"it holds {bytes_read:,} of the {voxels.nbytes:,} bytes of its voxels")
    return voxels


def _has_unsigned_bytes(voxels: np.ndarray, header: Any, imod_flags: int | None, path: Path) -> bool:
    """Tell whether mode 0 means unsigned bytes here. They are signed since MRC2014, but before, each program chose."""
    if imod_flags is not None:
        return not imod_flags & _IMOD_SIGNED_BYTES
    if header["dmin"] >= 0 and header["dmax"] > np.iinfo(np.int8).max:
        return True
    is_mrc_2014 = header["nversion"] // 10 == _MRC_2014 // 10  # the last digit is the revision
    says_signed = is_mrc_2014 or header["dmin"] < 0
    if not says_signed and voxels.min() < 0:
        raise ValueError(
            f"{path} does not say whether its bytes run from -128 to 127 or from 0 to 255, and some would differ. "
            "Set the header's dmin and dmax to the range that is meant, or save it with 16 bits."
        )
    return False


def _spacing(header: Any, sizes: dict[str, int], axes: str, path: Path) -> tuple[tuple[float, ...] | None, str | None]:
    """Return the spacing along `axes` and its unit. The header gives the length of a cell and its samples."""
    steps = {}
    for axis in axes:
        cell_length = float(header["cella"][axis.lower()])
        samples = int(header[f"m{axis.lower()}"]) or sizes[axis]
        steps[axis] = (cell_length / samples, "angstrom")
    if all(step == 1 for step, _ in steps.values()):  # what IMOD and others write when they know no better
        return None, None
    return spacing_from(steps, axes, path, advice="Set all of them, for example with IMOD's alterheader.")


# Writing


def _encode_voxels(image: Image, path: Path) -> tuple[int, np.ndarray]:
    """Choose a mode that holds every whole number exactly, and return it with the voxels in its type."""
    data = image.data
    if is_colour(image):
        return _RGB_MODE, data
    check_mrc_channels(path, image)
    lowest = data.min().item()
    highest = data.max().item()
    for mode in _integer_modes(data.dtype):
        limits = np.iinfo(_TYPES[mode])
        if limits.min <= lowest and highest <= limits.max:
            return mode, data.astype(_TYPES[mode], copy=False)

    with np.errstate(over="ignore", invalid="ignore"):
        single = data.astype(np.float32, copy=False)
        is_exact = data.dtype.itemsize <= 2 or np.array_equal(single.astype(data.dtype), data, equal_nan=True)
    if is_exact:
        return _FLOAT32_MODE, single
    # Intensities may be rounded to single precision, but whole numbers may be labels.
    has_fractions = data.dtype.kind == "f" and not (data == np.rint(data)).all()
    if has_fractions and not np.isinf(single).any():
        return _FLOAT32_MODE, single
    raise ValueError(
        f"cannot write {path}: its values run from {lowest} to {highest}, but MRC holds whole numbers exactly "
        f"only up to {2**24:,}. Renumber them, or write a .tif file instead."
    )


def _integer_modes(dtype: np.dtype) -> tuple[int, ...]:
    """List the integer modes to try for values of `dtype`, the best first."""
    if dtype.kind == "f":
        return ()
    if dtype.itemsize == 1:
        return _INT8_MODE, _INT16_MODE  # bytes are signed, so values from 128 to 255 need 16 bits
    if dtype.name == "uint16":
        return (_UINT16_MODE,)
    return _INT16_MODE, _UINT16_MODE


def _grid_fields(image: Image, source: MrcHeader, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the fields that place a volume of `shape`: the source's, with a new cell if the spacing is not its own."""
    depth, height, width = shape
    space_group = 1 if depth > 1 else 0  # a volume or an image
    fields = {"maps": 3, "mapr": 2, "mapc": 1, "cellb": (90, 90, 90), "ispg": space_group, **source.fields}
    if source.fields and source.spacing == image.spacing:
        return fields
    steps = list(reversed(spacing_in_millimetres(image) or (0, 0)))
    if len(steps) == 2:
        steps.append(steps[0])  # a 2D image's one section is as thick as a pixel is wide
    cell = np.multiply(steps, (width, height, depth)) * _ANGSTROMS_PER_MILLIMETRE
    fields.update(mx=width, my=height, mz=depth, cella=tuple(cell))
    return fields


def _make_header(grid_fields: Mapping[str, Any], voxels: np.ndarray, mode: int, imod_flags: int | None) -> np.ndarray:
    from mrcfile.dtypes import HEADER_DTYPE

    header = np.zeros(1, HEADER_DTYPE.newbyteorder("<"))
    for name, value in grid_fields.items():
        header[name] = value
    header["nz"], header["ny"], header["nx"] = voxels.shape[:3]
    header["mode"] = mode
    header["map"] = b"MAP "
    header["machst"] = (0x44, 0x44, 0, 0)  # little-endian
    header["nversion"] = _MRC_2014
    with np.errstate(invalid="ignore"):
        header["dmin"] = voxels.min()
        header["dmax"] = voxels.max()
        header["dmean"] = voxels.mean(dtype=np.float64)
    header["rms"] = -1  # a negative deviation is one that was not computed
    if imod_flags is not None:
        header.view("<i4")[_IMOD_WORDS] = _IMOD_STAMP, _IMOD_SIGNED_BYTES | (imod_flags & _IMOD_INVERTED_ORIGIN)
    return header
