"""What every group of options shares. It imports no torch, because the command line's help is made from them."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args, get_origin, get_type_hints

# Each has a function in networks/loss.py.
Loss = Literal["foreground-dice+ce", "dice+ce", "dice", "ce"]
Augmentation = Literal["standard", "posterior-crf", "none"]
Labelled = Literal["auto", "all", "slices"]
Precision = Literal["float32", "bf16", "fp16"]
# Text comes first, or the command line would round 0.25 to a whole number.
Label = str | int | float

MOST_MEMBERS = 100  # of an ensemble

_RULES = {
    "positive": (lambda number: 0 < number < math.inf, "a finite number above zero"),
    "not negative": (lambda number: 0 <= number < 2**63, "zero or more"),
    "share": (lambda number: 0 <= number < 1, "a share from 0 up to, but not including, 1"),
}

_type_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks its fields by their annotations. A number must be above zero, unless `_RANGES` names another rule."""

    _RANGES: ClassVar[dict[str, str]] = {}

    def __post_init__(self) -> None:
        hints = _type_hints(type(self))
        ranges: dict[str, str] = {}
        for base in type(self).__mro__:
            ranges |= vars(base).get("_RANGES", {})
        for name, value in self.with_tuples(vars(self)).items():
            hint = hints[name]
            if hint in (Label | None, tuple[Label, ...] | None):
                value = _parse_labels(value)  # whoever reads the label maps checks them
            else:
                _check_value(name, value, hint, ranges.get(name, "positive"))
            object.__setattr__(self, name, value)

    @classmethod
    def with_tuples(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Where an option takes several numbers or names, turn a list or a single one into a tuple."""
        hints = _type_hints(cls)
        result = dict(values)
        for name, value in values.items():
            takes_several = any(get_origin(member) is tuple for member in get_args(hints.get(name)))
            if takes_several and isinstance(value, Real | str):
                result[name] = (value,)
            elif takes_several and type(value) is list:
                result[name] = tuple(value)
        return result


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose one of {', '.join(map(repr, choices))}.")


def _check_value(name: str, value: Any, hint: Any, rule: str) -> None:
    if value is None and type(None) in get_args(hint):
        return
    for member in (hint, *get_args(hint)):
        if get_origin(member) is Literal:
            choices = get_args(member)
            if value not in choices:
                raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(str, choices))}.")
            return
    types = _types_in(hint)
    if int in types or float in types:
        _check_numbers(name, value, rule, are_whole=int in types)


def _check_numbers(name: str, value: Any, rule: str, *, are_whole: bool) -> None:
    numbers = value
    if not isinstance(value, tuple):
        numbers = (value,)
    if not numbers:
        raise ValueError(f"{name} is empty. Give a number, or leave it out.")
    is_in_range, expected = _RULES[rule]
    for number in numbers:
        if are_whole and not isinstance(number, Integral):
            raise ValueError(f"{name} is {number!r}; expected a whole number.")
        if not isinstance(number, Real):
            raise ValueError(f"{name} is {number!r}; expected a number.")
        if not is_in_range(number):
            raise ValueError(f"{name} is {number!r}; expected {expected}.")


def _types_in(hint: Any) -> list[Any]:
    """The annotation and its parts down to `int` in `tuple[int, ...] | None`. Nested tuples are not checked here."""
    types = [hint]
    for member in get_args(hint):
        types += [member, *get_args(member)]
    return types


def _parse_labels(value: Any) -> Any:
    """A label means the same from the command line, where it is text, as from Python or a file."""
    if isinstance(value, tuple):
        return tuple(_parse_labels(label) for label in value)
    if isinstance(value, str):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value)
    return value
