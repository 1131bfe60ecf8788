"""Reads the numbers and arrays that scripts hand over, in any real dtype and memory layout."""

import warnings
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

_Constant = TypeVar("_Constant", bound=IntEnum)


def as_real(name: str, values: ArrayLike, axes: int | None = None) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "buif":
        raise ValueError(f"{name} is a {type(values).__name__} of dtype {array.dtype}; expected real numbers.")
    if array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}; expected no empty axis.")
    if axes is not None and array.ndim != axes:
        noun = "axis" if axes == 1 else "axes"
        raise ValueError(f"{name} has shape {array.shape}; expected {axes} {noun}.")
    return array


def as_float32(name: str, values: ArrayLike, axes: int | None = None) -> np.ndarray:
    """The values in float32, perhaps in the caller's memory. Huge ones become infinite, for a later check to find."""
    with np.errstate(over="ignore"):
        return as_real(name, values, axes).astype(np.float32, copy=False)


def as_batch_of_one(array: np.ndarray) -> np.ndarray:
    """A (rows, *points) array as the engine's (1, rows, N), copied only if the kernels could not take it."""
    # Numba would compile them again for an array that is read-only.
    if array.dtype != np.float32 or not array.flags.carray:
        array = np.array(array, np.float32, order="C")
    return array.reshape(1, len(array), -1)


def check_finite(name: str, array: np.ndarray) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinite values; replace them, for example with np.nan_to_num.")


def as_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, int) and value >= least:
        return int(value)
    number = np.asarray(value)
    is_whole = number.ndim == 0 and number.dtype.kind in "buif" and float(number).is_integer()
    if not is_whole or number < least:
        raise ValueError(f"{name} is {value!r}; expected a whole number, {least} or more.")
    return int(number)


def as_constant(name: str, value: int, kind: type[_Constant]) -> _Constant:
    if value not in kind.__members__.values():
        raise ValueError(f"{name} is {value!r}; choose one of densecrf's {', '.join(kind.__members__)}.")
    return kind(value)


def as_sigmas(name: str, value: ArrayLike, count: int, *, forgive: str = "") -> np.ndarray:
    """`count` sigmas, from that many or from one number.

    pydensecrf passes over "too many" in some calls and "too few" in others. `forgive` names the mistake that gets only
    a warning, so that such scripts keep their result.
    """
    if isinstance(value, int | float) and value > 0:
        return np.full(count, value)
    sigmas = as_real(name, value)
    if sigmas.ndim > 1 or not (sigmas > 0).all():
        raise ValueError(f"{name} is {value!r}; expected a number above zero, or {count} of them.")
    if sigmas.ndim == 0 or len(sigmas) == count:
        return np.full(count, sigmas)
    if len(sigmas) > count:
        mistake = "too many"
        outcome = "are ignored"
    else:
        mistake = "too few"
        outcome = "are taken as 1"
    message = f"{name} is {value!r}, which is {mistake} sigmas; expected a plain number, or {count} of them."
    if mistake != forgive:
        raise ValueError(message)
    warnings.warn(f"{message} The rest {outcome}, as in pydensecrf.", stacklevel=3)
    return np.append(sigmas, np.ones(count))[:count]
