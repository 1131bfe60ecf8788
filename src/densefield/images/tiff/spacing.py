"""Find a TIFF's voxel size, and tell a calibration from a printer's dots per inch."""

import math
import warnings
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import RESUNIT, TiffFile, TiffPage

from densefield.images.guards import decoding

_INCH = 25.4
_MILLIMETRES = {
    spelling: millimetres
    for millimetres, spellings in {
        1e-9: "pm",
        1e-7: "å \\u00c5 \\u212b angstrom",
        1e-6: "nm nanometer nanometre",
        1e-3: "um µm μm \\u00b5m \\u03bcm micron micrometer micrometre",
        1.0: "mm millimeter millimetre",
        10.0: "cm centimeter centimetre",
        _INCH: "in inch inches",
        1e3: "m meter metre",
    }.items()
    for spelling in spellings.split()
}
_TAG_UNITS = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
_USUAL_DPI = (72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200, 2400)

# Along each axis that states one: the step, and the name of its unit.
_Steps = dict[str, tuple[float, str]]


def read_spacing(
    tiff: TiffFile, page: TiffPage, axes: dict[str, int], path: Path
) -> tuple[tuple[float, ...] | None, str | None]:
    """Return the spacing, slowest axis first, and its unit."""
    with decoding(path):
        steps = _ome_steps(tiff.ome_metadata) if tiff.ome_metadata else _tag_steps(tiff, page)
    steps = {axis: step for axis, step in steps.items() if 0 < step[0] < math.inf}
    if "T" in axes:
        steps.pop("Z", None)
    needed = "ZYX" if set(axes) & set("ZTIQ") else "YX"
    known = [steps[axis] for axis in needed if axis in steps]
    scales = [_millimetres(unit) for _, unit in known]
    if not any(scales) and all(step == 1 for step, _ in known):
        return None, None
    if len(known) < len(needed) or any(scales) != all(scales):
        warnings.warn(
            f"{path} states a voxel size along only some of its axes, so it is read as having none. "
            "Set all of them, for example in ImageJ's Image > Properties, and save it again.",
            stacklevel=2,
        )
        return None, None
    # Through the shortest decimal of a single-precision number, so that 0.9 stays 0.9.
    spacing = [float(str(np.float32(step * (scale or 1)))) for (step, _), scale in zip(known, scales, strict=True)]
    return tuple(spacing), "mm" if all(scales) else None


def _millimetres(unit: str) -> float | None:
    unit = unit.strip().lower()
    return _MILLIMETRES.get(unit) or _MILLIMETRES.get(unit.removesuffix("s"))


def _ome_steps(xml: str) -> _Steps:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    stated = {} if pixels is None else pixels.attrib
    return {
        axis: (float(stated[f"PhysicalSize{axis}"]), stated.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "ZYX"
        if f"PhysicalSize{axis}" in stated
    }


def _tag_steps(tiff: TiffFile, page: TiffPage) -> _Steps:
    """ImageJ keeps x and y in the resolution tags, and z and the unit in its description. Others copy it."""
    described: dict[str, Any] = tiff.imagej_metadata or next(iter(tiff.shaped_metadata or ()), {})
    tag_unit = _TAG_UNITS.get(page.tags.valueof("ResolutionUnit", RESUNIT.INCH), "")
    unit = str(described.get("unit", tag_unit))
    steps: _Steps = {}
    for axis, axis_unit in (("X", unit), ("Y", str(described.get("yunit", unit)))):
        pixels, length = page.tags.valueof(f"{axis}Resolution", (1, 1))[:2]
        if not pixels or not length or _is_print_setting(pixels / length, axis_unit, is_named="unit" in described):
            return {}
        steps[axis] = (length / pixels, axis_unit)
    depth = described.get("spacing", 1 if tiff.is_imagej else None)  # ImageJ leaves out a spacing of 1
    if isinstance(depth, int | float):
        steps["Z"] = (abs(depth), str(described.get("zunit", unit)))
    return steps


def _is_print_setting(resolution: float, unit: str, *, is_named: bool) -> bool:
    millimetres = _millimetres(unit)
    if millimetres == _INCH:
        return resolution <= max(_USUAL_DPI)
    if is_named or millimetres not in (None, 10.0):
        return False
    if millimetres is None:
        return resolution in _USUAL_DPI
    return resolution == 1 or any(math.isclose(resolution * 2.54, dpi, rel_tol=0.005) for dpi in _USUAL_DPI)
