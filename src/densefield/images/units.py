"""Units of length as files spell them, and a spacing from the steps that a file states."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

INCH = 25.4
PIXELS = ("pixel", "pixels", "px", "voxel", "voxels")
_MILLIMETRES = {
    spelling: millimetres
    for millimetres, spellings in {
        1e-9: "pm picometer picometre",
        1e-7: "å \\u00c5 \\u212b angstrom",
        1e-6: "nm nanometer nanometre",
        1e-3: "um µm μm \\u00b5m \\u03bcm micron micrometer micrometre",
        1.0: "mm millimeter millimetre",
        10.0: "cm centimeter centimetre",
        INCH: "in inch inches",
        100.0: "dm decimeter decimetre",
        1e3: "m meter metre",
        1e6: "km kilometer kilometre",
    }.items()
    for spelling in spellings.split()
}
_WRITTEN_UNITS = {_MILLIMETRES[unit]: unit for unit in ("m", "cm", "mm", "um", "nm", "angstrom")}

# Along each axis that states one: the step, and the name of its unit.
Steps = Mapping[str, tuple[float, str]]


def millimetres(unit: str) -> float | None:
    unit = unit.strip().lower()
    return _MILLIMETRES.get(unit) or _MILLIMETRES.get(unit.removesuffix("s"))


def millimetres_or_one(unit: str | None) -> float:
    """Lengths with no unit are left as they are."""
    return millimetres(unit or "") or 1.0


def length_unit(name: str, path: Path) -> str | None:
    """One spelling for each unit, or None for none."""
    word = name.strip(" .").lower().removesuffix("s")
    if not name.strip(" ?") or word in ("unknown", "none", *PIXELS):
        return None
    if not (unit := _WRITTEN_UNITS.get(millimetres(word) or 0)) or name == "ms":
        raise ValueError(
            f"{path} measures its voxels in {name!r}, but one of {', '.join(_WRITTEN_UNITS.values())} was expected. "
            "Correct the unit in the header."
        )
    return unit


def shortest_decimal(step: float) -> float:
    """The shortest decimal that is the same in single precision, as files store it, so that 0.9 stays 0.9."""
    return float(str(np.float32(step)))


def spacing_from(steps: Steps, axes: str, path: Path, *, advice: str) -> tuple[tuple[float, ...] | None, str | None]:
    """Return the spacing along `axes`, and its unit. Steps of 1 with no unit are what files say for no calibration."""
    known = [steps[axis] for axis in axes if axis in steps and 0 < steps[axis][0] < math.inf]
    scales = [millimetres(unit) for _, unit in known]
    if not any(scales) and all(step == 1 for step, _ in known):
        return None, None
    if len(known) < len(axes) or any(scales) != all(scales):
        warnings.warn(
            f"{path} states a voxel size along only some of its axes, so it is read as having none. {advice}",
            stacklevel=2,
        )
        return None, None
    spacing = [shortest_decimal(step * (scale or 1)) for (step, _), scale in zip(known, scales, strict=True)]
    return tuple(spacing), "mm" if all(scales) else None
