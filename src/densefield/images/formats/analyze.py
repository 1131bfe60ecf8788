"""Pairs of .hdr and .img, which are either NIfTI or Analyze 7.5.

Analyze is placed in the world as SPM places it: by a .mat file of the same name, or else by the header's origin.
ITK places it differently, so a NIfTI mask that ITK saved for an Analyze scan may lie on another grid.
"""

import io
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
from densefield.images.formats.raw import find_file
from densefield.images.formats.voxel_types import portable_type
from densefield.images.image import Image
from densefield.images.names import suffix_of
from densefield.images.stated_grid import check_affine
from densefield.images.units import millimetres_or_one

_UNITS = ("mm", "um", "cm", "m")
# How the files of other formats that are named .hdr start.
_OTHER_FORMATS = {b"ENVI": "an ENVI header", b"#?": "a Radiance picture", b"!INTERFILE": "an Interfile header"}
_ORIENT_CODES = {1: "coronal", 2: "sagittal", 3: "flipped transverse", 4: "flipped coronal", 5: "flipped sagittal"}
_MIRROR_X = np.diag([-1.0, 1, 1, 1])
_TO_MATLAB_INDICES = np.array([[1.0, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class _AnalyzeGrid:
    """The `Image.header` of an Analyze 7.5 image.

    Attributes:
        header: The file's header, without repairs.
        xyz_affine: Maps (x, y, z, 1) to RAS+ in the file's unit.
        has_mat: Whether `xyz_affine` came from a .mat file.
    """

    header: Spm2AnalyzeHeader
    xyz_affine: np.ndarray
    has_mat: bool

    @property
    def unit(self) -> str | None:
        text = self.header["vox_units"].item().decode("latin-1")
        name = text.partition("\0")[0].strip(" .").lower()
        if name not in _UNITS:
            return None
        return name

    @property
    def affine(self) -> np.ndarray:
        return nifti.image_affine(self.xyz_affine, self.header, millimetres_or_one(self.unit))

    def describes(self, image: Image) -> bool:
        return nifti.spatial_shape(self.header) == image.data.shape[1:] and np.array_equal(self.affine, image.affine)


def read_analyze(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    header_path = _require_sibling(path, ".hdr")
    with nifti.open_stream(header_path) as stream:
        block = stream.read(nifti.HEADER_BYTES)
    nifti_header = nifti.parse_header(block)
    if nifti_header is not None:
        return nifti.read_with_header(nifti_header, header_path, _require_sibling(path, ".img"), as_labels=as_labels)
    if not Spm2AnalyzeHeader.may_contain_header(block):
        raise ValueError(
            f"{header_path} is {_describe_other_format(block)}, but an Analyze or NIfTI header "
            "was expected. Export the image as NIfTI or TIFF."
        )
    return _read_analyze_75(
        block[: Spm2AnalyzeHeader.sizeof_hdr], header_path, _require_sibling(path, ".img"), as_labels=as_labels
    )


def write_analyze(path: Path, image: Image) -> None:
    """Write Analyze if the image lies on the grid of an Analyze file, and else a NIfTI pair, which holds any grid."""
    grid = image.header
    header: AnalyzeHeader
    mat_writer: dict[Path, Callable[[Path], None]] = {}
    if isinstance(grid, _AnalyzeGrid) and grid.describes(image):
        header, voxels = _encode_analyze_75(image, grid, path)
        existing_mat = _find_sibling(path, ".mat")
        if existing_mat:
            _read_mat(existing_mat)  # refuses one that holds the user's own variables
        if existing_mat or grid.has_mat:
            mat_path = existing_mat or _sibling(path, ".mat")
            mat_writer[mat_path] = partial(_write_mat, xyz_affine=grid.xyz_affine)
    else:
        header, voxels = nifti.encode(image, is_pair=True)
    block = header.binaryblock
    extension = nifti.extension_of(image)
    if any(extension):  # Analyze knows no extensions, but its readers stop at the header's end
        block += extension
    write_together(
        {
            _sibling(path, ".hdr"): partial(nifti.write_parts, header=block),
            _sibling(path, ".img"): partial(nifti.write_parts, voxels=voxels),
            **mat_writer,
        }
    )


def analyze_sources(path: Path) -> list[Path]:
    """List the files that hold the header, the voxels and the placement of `path`."""
    siblings = [_find_sibling(path, suffix) for suffix in (".hdr", ".img", ".mat")]
    return [sibling for sibling in siblings if sibling]


def analyze_files(path: Path) -> list[Path]:
    """List the files that `write_analyze` writes.

    A .mat is listed only if there is one to replace: whether a new one is written depends on the image.
    """
    files = [_sibling(path, ".hdr"), _sibling(path, ".img")]
    existing_mat = _find_sibling(path, ".mat")
    if existing_mat:
        files.append(existing_mat)
    return files


# The files of a pair


def _sibling(path: Path, suffix: str) -> Path:
    """Return the path of this pair's file with `suffix`, in the letter case and compression of `path`."""
    stem_length = len(path.name) - len(suffix_of(path))
    stem = path.name[:stem_length]
    own_suffix = path.name[stem_length : stem_length + 4]
    compression = path.name[stem_length + 4 :]
    if own_suffix.lower() == suffix:
        return path
    if own_suffix.isupper():
        suffix = suffix.upper()
    return path.with_name(stem + suffix + compression)


def _find_sibling(path: Path, suffix: str) -> Path | None:
    """Find this pair's file with `suffix`, whether or not it is compressed as `path` is."""
    if not path.parent.is_dir():
        return None
    sibling = _sibling(path, suffix)
    if sibling.suffix.lower() == ".gz":
        return find_file(path.parent, sibling.name, sibling.stem)
    return find_file(path.parent, sibling.name, f"{sibling.name}.gz")


def _require_sibling(path: Path, suffix: str) -> Path:
    sibling = _find_sibling(path, suffix)
    if sibling is None:
        raise ValueError(
            f"{path} is half of a pair, and {_sibling(path, suffix).name} is missing. "
            "Copy that file into the same folder."
        )
    return sibling


def _describe_other_format(block: bytes) -> str:
    for start, description in _OTHER_FORMATS.items():
        if block.startswith(start):
            return description
    return "empty, truncated or in another format"


# Analyze 7.5


def _read_analyze_75(block: bytes, path: Path, voxels_path: Path, *, as_labels: bool) -> Image:
    stored = Spm2AnalyzeHeader(block, check=False)
    # Nibabel would make a scale factor of the display range, which only some versions of SPM meant as one.
    for name in ("cal_min", "cal_max", "glmin", "glmax"):
        stored[name] = 0
    header = cast(Spm2AnalyzeHeader, nifti.repaired_header(stored, path))

    mat_path = _find_sibling(path, ".mat")
    with np.errstate(invalid="ignore", over="ignore"):  # reported with the affine
        if mat_path:
            grid = _AnalyzeGrid(stored, _read_mat(mat_path), has_mat=True)
        else:
            # On a copy, because nibabel subtracts 1 from the header's origin each time.
            grid = _AnalyzeGrid(stored, header.copy().get_origin_affine(), has_mat=False)
    check_affine(grid.affine, mat_path or path, "Correct it, or export the image as NIfTI.")
    orient_code = int.from_bytes(stored["orient"].item())
    if not grid.has_mat and orient_code in _ORIENT_CODES:
        raise ValueError(
            f"{path} calls its slices {_ORIENT_CODES[orient_code]}, which some programs apply and SPM ignores, so "
            "its orientation is in doubt. Convert it to NIfTI with a program that shows it the right way round or, "
            "if its axes are LAS, set the header's orient to 0."
        )

    spacing = None
    unit = None
    if grid.has_mat or nifti.has_pixdim(stored):
        spacing = nifti.spacing_of(grid.affine)
        if grid.unit:
            unit = "mm"
    data, channel_names = nifti.read_voxels(header, voxels_path, as_labels=as_labels)
    return nifti.with_extension(Image(data, spacing, unit, grid.affine, grid, channel_names), header, path)


def _encode_analyze_75(image: Image, grid: _AnalyzeGrid, path: Path) -> tuple[Spm2AnalyzeHeader, np.ndarray]:
    header = Spm2AnalyzeHeader(endianness="<")
    voxels = nifti.encode_voxels(header, image, grid.header, _storable_type(image.data, path))
    header["origin"][:3] = grid.header["origin"][:3]
    header["orient"] = grid.header["orient"]
    header["vox_units"] = grid.unit or ""
    # The format's fixed values, which some readers check.
    header["regular"] = b"r"
    header["extents"] = 16384
    return header, voxels


def _storable_type(data: np.ndarray, path: Path) -> np.dtype:
    """Choose a type that holds `data` exactly. Analyze's only integers are uint8, int16 and int32."""
    dtype = portable_type(data.dtype)
    if dtype.kind == "f" or dtype.name in ("uint8", "int16", "int32"):
        return dtype
    lowest = int(data.min())
    highest = int(data.max())
    for code, limit in (("<i2", 2**15), ("<i4", 2**31), ("<f8", 2**53)):
        if -limit <= lowest and highest < limit:
            return np.dtype(code)
    raise ValueError(f"cannot write {path}: Analyze cannot hold values from {lowest} to {highest}. Write NIfTI.")


def _read_mat(path: Path) -> np.ndarray:
    """Read the affine of (x, y, z, 1) from SPM's .mat file, which may repeat it for each volume."""
    from scipy.io import loadmat

    with nifti.open_stream(path) as stream:
        content = io.BytesIO(stream.read())
    try:
        variables = loadmat(content, variable_names=["mat", "M"])
        if "mat" not in variables:
            variables["mat"] = _MIRROR_X @ variables["M"]  # the older M leaves out the mirroring of x
        matrices = np.atleast_3d(variables["mat"]).astype(np.float64)
        if matrices.shape[:2] != (4, 4) or not np.allclose(matrices, matrices[..., :1]):
            raise ValueError("not one 4×4 matrix")
    except Exception as error:  # on bad bytes, SciPy raises almost any type
        raise ValueError(
            f"{path} shares its name with an Analyze image, so it should place that image, but it does not hold "
            "one 4×4 matrix named mat or M. Move it away, or export the image from SPM as NIfTI."
        ) from error
    return matrices[..., 0] @ _TO_MATLAB_INDICES


def _write_mat(path: Path, xyz_affine: np.ndarray) -> None:
    from scipy.io import savemat

    matrix = xyz_affine @ np.linalg.inv(_TO_MATLAB_INDICES)
    content = io.BytesIO()
    savemat(content, {"M": _MIRROR_X @ matrix, "mat": matrix}, format="4")
    with Opener(str(path), "wb") as stream:
        stream.write(content.getvalue())
