"""Units of length as files spell them, and a spacing from the steps that a file states."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

INCH = 25.4
PIXELS = ("pixel", "pixels", "px", "voxel", "voxels")
# The spellings of each unit, by its length in millimetres.
_SPELLINGS = {
    1e-9: ("pm", "picometer", "picometre"),
    1e-7: ("å", "\\u00c5", "\\u212b", "angstrom"),
    1e-6: ("nm", "nanometer", "nanometre"),
    1e-3: ("um", "µm", "μm", "\\u00b5m", "\\u03bcm", "micron", "micrometer", "micrometre"),
    1.0: ("mm", "millimeter", "millimetre"),
    10.0: ("cm", "centimeter", "centimetre"),
    INCH: ("in", "inch", "inches"),
    100.0: ("dm", "decimeter", "decimetre"),
    1e3: ("m", "meter", "metre"),
    1e6: ("km", "kilometer", "kilometre"),
}
_WRITTEN_UNITS = ("m", "cm", "mm", "um", "nm", "angstrom")

Steps = Mapping[str, tuple[float, str]]
"""The step and the name of its unit, by the letter of each axis that states one."""


def millimetres(unit: str) -> float | None:
    """Return the length of `unit` in millimetres, or None if it is not a unit of length."""
    name = unit.strip().lower()
    for length, spellings in _SPELLINGS.items():
        if name in spellings or name.removesuffix("s") in spellings:
            return length
    return None


def millimetres_or_one(unit: str | None) -> float:
    """Return the factor that turns lengths into millimetres. Lengths with no unit are left as they are."""
    return millimetres(unit or "") or 1.0


def length_unit(name: str, path: Path) -> str | None:
    """Return the spelling that we write for the unit `name`, or None if `name` says that there is no unit."""
    singular = name.strip(" .").lower().removesuffix("s")
    if not name.strip(" ?") or singular in ("unknown", "none", *PIXELS):
        return None
    if name != "ms":  # milliseconds, not a plural of metres
        for unit in _WRITTEN_UNITS:
            if millimetres(unit) == millimetres(singular):
                return unit
    raise ValueError(
        f"{path} measures its voxels in {name!r}, but one of {', '.join(_WRITTEN_UNITS)} was expected. "
        "Correct the unit in the header."
    )


def shortest_decimal(step: float) -> float:
    """Return the shortest decimal that equals `step` in single precision, so that a stored 0.9 stays 0.9."""
    return float(str(np.float32(step)))


def are_proportional(spacing: tuple[float, ...], other: tuple[float, ...]) -> bool:
    """Tell whether two spacings could be one in different units, given that people round what they copy."""
    ratios = np.divide(spacing, other)
    return bool(np.allclose(ratios, ratios[0], rtol=0.01, atol=0))


def spacing_from(steps: Steps, axes: str, path: Path, *, advice: str) -> tuple[tuple[float, ...] | None, str | None]:
    """Return the spacing along `axes` and its unit. Either is None if the file does not state it."""
    valid_steps = [steps[axis] for axis in axes if axis in steps and 0 < steps[axis][0] < math.inf]
    lengths = [length for length, _ in valid_steps]
    scales = [millimetres(unit) for _, unit in valid_steps]
    has_unit = any(scales)
    # Steps of 1 with no unit are what files say when they were never calibrated.
    if not has_unit and all(length == 1 for length in lengths):
        return None, None
    if len(lengths) < len(axes) or (has_unit and not all(scales)):
        warnings.warn(
            f"{path} states a voxel size along only some of its axes, so it is read as having none. "
            f"{advice} Or give --voxel-size.",
            stacklevel=2,
        )
        return None, None
    spacing = tuple(shortest_decimal(length * (scale or 1)) for length, scale in zip(lengths, scales, strict=True))
    unit = "mm" if has_unit else None
    return spacing, unit
