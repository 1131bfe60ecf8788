"""State a spacing so that ImageJ, which reads the description, and ITK, which reads only the tags, both find it.

ITK knows no unit but inches and centimetres, and takes any other pixel for 1 mm. An output must be misread in the same
way as its source, or it would not overlay it.
"""

from typing import Any

import numpy as np
from tifffile import RESUNIT

from densefield.images.image import Image, Resolution, unoriented_header
from densefield.images.units import millimetres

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
