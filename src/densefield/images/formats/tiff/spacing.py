"""Find a TIFF's voxel size, and tell a calibration from a printer's dots per inch."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import RESUNIT, TiffFile, TiffPage

from densefield.images.formats.tiff.series import SOFTWARE
from densefield.images.guards import decoding, without_warnings
from densefield.images.image import Image, Resolution, unoriented_header
from densefield.images.units import INCH, Steps, millimetres, spacing_from

_TAG_UNITS = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
_USUAL_DPI = (72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200, 2400)
# What tifffile and ITK write for no calibration: a pixel an inch, and a pixel a millimetre.
_DEFAULT_DPI = (1, INCH)
_COARSEST_PRINT = 60  # dpi
_ITK = "InsightToolkit"


def read_spacing(tiff: TiffFile, page: TiffPage, axes: str, path: Path) -> tuple[tuple[float, ...] | None, str | None]:
    """Return the spacing, slowest axis first, and its unit."""
    with decoding(path):
        steps = _ome_steps(tiff.ome_metadata) if tiff.ome_metadata else _tag_steps(tiff, page)
    if "T" in axes:
        steps = {axis: step for axis, step in steps.items() if axis != "Z"}
    advice = "Set all of them, for example in ImageJ's Image > Properties, and save it again."
    return spacing_from(steps, "ZYX" if set(axes) & set("ZTIQ") else "YX", path, advice=advice)


def read_stack_spacing(path: Path) -> tuple[float, ...] | None:
    """The spacing of the volume that this file is one slice of, if it states the distance between slices."""
    with decoding(path), TiffFile(path) as tiff:
        # ImageJ writes `spacing` only for stacks, so in a single slice its absence does not mean 1.
        if "spacing" not in _description(tiff) and "PhysicalSizeZ=" not in (tiff.ome_metadata or ""):
            return None
        with without_warnings():  # the caller warns once for all slices
            return read_spacing(tiff, tiff.pages.first, "ZYX", path)[0]


def read_resolution(page: TiffPage) -> Resolution | None:
    """None if the tags are unusable. Where they are missing, they are those that ITK assumes."""
    x, y = (tuple(page.tags.valueof(f"{axis}Resolution", (1, 1))[:2]) for axis in "XY")
    unit = page.tags.valueof("ResolutionUnit", RESUNIT.NONE)
    return Resolution(x, y, int(unit) if unit in _TAG_UNITS else RESUNIT.NONE) if min(*x, *y) > 0 else None


def _description(tiff: TiffFile) -> dict[str, Any]:
    """The fields of ImageJ's description, or of tifffile's."""
    return tiff.imagej_metadata or next(iter(tiff.shaped_metadata or ()), {})


def _ome_steps(xml: str) -> Steps:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    stated = {} if pixels is None else pixels.attrib
    return {
        axis: (float(stated[f"PhysicalSize{axis}"]), stated.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "ZYX"
        if f"PhysicalSize{axis}" in stated
    }


def _tag_steps(tiff: TiffFile, page: TiffPage) -> Steps:
    """ImageJ keeps x and y in the resolution tags, and z and the unit in its description. Others copy it."""
    described = _description(tiff)
    tag_unit = _TAG_UNITS.get(page.tags.valueof("ResolutionUnit", RESUNIT.INCH), "")
    unit = str(described.get("unit", tag_unit))
    if not (tags := read_resolution(page)):
        return {}
    resolutions = [pixels / length for pixels, length in (tags.x, tags.y)]
    if page.software == SOFTWARE:  # which also passes on tags that are no calibration, but then names no unit
        if "unit" not in described:
            return {}
    elif _is_print_setting(resolutions, unit, page.software, is_named="unit" in described):
        return {}
    steps = {"X": (1 / resolutions[0], unit), "Y": (1 / resolutions[1], str(described.get("yunit", unit)))}
    # ImageJ leaves out a spacing of 1. Slices that it took for channels or frames never had one.
    has_slices = "slices" in described or not described.keys() & {"channels", "frames"}
    depth = described.get("spacing", 1 if tiff.is_imagej and has_slices else None)
    if isinstance(depth, int | float):
        steps["Z"] = (abs(depth), str(described.get("zunit", unit)))
    return steps


def _is_print_setting(resolutions: list[float], unit: str, software: str, *, is_named: bool) -> bool:
    length = millimetres(unit)
    if length == INCH:
        return max(resolutions) <= max(_USUAL_DPI) and not _is_measured(resolutions, software)
    if is_named or length not in (None, 10.0):
        return False
    if length is None:
        return all(resolution in _USUAL_DPI for resolution in resolutions)
    return all(resolution == 1 or _is_among(resolution * 2.54, _USUAL_DPI) for resolution in resolutions)


def _is_measured(dpi: list[float], software: str) -> bool:
    """Photo editors leave any dpi behind, and scanners unequal whole ones, so being unusual is not enough."""
    if all(_is_among(one, (*_USUAL_DPI, *_DEFAULT_DPI)) for one in dpi):
        return False
    if software == _ITK:  # which states every spacing in inches
        return True
    is_whole = all(math.isclose(one, round(one), abs_tol=0.02) for one in dpi)
    return not is_whole and (max(dpi) < _COARSEST_PRINT or not math.isclose(*dpi, rel_tol=0.01))


def _is_among(dpi: float, usual: tuple[float, ...]) -> bool:
    return any(math.isclose(dpi, one, rel_tol=0.005) for one in usual)


_DESCRIBED_UNITS = ("nm", "micron", "mm", "cm", "inch", "meter")  # the description is ASCII
_MICROSCOPIC_MILLIMETRES = 0.1
_FINEST_IN_TAGS = 1e-8  # mm; the pixels in a centimetre must fit in 32 bits

Fields = dict[str, Any]


def imagej_calibration(image: Image) -> tuple[Fields, Fields]:
    """The fields of the description, and tifffile's options for the tags."""
    source = unoriented_header(image).tiff_resolution
    if image.spacing is None:
        return {}, _as_options(source)
    if source and (unit := _unit_of(source, image)):
        options = _as_options(source)
    else:
        is_for_itk = _fits_centimetres(image) and not (source and source.unit == RESUNIT.NONE)
        unit = "cm" if is_for_itk else _handy_unit(image)
        options = _options_in(unit, image)
    depth = _steps(image, unit).get("Z")
    return {"unit": unit} | ({"spacing": depth} if depth else {}), options


def ome_calibration(image: Image) -> tuple[Fields, Fields]:
    """The attributes of the pixels, and tifffile's options for the tags."""
    source, unit = unoriented_header(image).tiff_resolution, _handy_unit(image)
    fields: Fields = {}
    for axis, step in _steps(image, unit).items():
        fields |= {f"PhysicalSize{axis}": step, f"PhysicalSize{axis}Unit": unit.replace("micron", "µm")}
    return fields, _options_in("cm", image) if not source and _fits_centimetres(image) else _as_options(source)


def _unit_of(tags: Resolution, image: Image) -> str | None:
    """The unit in which the tags give the image's pixel size, if there is one."""
    stated = [length / pixels for pixels, length in (tags.x, tags.y)]
    for unit in _DESCRIBED_UNITS if image.unit == "mm" else (_handy_unit(image),):
        if np.allclose(list(_steps(image, unit).values())[:2], stated, rtol=1e-6, atol=0):
            return unit
    return None


def _handy_unit(image: Image) -> str:
    is_microscopic = image.unit == "mm" and image.spacing and min(image.spacing) < _MICROSCOPIC_MILLIMETRES
    return "micron" if is_microscopic else image.unit or "pixel"


def _fits_centimetres(image: Image) -> bool:
    return image.unit == "mm" and min(image.spacing or (0,)) >= _FINEST_IN_TAGS


def _steps(image: Image, unit: str) -> dict[str, float]:
    length = (millimetres(unit) if image.unit == "mm" else None) or 1.0
    return {axis: float(f"{step / length:.9g}") for axis, step in zip("XYZ", (image.spacing or ())[::-1], strict=False)}


def _options_in(unit: str, image: Image) -> Fields:
    steps = _steps(image, unit)
    code = RESUNIT.CENTIMETER if unit == "cm" else RESUNIT.NONE
    return {"resolution": (1 / steps["X"], 1 / steps["Y"]), "resolutionunit": code}


def _as_options(tags: Resolution | None) -> Fields:
    return {"resolution": (tags.x, tags.y), "resolutionunit": tags.unit} if tags else {}
