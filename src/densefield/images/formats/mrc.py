"""MRC and CCP4 maps.

mrcfile lends the layout of the header. Its reader allocates what a header claims before that can be checked, and knows
neither unsigned bytes nor colour.
"""

import gzip
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from densefield.images.atomic import atomic_write
from densefield.images.axes import find_layout, spatial_axes, to_image_order, to_stored_order
from densefield.images.formats.voxel_types import is_colour
from densefield.images.guards import check_size, damaged, decoding
from densefield.images.image import RGB, Image, UnorientedHeader, spacing_in_millimetres, unoriented_image
from densefield.images.units import spacing_from

_HEADER_BYTES = 1024
_RGB_MODE = 16
_TYPES = {0: "i1", 1: "i2", 2: "f4", 6: "u2", 12: "f2", _RGB_MODE: "u1"}
_UNREAD_MODES = {3: "complex", 4: "complex", 101: "4-bit"}
_VOLUME_STACKS = range(401, 631)  # space groups
_MRC_2014 = 20140
_ANGSTROMS_PER_MILLIMETRE = 1e7
# IMOD puts a stamp and flags among the header's spare words.
_IMOD_WORDS, _IMOD_STAMP = slice(38, 40), 1146047817
_SIGNED_BYTES, _INVERTED_ORIGIN, _PACKED_BYTES = 1, 4, 16
_PLACEMENT = ("nxstart", "nystart", "nzstart", "mx", "my", "mz", "cella", "cellb", "ispg")
_MAPPING = ("maps", "mapr", "mapc")


@dataclass(frozen=True)
class MrcHeader(UnorientedHeader):
    """`fields` are the header's own that place the grid, and `spacing` is what was made of them."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    spacing: tuple[float, ...] | None = None
    imod_flags: int | None = None


def read_mrc(path: Path) -> Image:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(3).startswith(b"\x1f\x8b\x08") else file
        with decoding(path):
            start = stream.read(_HEADER_BYTES)
        header, flags = _parse(start, path)
        mapping = _mapping(header, path)
        shape = tuple(int(header[name]) for name in ("nz", "ny", "nx"))
        names = ["xyz"[abs(axis) - 1] for axis in mapping]
        if header["mode"] == _RGB_MODE:
            shape, names = (*shape, 3), [*names, "c"]
        dtype = np.dtype(_TYPES[header["mode"]]).newbyteorder(header.dtype["mode"].byteorder)
        check_size(shape, path, itemsize=dtype.itemsize)
        voxels = np.empty(shape, dtype)
        with decoding(path):
            stream.seek(_HEADER_BYTES + int(header["nsymbt"]))
            found = stream.readinto(voxels.reshape(-1).view(np.uint8).data)
            stream.read(1)  # gzip compares its checksum only at the end
    if found < voxels.nbytes:
        raise damaged(path, f"it holds {found:,} of the {voxels.nbytes:,} bytes of its voxels")
    if header["mode"] == 0 and _is_unsigned(voxels, header, flags, path):
        voxels = voxels.view(np.uint8)

    layout = find_layout(shape, path, as_labels=False, axes=None, names=names)
    spacing, unit = _spacing(header, dict(zip(names, shape, strict=True)), spatial_axes(layout), path)
    # Before the word MAP was added, the origin was elsewhere.
    kept = (*_PLACEMENT, "origin") if header["map"].startswith(b"MAP") else _PLACEMENT
    fields = {name: header[name].item() for name in kept} | dict(zip(_MAPPING, mapping, strict=True))
    return unoriented_image(
        to_image_order(voxels, layout),
        MrcHeader(fields=fields, spacing=spacing, imod_flags=flags),
        spacing=spacing,
        unit=unit,
        channel_names=RGB if "C" in layout else (),
    )


def check_mrc_channels(path: Path, image: Image) -> None:
    if (channels := len(image.data)) > 1 and not is_colour(image):
        raise ValueError(
            f"cannot write {path}: the image has {channels} channels, but MRC holds one. Write an .ome.tif instead."
        )


def write_mrc(path: Path, image: Image) -> None:
    from mrcfile.dtypes import HEADER_DTYPE

    mode, data = _encoded(image, path)
    data = data if data.ndim == 4 else data[:, None]
    source = image.header if isinstance(image.header, MrcHeader) else MrcHeader()
    counts = data.shape[:0:-1]
    fields = {"maps": 3, "mapr": 2, "mapc": 1, "cellb": (90, 90, 90), "ispg": int(counts[2] > 1), **source.fields}
    if not source.fields or source.spacing != image.spacing:
        steps = (spacing_in_millimetres(image) or (0, 0))[::-1]
        cell = np.multiply((*steps, steps[0])[:3], counts) * _ANGSTROMS_PER_MILLIMETRE
        fields |= {"mx": counts[0], "my": counts[1], "mz": counts[2], "cella": tuple(cell)}
    layout = "".join("XYZ"[abs(fields[name]) - 1] for name in _MAPPING) + "C"
    voxels = np.ascontiguousarray(to_stored_order(data, layout), data.dtype.newbyteorder("<"))
    with np.errstate(invalid="ignore"):
        # A negative deviation is one that was not computed.
        fields |= {"dmin": voxels.min(), "dmax": voxels.max(), "dmean": voxels.mean(dtype=np.float64), "rms": -1}
    fields |= dict(zip(("nz", "ny", "nx"), voxels.shape, strict=False))
    fields |= {"mode": mode, "map": b"MAP ", "machst": (0x44, 0x44, 0, 0), "nversion": _MRC_2014}

    header = np.zeros(1, HEADER_DTYPE.newbyteorder("<"))
    for name, value in fields.items():
        header[name] = value
    if source.imod_flags is not None:
        header.view("<i4")[_IMOD_WORDS] = _IMOD_STAMP, _SIGNED_BYTES | source.imod_flags & _INVERTED_ORIGIN
    with (
        atomic_write(path) as temporary,
        temporary.open("wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) if path.suffix.lower() == ".gz" else nullcontext(file) as stream,
    ):
        stream.write(header.tobytes())
        stream.write(voxels.reshape(-1).view(np.uint8).data)


def _parse(start: bytes, path: Path) -> tuple[Any, int | None]:
    """Return the header, and IMOD's flags if it has them."""
    from mrcfile.dtypes import HEADER_DTYPE

    if len(start) < _HEADER_BYTES:
        raise damaged(path, "it is shorter than an MRC header")
    # Programs leave out the machine stamp or get it wrong, but sizes and mode are small in only one byte order.
    order = min("<>", key=lambda order: np.frombuffer(start, f"{order}u4", 4).max())
    header = np.frombuffer(start, HEADER_DTYPE.newbyteorder(order))[0]
    stamp, flags = np.frombuffer(start, f"{order}i4")[_IMOD_WORDS].tolist()
    flags = flags if stamp == _IMOD_STAMP else None
    mode = int(header["mode"])
    if kind := "4-bit" if mode == 0 and (flags or 0) & _PACKED_BYTES else _UNREAD_MODES.get(mode):
        raise ValueError(
            f"{path} holds {kind} voxels (MRC mode {mode}), but real numbers of 8 to 32 bits were expected. "
            "Save the real-space image in mode 0, 1, 2 or 6."
        )
    if mode not in _TYPES or min(header["nx"], header["ny"], header["nz"]) < 1 or header["nsymbt"] < 0:
        raise damaged(path, "it does not start with an MRC header")
    if header["ispg"] in _VOLUME_STACKS and 0 < header["mz"] < header["nz"]:
        raise ValueError(
            f"{path} is a stack of {header['nz'] // header['mz']} volumes, but one image was expected. "
            "Save each volume as a file of its own."
        )
    return header, flags


def _mapping(header: Any, path: Path) -> list[int]:
    """The axis along sections, rows and columns, with 1 for x. A sign says only which way up to show the rows."""
    mapping = [int(header[name]) for name in _MAPPING]
    if not any(mapping):
        return [3, 2, 1]
    if sorted(map(abs, mapping)) != [1, 2, 3]:
        raise damaged(path, f"its mapc, mapr and maps are {mapping[::-1]}, not 1, 2 and 3 in some order")
    return mapping


def _is_unsigned(voxels: np.ndarray, header: Any, imod_flags: int | None, path: Path) -> bool:
    """Bytes have been signed since MRC2014. Before, each program chose."""
    if imod_flags is not None:
        return not imod_flags & _SIGNED_BYTES
    if header["dmin"] >= 0 and header["dmax"] > np.iinfo(np.int8).max:
        return True
    if header["nversion"] // 10 != _MRC_2014 // 10 and not header["dmin"] < 0 and voxels.min() < 0:
        warnings.warn(
            f"{path} does not say whether its bytes are signed; they are read as -128 to 127. "
            "If they run from 0 to 255, set the header's dmin and dmax, or save it with 16 bits.",
            stacklevel=2,
        )
    return False


def _spacing(header: Any, sizes: dict[str, int], axes: str, path: Path) -> tuple[tuple[float, ...] | None, str | None]:
    steps = {
        axis: (float(header["cella"][axis.lower()]) / int(header[f"m{axis.lower()}"] or sizes[axis.lower()]), "å")
        for axis in axes
    }
    if all(step == 1 for step, _ in steps.values()):  # what IMOD and others write when they know no better
        return None, None
    return spacing_from(steps, axes, path, advice="Set all of them, for example with IMOD's alterheader.")


def _encoded(image: Image, path: Path) -> tuple[int, np.ndarray]:
    """The mode and the voxels in its type, which holds every whole number exactly."""
    data = image.data
    if is_colour(image):
        return _RGB_MODE, data
    check_mrc_channels(path, image)
    lowest, highest = data.min().item(), data.max().item()
    if data.dtype.kind != "f":
        # Bytes are signed, so values from 128 to 255 need 16 bits.
        modes = (0, 1) if data.dtype.itemsize == 1 else (6,) if data.dtype.name == "uint16" else (1, 6)
        for mode in modes:
            if np.iinfo(_TYPES[mode]).min <= lowest and highest <= np.iinfo(_TYPES[mode]).max:
                return mode, data.astype(_TYPES[mode], copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        single = data.astype(np.float32, copy=False)
        is_changed = data.dtype.itemsize > 2 and not np.array_equal(single.astype(data.dtype), data, equal_nan=True)
    if is_changed and (data.dtype.kind != "f" or (data == np.rint(data)).all() or np.isinf(single).any()):
        raise ValueError(
            f"cannot write {path}: its values run from {lowest} to {highest}, but MRC holds whole numbers exactly "
            f"only up to {2**24:,}. Renumber them, or write a .tif file instead."
        )
    return 2, single
