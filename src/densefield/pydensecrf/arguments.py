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
        raise ValueError(f"{name} has shape {array.shape}; expected {axes} {'axis' if axes == 1 else 'axes'}.")
    return array


def as_float32(name: str, values: ArrayLike, axes: int | None = None) -> np.ndarray:
    """Perhaps the caller's own memory. What is too large becomes infinite, for a later check to find."""
    with np.errstate(over="ignore"):
        return as_real(name, values, axes).astype(np.float32, copy=False)


def check_finite(name: str, array: np.ndarray) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinite values; replace them, for example with np.nan_to_num.")


def as_count(name: str, value: Any, least: int = 1) -> int:
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "buif" or not (number >= least and float(number).is_integer()):
        raise ValueError(f"{name} is {value!r}; expected a whole number, {least} or more.")
    return int(number)


def as_constant(name: str, value: int, kind: type[_Constant]) -> _Constant:
    if value not in list(kind):
        raise ValueError(f"{name} is {value!r}; choose one of densecrf's {', '.join(kind.__members__)}.")
    return kind(value)


def as_sigmas(name: str, value: ArrayLike, count: int, *, forgive: str = "") -> np.ndarray:
    """`count` sigmas, from that many or from one number.

    pydensecrf passes over "too many" in some calls and "too few" in others. Scripts that do so keep their result.
    """
    sigmas = as_real(name, value)
    if sigmas.ndim > 1 or not (sigmas > 0).all():
        raise ValueError(f"{name} is {value!r}; expected a number above zero, or {count} of them.")
    if sigmas.ndim == 0 or len(sigmas) == count:
        return np.broadcast_to(sigmas, count)
    mistake = "too many" if len(sigmas) > count else "too few"
    message = f"{name} is {value!r}, which is {mistake} sigmas; expected a plain number, or {count} of them."
    if mistake != forgive:
        raise ValueError(message)
    outcome = "are ignored" if len(sigmas) > count else "are taken as 1"
    warnings.warn(f"{message} The rest {outcome}, as in pydensecrf.", stacklevel=3)
    return np.append(sigmas, np.ones(count))[:count]
