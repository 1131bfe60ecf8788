"""The settings of a CRF's Gaussian kernels, and the checks on their numbers. This needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from densefield.options.base import check_choice
from densefield.options.crf import Reference

Numbers = float | Sequence[float]


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A Gaussian over position and, unless `reference` is None, over a reference map.

    Each number may also be a sequence: of one weight a class, one position sigma an axis, or one feature
    sigma a channel. Position sigmas are in the units of `spacing`, and feature sigmas in the map's own.
    """

    reference: Reference | None = None
    weight: Numbers = 1.0
    position_sigma: Numbers = 1.0
    feature_sigma: Numbers = 0.3

    def __post_init__(self) -> None:
        check_choice("reference", self.reference, (*get_args(Reference), None))
        for name in ("weight", "position_sigma", "feature_sigma"):
            numbers = as_numbers(name, getattr(self, name), positive=name != "weight")
            value = numbers[0] if len(numbers) == 1 else numbers
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class WideKernel(Kernel):
    """A Gaussian over position alone that `refine` runs on a lattice, whose cost does not grow with its sigma."""


def build_kernels(
    *,
    reference: Reference | None,
    appearance_weight: Numbers,
    position_sigma: Numbers,
    feature_sigma: Numbers,
    smoothness_weight: Numbers,
    smoothness_sigma: Numbers,
) -> list[Kernel]:
    """The usual CRF: an appearance kernel, unless `reference` is None, and then a smoothness kernel."""
    # Numbers are checked here where a message would otherwise give the kernel's name for them, not the option's.
    appearance = Kernel(
        reference=reference,
        weight=as_numbers("appearance_weight", appearance_weight, positive=False),
        position_sigma=position_sigma,
        feature_sigma=feature_sigma,
    )
    smoothness = Kernel(
        weight=as_numbers("smoothness_weight", smoothness_weight, positive=False),
        position_sigma=as_numbers("smoothness_sigma", smoothness_sigma, positive=True),
    )
    if reference is None:
        return [smoothness]
    return [appearance, smoothness]


def as_numbers(name: str, value: Numbers, *, positive: bool) -> tuple[float, ...]:
    """A number, or a sequence, array or tensor of them, as a checked tuple."""
    # Plain Python, as a tensor made here would break the graph under torch.compile.
    items: Any = value
    if hasattr(items, "tolist"):
        items = items.tolist()
    if not isinstance(items, Sequence):
        items = [items]
    try:
        numbers = tuple(float(item + 0) for item in items)  # the sum refuses text, which `float` would read
    except (TypeError, ValueError):
        numbers = ()
    lower_bound = 0 if positive else -math.inf
    if not numbers or not all(lower_bound < number < math.inf for number in numbers):
        expected = "a finite number above zero" if positive else "a finite number"
        raise ValueError(f"{name} is {value!r}; expected {expected}, or a sequence of them.")
    return numbers


def one_each(name: str, value: Numbers, count: int, each: str, *, positive: bool = True) -> tuple[float, ...]:
    """`value` as `count` numbers, where a single one serves for all."""
    numbers = as_numbers(name, value, positive=positive)
    if len(numbers) not in (1, count):
        raise ValueError(f"{name} has {len(numbers)} values; expected one, or one for each {each} ({count}).")
    return numbers * (count // len(numbers))
