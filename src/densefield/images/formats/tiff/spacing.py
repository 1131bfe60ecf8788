"""Find a TIFF's voxel size, and tell a calibration from a printer's dots per inch."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tifffile import RESUNIT, TiffFile, TiffPage

from densefield.images.guards import decoding
from densefield.images.units import INCH, Steps, millimetres, spacing_from

_TAG_UNITS = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
_USUAL_DPI = (72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200, 2400)


def read_spacing(
    tiff: TiffFile, page: TiffPage, axes: dict[str, int], path: Path
) -> tuple[tuple[float, ...] | None, str | None]:
    """Return the spacing, slowest axis first, and its unit."""
    with decoding(path):
        steps = _ome_steps(tiff.ome_metadata) if tiff.ome_metadata else _tag_steps(tiff, page)
    if "T" in axes:
        steps = {axis: step for axis, step in steps.items() if axis != "Z"}
    advice = "Set all of them, for example in ImageJ's Image > Properties, and save it again."
    return spacing_from(steps, "ZYX" if set(axes) & set("ZTIQ") else "YX", path, advice=advice)


def description(tiff: TiffFile) -> dict[str, Any]:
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
    described = description(tiff)
    tag_unit = _TAG_UNITS.get(page.tags.valueof("ResolutionUnit", RESUNIT.INCH), "")
    unit = str(described.get("unit", tag_unit))
    steps = {}
    for axis, axis_unit in (("X", unit), ("Y", str(described.get("yunit", unit)))):
        pixels, length = page.tags.valueof(f"{axis}Resolution", (1, 1))[:2]
        if not pixels or not length or _is_print_setting(pixels / length, axis_unit, is_named="unit" in described):
            return {}
        steps[axis] = (length / pixels, axis_unit)
    # ImageJ leaves out a spacing of 1. Slices that it took for channels or frames never had one.
    has_slices = "slices" in described or not described.keys() & {"channels", "frames"}
    depth = described.get("spacing", 1 if tiff.is_imagej and has_slices else None)
    if isinstance(depth, int | float):
        steps["Z"] = (abs(depth), str(described.get("zunit", unit)))
    return steps


def _is_print_setting(resolution: float, unit: str, *, is_named: bool) -> bool:
    length = millimetres(unit)
    if length == INCH:
        return resolution <= max(_USUAL_DPI)
    if is_named or length not in (None, 10.0):
        return False
    if length is None:
        return resolution in _USUAL_DPI
    return resolution == 1 or any(math.isclose(resolution * 2.54, dpi, rel_tol=0.005) for dpi in _USUAL_DPI)
