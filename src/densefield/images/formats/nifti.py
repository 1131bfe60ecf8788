"""NIfTI-1 and NIfTI-2 files, whose axes are (x, y, z, channel): the reverse of ours.

Analyze, from which NIfTI grew, stores its voxels in the same way and shares the functions that take any header.
"""

import gzip
import logging
import math
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

import numpy as np
from nibabel.analyze import AnalyzeHeader
from nibabel.nifti1 import Nifti1Header, Nifti1PairHeader
from nibabel.nifti2 import Nifti2Header, Nifti2PairHeader
from nibabel.openers import Opener
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling
from numpy.lib.recfunctions import structured_to_unstructured

from densefield.images.atomic import atomic_write
from densefield.images.formats import raw
from densefield.images.formats.voxel_types import is_colour, portable_type
from densefield.images.guards import check_size, damaged, lacks_header
from densefield.images.image import RGB, Image
from densefield.images.stated_grid import check_affine, normal, placement, stated_grid
from densefield.images.units import shortest_decimal

HEADER_BYTES = Nifti2Header.sizeof_hdr
_RGB24 = np.dtype([("R", "u1"), ("G", "u1"), ("B", "u1")])
# Nibabel would print each repair of a header, without saying of which file.
_UNHEARD = logging.Logger(__name__, logging.CRITICAL + 1)
_MILLIMETRES_PER_UNIT_CODE = {1: 1000.0, 2: 1.0, 3: 0.001}
_VECTOR_INTENTS = (1007, 2003)  # any vector, and one of red, green and blue
_ALIGNED_CODE = 2  # the codes above it are those of templates
# By how much a sform's voxel sizes may differ from the qform's: through rounding, and when fitted to another head.
_ROUNDING_RATIO, _REGISTRATION_RATIO = 1.01, 1.5
# Only these pass from a source to an output. Free text and extensions can identify a patient.
_GRID_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def read_nifti(path: Path) -> Image:
    with opened(path) as stream:
        header = nifti_header(stream.read(HEADER_BYTES))
    if header is None:
        raise lacks_header(path, "a NIfTI header", export_as="NIfTI")
    # By the standard, an offset of 0 means "after the header"; nibabel takes it literally.
    header["vox_offset"] = np.fmax(header["vox_offset"], header.single_vox_offset)
    return nifti_image(header, path, path)


def write_nifti(path: Path, image: Image) -> None:
    header, voxels = nifti_parts(image, is_pair=False)
    with atomic_write(path) as temporary:
        write_parts(temporary, header, voxels)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Read a file that may be gzipped, and blame it for what goes wrong."""
    try:
        with Opener(str(path)) as stream:
            yield cast(IO[bytes], stream.fobj)
    except PermissionError:
        raise
    except (OSError, EOFError, zlib.error) as error:
        if isinstance(error, gzip.BadGzipFile) and "Not a gzipped file" in str(error):
            raise ValueError(
                f"{path} is named .gz but is not compressed with gzip. Rename it to {path.stem}."
            ) from error
        raise damaged(path, str(error)) from error


def nifti_header(block: bytes) -> Nifti1Header | None:
    """As it is stored, or None if these bytes are not NIfTI's."""
    for kind in (Nifti2Header, Nifti1Header):
        if kind.may_contain_header(block):
            return kind(block[: kind.sizeof_hdr], check=False)
    return None


def nifti_image(stored: Nifti1Header, path: Path, voxels_path: Path) -> Image:
    header = cast(Nifti1Header, checked(stored, path))
    advice = "Repair the header's sform or qform, or export the image again."
    try:
        affine = _affine(header)
    except ValueError as error:
        raise ValueError(f"{path} has an invalid qform ({error}). {advice}") from error
    check_affine(affine, path, advice)
    has_spacing = bool(header["sform_code"]) or has_pixdim(stored)
    if header["sform_code"] and header["qform_code"] and has_pixdim(stored):
        _warn_of_conflict(header, path)
    unit = "mm" if has_spacing and _millimetres(header) else None
    data, channel_names = read_voxels(header, voxels_path)
    # SimpleITK calls every voxel of several values a vector.
    if header["intent_code"] in _VECTOR_INTENTS and len(data) == 3 and data.dtype == np.uint8:
        channel_names = RGB
    return Image(data, spacing_of(affine) if has_spacing else None, unit, affine, header, channel_names)


def checked(stored: AnalyzeHeader, path: Path) -> AnalyzeHeader:
    """A copy with nibabel's usual repairs, if it describes an image that can be read."""
    header = stored.copy()
    try:
        header.check_fix(_UNHEARD)
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        is_scaled = _scaling(header) != (1, 0)
        if header.get_data_offset() < 0:
            raise HeaderDataError("its voxels start before the file does")
    except (HeaderDataError, ValueError, OverflowError) as error:
        raise damaged(path, str(error)) from error
    raw.check_shape(list(shape), list(range(len(shape)))[:3], path)
    if dtype.kind not in "iuf" and not dtype.names:
        raise ValueError(
            f"{path} holds {dtype.name} voxels, but real numbers were expected. Save its magnitude instead."
        )
    check_size(shape, path, itemsize=8 if is_scaled else dtype.itemsize)
    return header


def read_voxels(header: AnalyzeHeader, path: Path) -> tuple[np.ndarray, tuple[str, ...]]:
    """`(C, *S)`, scaled, and the names of the channels."""
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    size = math.prod(shape) * dtype.itemsize
    with opened(path) as stream:
        stream.seek(min(header.get_data_offset(), 2**62))
        content = raw.read_bytes(stream, size)
        stream.read(1)  # gzip checks its checksum only on reaching the end
    if len(content) < size:
        raise damaged(path, f"the header describes {size:,} bytes of voxels, but there are {len(content):,}")
    voxels, spatial = np.frombuffer(content, dtype).reshape(shape[::-1]), list(range(len(shape)))[:3]
    if not dtype.names:
        return raw.channels_first(apply_read_scaling(voxels, *_scaling(header)), spatial), ()
    colours = raw.channels_first(np.moveaxis(structured_to_unstructured(voxels)[..., :3], -1, 0), spatial)
    return colours, RGB if len(colours) == 3 else ()


def nifti_parts(image: Image, *, is_pair: bool) -> tuple[Nifti1Header, np.ndarray]:
    """The header and the voxels to write."""
    source = image.header
    if not (isinstance(source, Nifti1Header) and _describes(source, image)):
        source = _header_from_affine(image)
    kinds = (Nifti1PairHeader, Nifti2PairHeader) if is_pair else (Nifti1Header, Nifti2Header)
    header = kinds[isinstance(source, Nifti2Header)](endianness="<")
    voxels = describe_voxels(header, image, source, portable_type(image.data.dtype))
    for name in _GRID_FIELDS:
        header[name] = source[name]
    return header, voxels


def describe_voxels(header: AnalyzeHeader, image: Image, source: AnalyzeHeader, dtype: np.dtype) -> np.ndarray:
    """Give `header` the shape, type and voxel size of an output on the grid of `source`, and return its voxels."""
    shape = _grid_shape(source)[: len(source.get_data_shape())]
    if is_colour(image):
        voxels = raw.interleaved(image).view(_RGB24)
    else:
        voxels = np.ascontiguousarray(image.data, dtype)
        shape = (*_grid_shape(source), len(voxels)) if len(voxels) > 1 else shape
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(shape)
    header["pixdim"][:4] = source["pixdim"][:4]
    return voxels


def write_parts(path: Path, header: AnalyzeHeader | None = None, voxels: np.ndarray | None = None) -> None:
    with Opener(str(path), "wb") as stream:
        if header is not None:
            header.write_to(stream)
        if voxels is not None:
            stream.write(cast(bytes, voxels.reshape(-1).view(np.uint8).data))


def spatial_shape(header: AnalyzeHeader) -> tuple[int, ...]:
    x, y, z = _grid_shape(header)
    return (y, x) if z == 1 else (z, y, x)


def has_pixdim(stored: AnalyzeHeader) -> bool:
    """Nibabel's repairs turn a voxel size of 0 into 1."""
    return bool(stored["pixdim"][1 : len(spatial_shape(stored)) + 1].all())


def spacing_of(affine: np.ndarray) -> tuple[float, ...]:
    return tuple(map(shortest_decimal, np.linalg.norm(affine[:3, :-1], axis=0)))


def _scaling(header: AnalyzeHeader) -> tuple[float, float]:
    slope, intercept = header.get_slope_inter()
    return slope or 1.0, intercept or 0.0


def _grid_shape(header: AnalyzeHeader) -> tuple[int, ...]:
    """(x, y, z), even for a 2D file."""
    return (*header.get_data_shape(), 1)[:3]


def _millimetres(header: Nifti1Header) -> float | None:
    return _MILLIMETRES_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8)  # the higher bits are time's


def _affine(header: Nifti1Header) -> np.ndarray:
    axes = len(spatial_shape(header))
    affine = header.get_best_affine()[:, [*reversed(range(axes)), 3]]
    affine[:3] *= _millimetres(header) or 1.0
    return affine


def _warn_of_conflict(header: Nifti1Header, path: Path) -> None:
    axes, code = len(spatial_shape(header)), header["sform_code"]
    sform, stated = header.get_sform()[:3, :3], header["pixdim"][1 : axes + 1]
    sizes = np.linalg.norm(sform[:, :axes], axis=0)
    # Nibabel calls any affine aligned, but a fitted one is never parallel to the world's axes.
    is_registered = code > _ALIGNED_CODE or (code == _ALIGNED_CODE and np.count_nonzero(sform.round(6)) > 3)
    if np.maximum(sizes / stated, stated / sizes).max() > (_REGISTRATION_RATIO if is_registered else _ROUNDING_RATIO):
        found = ["×".join(f"{size:.4g}" for size in voxel) for voxel in (sizes, stated)]
        conflict = f"has voxels of {found[0]} by its sform but of {found[1]} by its qform"
    elif axes == 3 and np.linalg.det(sform) * header["pixdim"][0] < 0:
        conflict = "has a sform and a qform that are mirror images, so left and right are in doubt"
    else:
        return
    warnings.warn(
        f"{path} {conflict}. The sform is used, though viewers may use the qform. "
        "Copy the right one over the other, for example with fslorient -copyqform2sform or -copysform2qform.",
        stacklevel=2,
    )


def _describes(header: Nifti1Header, image: Image) -> bool:
    return spatial_shape(header) == image.data.shape[1:] and np.array_equal(_affine(header), image.affine)


def _header_from_affine(image: Image) -> Nifti1Header:
    """Describe a grid that no file has: an image made in memory, or one turned or cropped since reading."""
    source = image.header if isinstance(image.header, Nifti1Header) else None
    too_long_for_nifti1 = max(image.data.shape) > np.iinfo(np.int16).max
    header = Nifti2Header() if too_long_for_nifti1 or isinstance(source, Nifti2Header) else Nifti1Header()

    grid = stated_grid(image)
    if source is not None and _grid_shape(source)[2] == 1 and len(source.get_data_shape()) > 2:
        grid = replace(grid, slice_step=tuple(source.get_best_affine()[:3, 2] * (_millimetres(source) or 1.0)))
    *steps, origin = placement(image, grid)
    # ITK drops all that lies outside the plane z = 0 from a file of two axes.
    header.set_data_shape((*image.data.shape[:0:-1], 1)[: len(steps)])
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, normal(image.affine), origin] if len(steps) == 2 else [*steps, origin])

    code: int | str = "aligned"
    if source is not None:
        code = int(source["sform_code"]) or int(source["qform_code"]) or code
        header["xyzt_units"] = source["xyzt_units"]
        affine[:3] /= _millimetres(source) or 1.0
    elif image.unit == "mm":
        header.set_xyzt_units("mm")
    header.set_sform(affine, code)
    header.set_qform(_without_shear(affine), code)
    return header


def _without_shear(affine: np.ndarray) -> np.ndarray:
    """A qform has no shear. As in ITK's reading of a tilted series, the slices keep their plane and z is its normal."""
    across, step = normal(affine[:, 1::-1]), affine[:3, 2]
    upright = affine.copy()
    upright[:3, 2] = across * math.copysign(np.linalg.norm(step), across @ step)
    return upright
