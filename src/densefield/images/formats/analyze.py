"""Pairs of .hdr and .img, which are either NIfTI or Analyze 7.5. Analyze is placed in the world as SPM places it."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from nibabel.analyze import AnalyzeHeader
from nibabel.openers import Opener
from nibabel.spm2analyze import Spm2AnalyzeHeader

from densefield.images.atomic import write_together
from densefield.images.formats import nifti
from densefield.images.formats.text_headers import find_file
from densefield.images.formats.voxel_types import portable_type
from densefield.images.image import Image
from densefield.images.names import suffix_of
from densefield.images.stated_grid import check_affine
from densefield.images.units import millimetres_or_one

_UNITS = ("mm", "um", "cm", "m")
_OTHER_FORMATS = {b"ENVI": "an ENVI header", b"#?": "a Radiance picture", b"!INTERFILE": "an Interfile header"}
_ORIENT_CODES = {1: "coronal", 2: "sagittal", 3: "flipped transverse", 4: "flipped coronal", 5: "flipped sagittal"}
_MIRROR = np.diag([-1.0, 1, 1, 1])
_TO_MATLAB_INDICES = np.eye(4) + np.outer([1, 1, 1, 0], [0, 0, 0, 1])


@dataclass(frozen=True, eq=False)
class _Source:
    """`placement` maps (x, y, z, 1) to RAS+ in the file's unit. `has_mat` if it came from a .mat file."""

    header: Spm2AnalyzeHeader
    placement: np.ndarray
    has_mat: bool

    @property
    def unit(self) -> str | None:
        name = self.header["vox_units"].item().decode("latin-1").partition("\0")[0].strip(" .").lower()
        return name if name in _UNITS else None

    @property
    def affine(self) -> np.ndarray:
        affine = self.placement[:, [*reversed(range(len(nifti.spatial_shape(self.header)))), 3]]
        affine[:3] *= millimetres_or_one(self.unit)
        return affine


def read_analyze(path: Path) -> Image:
    header_path = _partner(path, ".hdr")
    with nifti.opened(header_path) as stream:
        block = stream.read(nifti.HEADER_BYTES)
    if (header := nifti.nifti_header(block)) is not None:
        return nifti.nifti_image(header, header_path, _partner(path, ".img"))
    if not Spm2AnalyzeHeader.may_contain_header(block):
        found = next((name for start, name in _OTHER_FORMATS.items() if block.startswith(start)), None)
        raise ValueError(
            f"{header_path} is {found or 'empty, truncated or in another format'}, but an Analyze or NIfTI header "
            "was expected. Export the image as NIfTI or TIFF."
        )
    return _analyze_image(block[: Spm2AnalyzeHeader.sizeof_hdr], header_path, _partner(path, ".img"))


def write_analyze(path: Path, image: Image) -> None:
    """Analyze cannot hold every grid, so an image on any but an Analyze file's own becomes a NIfTI pair."""
    source = image.header
    header: AnalyzeHeader
    mat: dict[Path, Callable[[Path], None]] = {}
    if (
        isinstance(source, _Source)
        and nifti.spatial_shape(source.header) == image.data.shape[1:]
        and np.array_equal(source.affine, image.affine)
    ):
        header, voxels = _analyze_parts(image, source, path)
        if older := _find(path, ".mat"):
            _read_mat(older)  # refuses one that holds the user's own variables
        if older or source.has_mat:
            mat[older or _named(path, ".mat")] = partial(_write_mat, placement=source.placement)
    else:
        header, voxels = nifti.nifti_parts(image, is_pair=True)
    write_together(
        {
            _named(path, ".hdr"): partial(nifti.write_parts, header=header),
            _named(path, ".img"): partial(nifti.write_parts, voxels=voxels),
            **mat,
        }
    )


def analyze_files(path: Path) -> list[Path]:
    """A .mat is listed only if there is one to replace: whether a new one is written depends on the image."""
    return [_named(path, ".hdr"), _named(path, ".img"), *filter(None, [_find(path, ".mat")])]


def analyze_sources(path: Path) -> list[Path]:
    return [found for suffix in (".hdr", ".img", ".mat") if (found := _find(path, suffix))]


def _named(path: Path, suffix: str) -> Path:
    """The file of this pair that has `suffix`, in the letter case and compression of `path`."""
    start = len(path.name) - len(suffix_of(path))
    stem, own, compression = path.name[:start], path.name[start : start + 4], path.name[start + 4 :]
    if own.lower() == suffix:
        return path
    return path.with_name(stem + (suffix.upper() if own.isupper() else suffix) + compression)


def _find(path: Path, suffix: str) -> Path | None:
    twin = _named(path, suffix)
    other = twin.stem if twin.suffix.lower() == ".gz" else f"{twin.name}.gz"
    return find_file(path.parent, twin.name, other) if path.parent.is_dir() else None


def _partner(path: Path, suffix: str) -> Path:
    if found := _find(path, suffix):
        return found
    raise ValueError(
        f"{path} is half of a pair, and {_named(path, suffix).name} is missing. Copy that file into the same folder."
    )


def _analyze_image(block: bytes, path: Path, voxels_path: Path) -> Image:
    stored = Spm2AnalyzeHeader(block, check=False)
    # Nibabel would make a scale factor of the display range, which only some versions of SPM meant as one.
    stored["cal_min"] = stored["cal_max"] = stored["glmin"] = stored["glmax"] = 0
    header = cast(Spm2AnalyzeHeader, nifti.checked(stored, path))
    mat = _find(path, ".mat")
    with np.errstate(invalid="ignore", over="ignore"):  # reported with the affine
        # On a copy, because nibabel subtracts 1 from the header's origin each time.
        source = _Source(stored, _read_mat(mat) if mat else header.copy().get_origin_affine(), mat is not None)
    check_affine(source.affine, mat or path, "Correct it, or export the image as NIfTI.")
    if not mat and (orient := _ORIENT_CODES.get(ord(stored["orient"].item() or b"\0"))):
        warnings.warn(
            f"{path} calls its slices {orient}. As in SPM, that is ignored and its axes are taken as LAS. "
            "Check that the files of its case store their voxels in the same order.",
            stacklevel=2,
        )
    spacing = nifti.spacing_of(source.affine) if mat or nifti.has_pixdim(stored) else None
    data, channel_names = nifti.read_voxels(header, voxels_path)
    return Image(data, spacing, "mm" if spacing and source.unit else None, source.affine, source, channel_names)


def _analyze_parts(image: Image, source: _Source, path: Path) -> tuple[Spm2AnalyzeHeader, np.ndarray]:
    header = Spm2AnalyzeHeader(endianness="<")
    voxels = nifti.describe_voxels(header, image, source.header, _storable(image.data, path))
    header["origin"][:3] = source.header["origin"][:3]
    header["orient"] = source.header["orient"]
    header["vox_units"] = source.unit or ""
    header["regular"], header["extents"] = b"r", 16384  # the format's fixed values, which some readers check
    return header, voxels


def _storable(data: np.ndarray, path: Path) -> np.dtype:
    """Analyze's only integers are uint8, int16 and int32."""
    dtype = portable_type(data.dtype)
    if dtype.kind == "f" or dtype.name in ("uint8", "int16", "int32"):
        return dtype
    lowest, highest = int(data.min()), int(data.max())
    for code, limit in (("<i2", 2**15), ("<i4", 2**31), ("<f8", 2**53)):
        if -limit <= lowest and highest < limit:
            return np.dtype(code)
    raise ValueError(f"cannot write {path}: Analyze cannot hold values from {lowest} to {highest}. Write NIfTI.")


def _read_mat(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    with nifti.opened(path) as stream:
        content = io.BytesIO(stream.read())
    try:
        found = loadmat(content, variable_names=["mat", "M"])
        # The older M leaves out the mirroring of x.
        matrices = np.atleast_3d(found["mat"] if "mat" in found else _MIRROR @ found["M"]).astype(np.float64)
        if matrices.shape[:2] != (4, 4) or not np.allclose(matrices, matrices[..., :1]):
            raise ValueError
    except Exception as error:  # on bad bytes, SciPy raises almost any type
        raise ValueError(
            f"{path} shares its name with an Analyze image, so it should place that image, but it does not hold "
            "one 4×4 matrix named mat or M. Move it away, or export the image from SPM as NIfTI."
        ) from error
    return matrices[..., 0] @ _TO_MATLAB_INDICES


def _write_mat(path: Path, placement: np.ndarray) -> None:
    from scipy.io import savemat

    matrix, content = placement @ np.linalg.inv(_TO_MATLAB_INDICES), io.BytesIO()
    savemat(content, {"M": _MIRROR @ matrix, "mat": matrix}, format="4")
    with Opener(str(path), "wb") as stream:
        stream.write(content.getvalue())
