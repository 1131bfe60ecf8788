"""NIfTI-1 and NIfTI-2 files, whose axes are (x, y, z, channel): the reverse of ours."""

import gzip
import zlib
from pathlib import Path

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.nifti2 import Nifti2Header, Nifti2Image
from nibabel.openers import Opener
from nibabel.spatialimages import HeaderDataError
from numpy.lib.recfunctions import structured_to_unstructured

from densefield.images.guards import check_size, damaged
from densefield.images.image import Image

_MILLIMETRES_PER_UNIT_CODE = {1: 1000.0, 2: 1.0, 3: 0.001}
# Only these pass from a source to an output. Free text and extensions can identify a patient.
_GRID_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def read_nifti(path: Path, *, as_labels: bool = False) -> Image:
    try:
        with Opener(str(path)) as stream:
            header = _read_header(stream, path)
            _check_contents(header, path)
            affine = _checked_affine(header, path)
            data = _read_voxels(stream, header)
    except PermissionError:
        raise
    except (OSError, EOFError, zlib.error, HeaderDataError) as error:
        if isinstance(error, gzip.BadGzipFile) and "Not a gzipped file" in str(error):
            raise ValueError(
                f"{path} is named .gz but is not compressed with gzip. If it is NIfTI, rename it to .nii."
            ) from error
        reason = str(error).partition("\n")[0].partition(" from ")[0]
        raise damaged(path, reason) from error
    # Through the shortest decimal of a single-precision number, so that 0.9 stays 0.9.
    spacing = tuple(float(str(np.float32(step))) for step in np.linalg.norm(affine[:3, :-1], axis=0))
    return Image(data, spacing, None if _millimetres(header) is None else "mm", affine, header)


def write_nifti(path: Path, image: Image) -> None:
    source = image.header
    if not (isinstance(source, Nifti1Header) and _describes(source, image)):
        source = _header_from_affine(image)
    shape = image.data.shape[:0:-1]
    if len(image.data) > 1:
        shape = (*_grid_shape(source), len(image.data))
    elif len(source.get_data_shape()) > 2:
        shape = _grid_shape(source)
    voxels = image.data.T.reshape(shape).astype(_storable(image.data.dtype), copy=False)

    kind = Nifti2Image if isinstance(source, Nifti2Header) else Nifti1Image
    output = kind(voxels, None, dtype=voxels.dtype)
    for name in _GRID_FIELDS:
        output.header[name] = source[name]
    output.header["pixdim"][:4] = source["pixdim"][:4]
    with Opener(str(path), "wb") as stream:
        output.to_stream(stream.fobj)


def _read_header(stream: Opener, path: Path) -> Nifti1Header:
    block = stream.read(Nifti2Header.sizeof_hdr)
    for kind in (Nifti2Header, Nifti1Header):
        if kind.may_contain_header(block):
            header = kind(block[: kind.sizeof_hdr])
            # By the standard, an offset of 0 means "after the header"; nibabel takes it literally.
            header["vox_offset"] = np.fmax(header["vox_offset"], kind.single_vox_offset)
            return header
    raise ValueError(
        f"{path} does not start with a NIfTI header: it is empty, truncated or in another format. "
        "Export it again as NIfTI."
    )


def _check_contents(header: Nifti1Header, path: Path) -> None:
    shape = header.get_data_shape()
    if len(shape) < 2 or min(shape) < 1 or sum(size > 1 for size in shape[3:]) > 1:
        raise ValueError(
            f"{path} has shape {shape}, but a 2D or 3D image with at most one axis of channels was expected. "
            "Save the part to segment as a file of its own."
        )
    check_size(shape, path)
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf" and not dtype.names:
        raise ValueError(
            f"{path} holds {dtype.name} voxels, but real numbers were expected. Save its magnitude instead."
        )


def _checked_affine(header: Nifti1Header, path: Path) -> np.ndarray:
    advice = "Repair the header's sform or qform, or export the image again."
    try:
        affine = _affine(header)
    except ValueError as error:
        raise ValueError(f"{path} has an invalid qform ({error}). {advice}") from error
    steps = affine[:3, :-1]
    lengths = np.linalg.norm(steps, axis=0)
    if (
        not np.isfinite(affine).all()
        or not lengths.all()
        or np.linalg.matrix_rank(steps / lengths, tol=1e-4) < len(lengths)
    ):
        raise ValueError(
            f"{path} has a singular or non-finite affine, {header.get_best_affine()[:3].round(4).tolist()}, "
            f"so its voxels have no place in the world. {advice}"
        )
    return affine


def _read_voxels(stream: Opener, header: Nifti1Header) -> np.ndarray:
    proxy = ArrayProxy(stream.fobj, header, mmap=False)
    is_colour = header.get_data_dtype().names
    voxels = structured_to_unstructured(proxy.get_unscaled()) if is_colour else np.asarray(proxy)
    stream.read(1)  # gzip checks its checksum only on reaching the end
    channels_first = voxels.T.reshape(-1, *_spatial_shape(header))
    return np.ascontiguousarray(channels_first, dtype=voxels.dtype.newbyteorder("="))


def _grid_shape(header: Nifti1Header) -> tuple[int, ...]:
    """(x, y, z), even for a 2D file."""
    return (*header.get_data_shape(), 1)[:3]


def _spatial_shape(header: Nifti1Header) -> tuple[int, ...]:
    x, y, z = _grid_shape(header)
    return (y, x) if z == 1 else (z, y, x)


def _millimetres(header: Nifti1Header) -> float | None:
    return _MILLIMETRES_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8)  # the higher bits are time's


def _affine(header: Nifti1Header) -> np.ndarray:
    axes = len(_spatial_shape(header))
    affine = header.get_best_affine()[:, [*reversed(range(axes)), 3]]
    affine[:3] *= _millimetres(header) or 1.0
    return affine


def _describes(header: Nifti1Header, image: Image) -> bool:
    return _spatial_shape(header) == image.data.shape[1:] and np.array_equal(_affine(header), image.affine)


def _header_from_affine(image: Image) -> Nifti1Header:
    """Describe a grid that no file has: an image made in memory, or one turned or cropped since reading."""
    source = image.header if isinstance(image.header, Nifti1Header) else None
    too_long_for_nifti1 = max(image.data.shape) > np.iinfo(np.int16).max
    header = Nifti2Header() if too_long_for_nifti1 or isinstance(source, Nifti2Header) else Nifti1Header()
    header.set_data_shape(image.data.shape[:0:-1])

    steps = list(image.affine[:3, -2::-1].T)
    if len(steps) == 2:
        normal = np.cross(*steps)
        steps.append(normal / np.linalg.norm(normal))
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, image.affine[:3, -1]])

    code: int | str = "aligned"
    if source is not None:
        code = int(source["sform_code"]) or int(source["qform_code"]) or code
        header["xyzt_units"] = source["xyzt_units"]
        affine[:3] /= _millimetres(source) or 1.0
    elif image.unit == "mm":
        header.set_xyzt_units("mm")
    header.set_sform(affine, code)
    header.set_qform(affine, code)
    return header


def _storable(dtype: np.dtype) -> np.dtype:
    """NIfTI has no booleans and no half precision."""
    if dtype == np.bool_:
        return np.dtype(np.uint8)
    return np.dtype(np.float32) if dtype == np.float16 else dtype
