"""Read a TIFF's voxel size, telling a calibration from a printer's dots per inch, and state it in an output.

An output states it so that both ImageJ, which reads the description, and ITK, which reads only the tags, find it.
ITK knows no unit but inches and centimetres, and takes any other pixel for 1 mm. An output must be misread in the same
way as its source, or it would not overlay it.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from tifffile import RESUNIT, TiffFile, TiffPage

from densefield.images.formats.side_files import nnunet_sources, read_entry
from densefield.images.formats.tiff.series import SLICE_AXES, SOFTWARE
from densefield.images.guards import decoding, without_warnings
from densefield.images.image import Image, Resolution, unoriented_header
from densefield.images.units import INCH, Steps, are_proportional, millimetres, spacing_from

_TAG_UNITS = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
_USUAL_DPI = (72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200, 2400)
# What tifffile and ITK write for no calibration: a pixel an inch, and a pixel a millimetre.
_DEFAULT_DPI = (1, INCH)
_COARSEST_PRINT_DPI = 60
_ITK_SOFTWARE = "InsightToolkit"

_DESCRIPTION_UNITS = ("nm", "micron", "mm", "cm", "inch", "meter")  # the description is ASCII
_MICROSCOPIC_MILLIMETRES = 0.1
_FINEST_MILLIMETRES_IN_TAGS = 1e-8  # the pixels in a centimetre must fit in 32 bits


# Reading


def read_spacing(
    tiff: TiffFile, page: TiffPage, letters: str, path: Path
) -> tuple[tuple[float, ...] | None, str | None]:
    """Return the spacing of an image whose axes have these letters, slowest axis first, and its unit."""
    with decoding(path):
        if tiff.ome_metadata:
            steps = _read_ome_steps(tiff.ome_metadata)
        else:
            steps = _read_tag_steps(tiff, page)
    if "T" in letters:  # a distance between slices says nothing of frames
        steps = {axis: step for axis, step in steps.items() if axis != "Z"}
    is_stack = any(letter in SLICE_AXES for letter in letters)
    axes = "ZYX" if is_stack else "YX"
    advice = "Set all of them, for example in ImageJ's Image > Properties, and save it again."
    return spacing_from(steps, axes, path, advice=advice)


def read_side_spacing(
    tiff: TiffFile, page: TiffPage, letters: str, path: Path, *, as_labels: bool
) -> tuple[float, ...] | None:
    """Return the spacing in nnU-Net's file beside a TIFF, unless the TIFF states the same with a unit.

    nnU-Net lists the sizes in the order in which the array is stored, and names no unit.
    """
    entry = read_entry(nnunet_sources(path), "spacing")
    if entry is None or not isinstance(entry[0], list):
        return None
    sizes, side_file = entry
    axes = [letter for letter in letters if letter in SLICE_AXES + "YX"]
    are_sizes = all(isinstance(size, int | float) and 0 < size < math.inf for size in sizes)
    if not are_sizes or len(sizes) not in (len(axes), 3):
        raise ValueError(
            f"{side_file} gives {path.name} the spacing {sizes}, but {len(axes)} sizes above zero were expected, in "
            "the order of the stored axes. Correct it, or remove the file."
        )
    size_along = dict(zip(axes, sizes[-len(axes) :], strict=True))
    spacing = tuple(float(size_along[letter]) for letter in SLICE_AXES + "YX" if letter in axes)

    with without_warnings():
        own_spacing, own_unit = read_spacing(tiff, page, letters, path)
    is_default = set(spacing) == {1}  # what nnU-Net writes beside a prediction when it knows no better
    if own_spacing is None or own_unit is None:
        if is_default and as_labels:
            return None
        return spacing
    if is_default or are_proportional(spacing, own_spacing):
        return None
    raise ValueError(
        f"{path} states a voxel size of {own_spacing} mm, but {side_file.name} gives it {spacing}, which is not the "
        f"same in any unit. Correct the one that is wrong, or remove {side_file.name}."
    )


def read_stack_spacing(path: Path) -> tuple[float, ...] | None:
    """Return the spacing of the volume that this file is one slice of, if it states the distance between slices."""
    with decoding(path), TiffFile(path) as tiff:
        # ImageJ writes `spacing` only for stacks, so in a single slice its absence does not mean 1.
        if "spacing" not in read_description(tiff) and "PhysicalSizeZ=" not in (tiff.ome_metadata or ""):
            return None
        with without_warnings():  # the caller warns once for all slices
            spacing, _ = read_spacing(tiff, tiff.pages.first, "ZYX", path)
        return spacing


def read_resolution(page: TiffPage) -> Resolution | None:
    """Return the resolution tags, or None if they are unusable. Missing ones get the values that ITK assumes."""
    x = tuple(page.tags.valueof("XResolution", (1, 1))[:2])
    y = tuple(page.tags.valueof("YResolution", (1, 1))[:2])
    if not min(*x, *y) > 0:
        return None
    unit = page.tags.valueof("ResolutionUnit", RESUNIT.NONE)
    if unit not in _TAG_UNITS:
        return Resolution(x, y, RESUNIT.NONE)
    return Resolution(x, y, int(unit))


def read_description(tiff: TiffFile) -> dict[str, Any]:
    """Return the fields of ImageJ's description, or of tifffile's."""
    if tiff.imagej_metadata:
        return tiff.imagej_metadata
    if tiff.shaped_metadata:
        return tiff.shaped_metadata[0]
    return {}


def _read_ome_steps(xml: str) -> Steps:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    if pixels is None:
        return {}
    steps = {}
    for axis in "ZYX":
        size = pixels.get(f"PhysicalSize{axis}")
        if size is not None:
            steps[axis] = (float(size), pixels.get(f"PhysicalSize{axis}Unit", "µm"))
    return steps


def _read_tag_steps(tiff: TiffFile, page: TiffPage) -> Steps:
    """Read ImageJ's convention, which others copy: x and y in the tags, and z and the unit in the description."""
    description = read_description(tiff)
    tag_unit = _TAG_UNITS.get(page.tags.valueof("ResolutionUnit", RESUNIT.INCH), "")
    unit = str(description.get("unit", tag_unit))
    tags = read_resolution(page)
    if tags is None:
        return {}
    resolutions = [pixels / length for pixels, length in (tags.x, tags.y)]
    names_unit = "unit" in description
    if page.software == SOFTWARE:
        # Our outputs also keep a source's tags that are no calibration, but then name no unit.
        is_calibrated = names_unit
    else:
        is_calibrated = not _is_print_setting(resolutions, unit, page.software, names_unit=names_unit)
    if not is_calibrated:
        return {}

    steps = {"X": (1 / resolutions[0], unit), "Y": (1 / resolutions[1], str(description.get("yunit", unit)))}
    # ImageJ leaves out a spacing of 1. Slices that it took for channels or frames never had one.
    has_slices = "slices" in description or not ("channels" in description or "frames" in description)
    default_z_step = 1 if tiff.is_imagej and has_slices else None
    z_step = description.get("spacing", default_z_step)
    if isinstance(z_step, int | float):
        steps["Z"] = (abs(z_step), str(description.get("zunit", unit)))
    return steps


def _is_print_setting(resolutions: list[float], unit: str, software: str, *, names_unit: bool) -> bool:
    """Tell whether these pixels per `unit` are meant for a printer. `names_unit` says if the description has a unit."""
    unit_length = millimetres(unit)
    if unit_length == INCH:
        return max(resolutions) <= max(_USUAL_DPI) and not _is_measured_dpi(resolutions, software)
    if names_unit:
        return False
    if unit_length is None:
        return all(resolution in _USUAL_DPI for resolution in resolutions)
    if unit_length == millimetres("cm"):
        return all(resolution == 1 or _is_near_any(resolution * 2.54, _USUAL_DPI) for resolution in resolutions)
    return False


def _is_measured_dpi(resolutions: list[float], software: str) -> bool:
    """Tell whether dots per inch are a calibration.

    Being unusual is not enough: photo editors leave any value behind, and scanners unequal whole ones.
    """
    if all(_is_near_any(dpi, (*_USUAL_DPI, *_DEFAULT_DPI)) for dpi in resolutions):
        return False
    if software == _ITK_SOFTWARE:  # ITK states every spacing in inches
        return True
    if all(math.isclose(dpi, round(dpi), abs_tol=0.02) for dpi in resolutions):
        return False
    x_dpi, y_dpi = resolutions
    return max(x_dpi, y_dpi) < _COARSEST_PRINT_DPI or not math.isclose(x_dpi, y_dpi, rel_tol=0.01)


def _is_near_any(dpi: float, candidates: tuple[float, ...]) -> bool:
    return any(math.isclose(dpi, candidate, rel_tol=0.005) for candidate in candidates)


# Writing


class TiffCalibration(NamedTuple):
    """A spacing as tifffile's writer takes it: `metadata` for the description, and options for the resolution tags."""

    metadata: dict[str, Any]
    tag_options: dict[str, Any]


def imagej_calibration(image: Image) -> TiffCalibration:
    source_tags = unoriented_header(image).tiff_resolution
    if image.spacing is None:
        return TiffCalibration({}, _copy_tags(source_tags))

    unit = _unit_of_tags(source_tags, image)
    if unit:
        tag_options = _copy_tags(source_tags)
    else:
        source_has_no_unit = source_tags is not None and source_tags.unit == RESUNIT.NONE
        if _fits_centimetres(image) and not source_has_no_unit:
            unit = "cm"  # which ITK understands
        else:
            unit = _natural_unit(image)
        tag_options = _tags_in_unit(image, unit)

    metadata: dict[str, Any] = {"unit": unit}
    z_step = _steps_in_unit(image, unit).get("Z")
    if z_step:
        metadata["spacing"] = z_step
    return TiffCalibration(metadata, tag_options)


def ome_calibration(image: Image) -> TiffCalibration:
    unit = _natural_unit(image)
    metadata: dict[str, Any] = {}
    for axis, step in _steps_in_unit(image, unit).items():
        metadata[f"PhysicalSize{axis}"] = step
        metadata[f"PhysicalSize{axis}Unit"] = unit.replace("micron", "µm")
    source_tags = unoriented_header(image).tiff_resolution
    if source_tags is None and _fits_centimetres(image):
        return TiffCalibration(metadata, _tags_in_unit(image, "cm"))
    return TiffCalibration(metadata, _copy_tags(source_tags))


def _unit_of_tags(tags: Resolution | None, image: Image) -> str | None:
    """Return the unit in which the tags give the image's pixel size, if there is one."""
    if tags is None:
        return None
    tag_steps = [length / pixels for pixels, length in (tags.x, tags.y)]
    units = _DESCRIPTION_UNITS if image.unit == "mm" else (_natural_unit(image),)
    for unit in units:
        steps = _steps_in_unit(image, unit)
        if np.allclose([steps["X"], steps["Y"]], tag_steps, rtol=1e-6, atol=0):
            return unit
    return None


def _natural_unit(image: Image) -> str:
    if image.unit == "mm" and image.spacing and min(image.spacing) < _MICROSCOPIC_MILLIMETRES:
        return "micron"
    return image.unit or "pixel"


def _fits_centimetres(image: Image) -> bool:
    if image.unit != "mm" or not image.spacing:
        return False
    return min(image.spacing) >= _FINEST_MILLIMETRES_IN_TAGS


def _steps_in_unit(image: Image, unit: str) -> dict[str, float]:
    """Return the spacing along X, Y and perhaps Z. Only a spacing in millimetres is converted."""
    unit_length = 1.0
    if image.unit == "mm":
        unit_length = millimetres(unit) or 1.0
    steps = zip("XYZ", reversed(image.spacing or ()), strict=False)
    return {axis: float(f"{step / unit_length:.9g}") for axis, step in steps}


def _tags_in_unit(image: Image, unit: str) -> dict[str, Any]:
    steps = _steps_in_unit(image, unit)
    code = RESUNIT.CENTIMETER if unit == "cm" else RESUNIT.NONE
    return {"resolution": (1 / steps["X"], 1 / steps["Y"]), "resolutionunit": code}


def _copy_tags(tags: Resolution | None) -> dict[str, Any]:
    if tags is None:
        return {}
    return {"resolution": (tags.x, tags.y), "resolutionunit": tags.unit}
