"""NIfTI-1 and NIfTI-2 files, whose axes are (x, y, z, channel): the reverse of ours.

Analyze, from which NIfTI grew, stores its voxels in the same way and shares the functions that take any header.

The affine is the sform, or else the qform. A file with neither is LAS and centred on the origin, as in nibabel. A sform
with steps of 1 beside another pixdim is a writer's default, and gives way to the qform or is scaled by the pixdim.
"""

import gzip
import logging
import math
import struct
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
from densefield.images.embedded import text_to_embed, with_embedded
from densefield.images.formats import raw
from densefield.images.formats.side_files import bids_sources, read_entry
from densefield.images.formats.voxel_types import is_colour, portable_type
from densefield.images.guards import check_size, damaged, lacks_header
from densefield.images.image import RGB, Image
from densefield.images.modality import modality_code
from densefield.images.scaled_labels import without_scaling_error
from densefield.images.stated_grid import check_affine, normal, stated_grid, steps_and_origin_in_ras, stored_sizes
from densefield.images.units import shortest_decimal

HEADER_BYTES = Nifti2Header.sizeof_hdr
_RGB24 = np.dtype([("R", "u1"), ("G", "u1"), ("B", "u1")])
# Nibabel would print each repair of a header, without saying of which file.
_SILENT_LOGGER = logging.Logger(__name__, logging.CRITICAL + 1)
_MILLIMETRES_PER_UNIT_CODE = {1: 1000.0, 2: 1.0, 3: 0.001}
_VECTOR_INTENTS = (1007, 2003)  # any vector, and one of red, green and blue
_ALIGNED_CODE = 2  # the codes above it are those of templates
# By how much a sform's voxel sizes may differ from the qform's: through rounding, and when fitted to another head.
_ROUNDING_RATIO = 1.01
_REGISTRATION_RATIO = 1.5
# Only these pass from a source to an output. Free text and extensions can identify a patient.
_QFORM_FIELDS = ("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
_SFORM_FIELDS = ("sform_code", "srow_x", "srow_y", "srow_z")
_GRID_FIELDS = (*_QFORM_FIELDS, *_SFORM_FIELDS, "xyzt_units")
# After a header: a flag that extensions follow, then the first one's size, which counts from here on, and its code.
_EXTENSION_START = "B3xii"
_COMMENT_CODE = 6
_LONGEST_COMMENT = 2**20


def read_nifti(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    with open_stream(path) as stream:
        header = parse_header(stream.read(HEADER_BYTES))
    if header is None:
        raise lacks_header(path, "a NIfTI header", export_as="NIfTI")
    # By the standard, an offset of 0 means "after the header"; nibabel takes it literally.
    header["vox_offset"] = np.fmax(header["vox_offset"], header.single_vox_offset)
    image = read_with_header(header, path, path, as_labels=as_labels)
    entry = read_entry(bids_sources(path), "Modality")
    if entry:
        return replace(image, modality=modality_code(entry[0]))
    return image


def write_nifti(path: Path, image: Image) -> None:
    header, voxels = encode(image, is_pair=False)
    extension = extension_of(image)
    header["vox_offset"] = header.sizeof_hdr + len(extension)
    with atomic_write(path) as temporary:
        write_parts(temporary, header.binaryblock + extension, voxels)


# Reading


@contextmanager
def open_stream(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that may be gzipped, and report a failure to read it as damage."""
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


def parse_header(block: bytes) -> Nifti1Header | None:
    """Return the header as it is stored, without repairs, or None if these bytes are not a NIfTI header."""
    for header_class in (Nifti2Header, Nifti1Header):
        if header_class.may_contain_header(block):
            return header_class(block[: header_class.sizeof_hdr], check=False)
    return None


def read_with_header(stored: Nifti1Header, path: Path, voxels_path: Path, *, as_labels: bool) -> Image:
    """Read the image that the header of `path` describes. Its voxels are in `voxels_path`."""
    header = cast(Nifti1Header, repaired_header(stored, path))
    advice = "Repair the header's sform or qform, or export the image again."
    try:
        affine = _affine(header)
    except ValueError as error:
        raise ValueError(f"{path} has an invalid qform ({error}). {advice}") from error
    check_affine(affine, path, advice)
    if header["sform_code"] and header["qform_code"] and has_pixdim(stored):
        _check_transforms_agree(header, path)

    spacing = None
    unit = None
    if header["sform_code"] or has_pixdim(stored):
        spacing = spacing_of(affine)
        if _millimetres_per_unit(header):
            unit = "mm"
    data, channel_names = read_voxels(header, voxels_path, as_labels=as_labels)
    # SimpleITK calls every voxel of several values a vector.
    if header["intent_code"] in _VECTOR_INTENTS and len(data) == 3 and data.dtype == np.uint8:
        channel_names = RGB
    return with_extension(Image(data, spacing, unit, affine, header, channel_names), header, path)


def with_extension(image: Image, header: AnalyzeHeader, path: Path) -> Image:
    """Give an image what `extension_of` put after the header in `path`."""
    start = struct.Struct(header.endianness + _EXTENSION_START)
    with open_stream(path) as stream:
        stream.seek(header.sizeof_hdr)
        has_extension, size, code = start.unpack(stream.read(start.size).ljust(start.size, b"\0"))
        if not has_extension or code != _COMMENT_CODE or not 8 < size < _LONGEST_COMMENT:
            return image
        comment = stream.read(size - 8)
    return with_embedded(image, comment.rstrip(b"\0").decode("latin-1"), path)


def repaired_header(stored: AnalyzeHeader, path: Path) -> AnalyzeHeader:
    """Return a copy with nibabel's usual repairs, after checking that it describes an image that can be read."""
    header = stored.copy()
    try:
        header.check_fix(_SILENT_LOGGER)
        shape = header.get_data_shape()
        dtype = header.get_data_dtype()
        is_scaled = _slope_and_intercept(header) != (1, 0)
        if header.get_data_offset() < 0:
            raise HeaderDataError("its voxels start before the file does")
    except (HeaderDataError, ValueError, OverflowError) as error:
        raise damaged(path, str(error)) from error
    raw.check_shape(list(shape), _spatial_axes(shape), path)
    if dtype.kind not in "iuf" and not dtype.names:
        raise ValueError(
            f"{path} holds {dtype.name} voxels, but real numbers were expected. Save its magnitude instead."
        )
    itemsize = 8 if is_scaled else dtype.itemsize
    check_size(shape, path, itemsize=itemsize)
    return header


def read_voxels(header: AnalyzeHeader, path: Path, *, as_labels: bool) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the scaled voxels as `(C, *S)`, and the names of the channels."""
    shape = header.get_data_shape()
    dtype = header.get_data_dtype()
    size = math.prod(shape) * dtype.itemsize
    with open_stream(path) as stream:
        stream.seek(min(header.get_data_offset(), 2**62))
        content = raw.read_bytes(stream, size)
        stream.read(1)  # gzip checks its checksum only on reaching the end
    if len(content) < size:
        raise damaged(path, f"the header describes {size:,} bytes of voxels, but there are {len(content):,}")
    voxels = np.frombuffer(content, dtype).reshape(shape[::-1])
    if not dtype.names:
        slope, intercept = _slope_and_intercept(header)
        scaled = apply_read_scaling(voxels, slope, intercept)
        if as_labels and scaled.dtype.kind == "f" and dtype.kind != "f":
            scaled = without_scaling_error(scaled, abs(slope), path)
        return raw.channels_first(scaled, _spatial_axes(shape)), ()

    # A type with named fields is RGB or RGBA.
    without_alpha = structured_to_unstructured(voxels)[..., :3]
    colours = raw.channels_first(np.moveaxis(without_alpha, -1, 0), _spatial_axes(shape))
    channel_names = RGB if len(colours) == 3 else ()
    return colours, channel_names


def _check_transforms_agree(header: Nifti1Header, path: Path) -> None:
    """Refuse a sform and a qform that disagree on the size of a voxel, or on left and right.

    One that is only a writer's default, with steps of 1 or with no rotation and no offset, contradicts nothing.
    """
    if _has_unit_sform(header):
        return
    sform = header.get_sform()[:3, :3]
    sform_sizes = _sform_sizes(header)
    qform_sizes = _pixdim(header)
    # Nibabel calls any affine aligned, but a fitted one is never parallel to the world's axes.
    is_oblique = np.count_nonzero(sform.round(6)) > 3
    is_registered = header["sform_code"] > _ALIGNED_CODE or (header["sform_code"] == _ALIGNED_CODE and is_oblique)
    # A qform has no shear, so for a tilted gantry it may give the distance between planes.
    directions = sform[:, : len(sform_sizes)] / sform_sizes
    is_sheared = not np.allclose(directions.T @ directions, np.eye(len(sform_sizes)), atol=0.01)
    allowed_ratio = _REGISTRATION_RATIO if is_registered or is_sheared else _ROUNDING_RATIO
    is_mirrored = len(sform_sizes) == 3 and np.linalg.det(sform) * header["pixdim"][0] < 0
    qform_is_placed = any(header[name] for name in _QFORM_FIELDS[1:])
    if _largest_ratio(sform_sizes, qform_sizes) > allowed_ratio and (qform_sizes != 1).any():
        by_sform = "×".join(f"{size:.4g}" for size in sform_sizes)
        by_qform = "×".join(f"{size:.4g}" for size in qform_sizes)
        conflict = f"has voxels of {by_sform} by its sform but of {by_qform} by its qform"
    elif is_mirrored and qform_is_placed:
        conflict = "has a sform and a qform that are mirror images, so left and right are in doubt"
    else:
        return
    raise ValueError(
        f"{path} {conflict}. Programs differ in which they follow. "
        "Copy the right one over the other, for example with fslorient -copyqform2sform or -copysform2qform."
    )


# What a header says


def spatial_shape(header: AnalyzeHeader) -> tuple[int, ...]:
    """Return the image's spatial shape in our order. A volume of one slice is 2D."""
    x, y, z = _xyz_sizes(header)
    if z == 1:
        return y, x
    return z, y, x


def has_pixdim(stored: AnalyzeHeader) -> bool:
    """Tell whether a header states a voxel size. It must not have been repaired, which turns a size of 0 into 1."""
    return bool(_pixdim(stored).all())


def spacing_of(affine: np.ndarray) -> tuple[float, ...]:
    return tuple(shortest_decimal(length) for length in np.linalg.norm(affine[:3, :-1], axis=0))


def image_affine(xyz_affine: np.ndarray, header: AnalyzeHeader, millimetres_per_unit: float) -> np.ndarray:
    """Turn a file's affine of (x, y, z, 1) into an `Image`'s: slowest axis first, in millimetres."""
    axes = len(spatial_shape(header))
    affine = xyz_affine[:, [*reversed(range(axes)), 3]]
    affine[:3] *= millimetres_per_unit
    return affine


def lost_its_voxel_size(image: Image, source: Image) -> bool:
    """Tell whether `image` was saved with the unit sform of `source`, but without the pixdim that has the real size.

    Nibabel does that when it is given an affine and no header. The two then correspond index by index.
    """
    header = image.header
    source_header = source.header
    if not isinstance(header, Nifti1Header) or not isinstance(source_header, Nifti1Header):
        return False
    are_as_stored = _describes_grid(header, image) and _describes_grid(source_header, source)
    if not are_as_stored or image.data.shape[1:] != source.data.shape[1:]:
        return False
    has_same_sform = bool(header["sform_code"]) and np.allclose(header.get_sform(), source_header.get_sform())
    return has_same_sform and _has_unit_sform(source_header) and not _has_unit_sform(header)


def _affine(header: Nifti1Header) -> np.ndarray:
    return image_affine(_xyz_affine(header), header, _millimetres_per_unit(header) or 1.0)


def _xyz_affine(header: Nifti1Header) -> np.ndarray:
    if not _has_unit_sform(header):
        return header.get_best_affine()
    if header["qform_code"]:
        return header.get_qform()
    affine = header.get_sform()
    sizes = _pixdim(header)
    affine[:3, : len(sizes)] *= sizes
    return affine


def _has_unit_sform(header: Nifti1Header) -> bool:
    """Tell whether the sform has steps of 1 beside a pixdim that has not, and so gives only directions."""
    sizes = _pixdim(header)
    if not header["sform_code"] or not np.isfinite(sizes).all():
        return False
    has_unit_steps = np.allclose(_sform_sizes(header), 1, rtol=0, atol=1e-4)
    return has_unit_steps and _largest_ratio(sizes, np.ones(len(sizes))) > _ROUNDING_RATIO


def _sform_sizes(header: Nifti1Header) -> np.ndarray:
    return np.linalg.norm(header.get_sform()[:3, : len(spatial_shape(header))], axis=0)


def _pixdim(header: AnalyzeHeader) -> np.ndarray:
    return header["pixdim"][1 : len(spatial_shape(header)) + 1]


def _largest_ratio(sizes: np.ndarray, others: np.ndarray) -> float:
    return float(np.maximum(sizes / others, others / sizes).max())


def _millimetres_per_unit(header: Nifti1Header) -> float | None:
    return _MILLIMETRES_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8)  # the higher bits are the unit of time


def _slope_and_intercept(header: AnalyzeHeader) -> tuple[float, float]:
    slope, intercept = header.get_slope_inter()
    return slope or 1.0, intercept or 0.0


def _xyz_sizes(header: AnalyzeHeader) -> tuple[int, ...]:
    """Return the sizes along x, y and z, even for a 2D file."""
    return (*header.get_data_shape(), 1)[:3]


def _spatial_axes(shape: tuple[int, ...]) -> list[int]:
    return [0, 1, 2][: len(shape)]


# Writing


def encode(image: Image, *, is_pair: bool) -> tuple[Nifti1Header, np.ndarray]:
    """Return the header and the voxels to write, for one file or for a pair of .hdr and .img."""
    source = image.header
    if not isinstance(source, Nifti1Header) or not _describes_grid(source, image):
        source = _header_from_affine(image)
    header_class: type[Nifti1Header]
    if isinstance(source, Nifti2Header):
        header_class = Nifti2PairHeader if is_pair else Nifti2Header
    else:
        header_class = Nifti1PairHeader if is_pair else Nifti1Header
    header = header_class(endianness="<")
    voxels = encode_voxels(header, image, source, portable_type(image.data.dtype))
    for name in _GRID_FIELDS:
        header[name] = source[name]
    return header, voxels


def encode_voxels(header: AnalyzeHeader, image: Image, source: AnalyzeHeader, dtype: np.dtype) -> np.ndarray:
    """Return the voxels to write, and give `header` their shape and type, and the voxel size of `source`."""
    shape = source.get_data_shape()[:3]
    if is_colour(image):
        voxels = raw.interleaved(image).view(_RGB24)
    else:
        voxels = np.ascontiguousarray(image.data, dtype)
        if len(voxels) > 1:
            shape = (*_xyz_sizes(source), len(voxels))
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(shape)
    header["pixdim"][:4] = source["pixdim"][:4]
    return voxels


def extension_of(image: Image) -> bytes:
    """Return what follows the header: a comment with the embedded text, or the flag that says there is none."""
    text = text_to_embed(image, with_placement=False).encode()
    if not text:
        return bytes(4)
    size = 16 * math.ceil((8 + len(text)) / 16)
    return struct.pack("<" + _EXTENSION_START, 1, size, _COMMENT_CODE) + text.ljust(size - 8, b"\0")


def write_parts(path: Path, header: bytes = b"", voxels: np.ndarray | None = None) -> None:
    """Write a header, voxels or both. They are gzipped if the name says so."""
    with Opener(str(path), "wb") as stream:
        stream.write(header)
        if voxels is not None:
            stream.write(cast(bytes, voxels.reshape(-1).view(np.uint8).data))


def _describes_grid(header: Nifti1Header, image: Image) -> bool:
    return spatial_shape(header) == image.data.shape[1:] and np.array_equal(_affine(header), image.affine)


def _header_from_affine(image: Image) -> Nifti1Header:
    """Describe a grid that no file has: an image made in memory, or one turned or cropped since reading."""
    source = image.header
    too_long_for_nifti1 = max(image.data.shape) > np.iinfo(np.int16).max
    needs_nifti2 = too_long_for_nifti1 or isinstance(source, Nifti2Header)
    header = Nifti2Header() if needs_nifti2 else Nifti1Header()

    grid = stated_grid(image)
    scale = 1.0
    code = _ALIGNED_CODE
    if isinstance(source, Nifti1Header):
        scale = _millimetres_per_unit(source) or 1.0
        code = int(source["sform_code"]) or int(source["qform_code"]) or _ALIGNED_CODE
        header["xyzt_units"] = source["xyzt_units"]
        is_one_slice = source.get_data_shape()[2:3] == (1,)
        if is_one_slice:
            grid = replace(grid, slice_step=tuple(_xyz_affine(source)[:3, 2] * scale))
    elif image.unit == "mm":
        header.set_xyzt_units("mm")

    steps, origin = steps_and_origin_in_ras(image, grid)
    # ITK drops all that lies outside the plane z = 0 from a file of two axes.
    header.set_data_shape(stored_sizes(image, len(steps)))
    columns = list(steps)
    if len(columns) == 2:
        columns.append(normal(image.affine))
    affine = np.eye(4)
    affine[:3] = np.column_stack([*columns, origin]) / scale
    header.set_sform(affine, code)
    header.set_qform(_without_shear(affine), code)
    return header


def _without_shear(affine: np.ndarray) -> np.ndarray:
    """Remove the shear, which a qform cannot hold.

    As in ITK's reading of a tilted series, the slices keep their plane and z becomes its normal.
    """
    slice_normal = normal(affine[:, [1, 0]])
    slice_step = affine[:3, 2]
    unsheared = affine.copy()
    unsheared[:3, 2] = slice_normal * math.copysign(np.linalg.norm(slice_step), slice_normal @ slice_step)
    return unsheared
