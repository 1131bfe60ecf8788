"""What every group of options shares. It imports no torch, because the command line's help is made from them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args, get_origin, get_type_hints

Loss = Literal["foreground-dice+ce", "dice+ce", "dice", "ce"]
Augmentation = Literal["standard", "posterior-crf", "none"]
# Text comes first, or the command line would round 0.25 to a whole number.
Label = str | int | float

_RULES = {
    "positive": (lambda number: 0 < number < math.inf, "a finite number above zero"),
    "not negative": (lambda number: 0 <= number < 2**63, "zero or more"),
    "share": (lambda number: 0 <= number < 1, "a share from 0 up to, but not including, 1"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks its fields by their annotations. A number must be above zero, unless `_RANGES` says otherwise."""

    _RANGES: ClassVar[dict[str, str]] = {}

    def __post_init__(self) -> None:
        ranges = {name: rule for base in type(self).__mro__ for name, rule in vars(base).get("_RANGES", {}).items()}
        hints = get_type_hints(type(self))
        for name, value in self.with_tuples(vars(self)).items():
            hint = hints[name]
            if hint in (Label | None, tuple[Label, ...] | None):  # labels, which their reader checks
                object.__setattr__(
                    self, name, tuple(map(_as_typed, value)) if isinstance(value, tuple) else _as_typed(value)
                )
                continue
            object.__setattr__(self, name, value)
            if value is None and type(None) in get_args(hint):
                continue
            if choices := _choices(hint):
                if value not in choices:
                    raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(str, choices))}.")
                continue
            kind = next((kind for kind in (int, float) if kind in _members(hint)), None)
            holds, rule = _RULES[ranges.get(name, "positive")]
            if kind and isinstance(value, tuple) and not value:
                raise ValueError(f"{name} is empty. Give a number, or leave it out.")
            for item in (value if isinstance(value, tuple) else (value,)) if kind else ():
                if not isinstance(item, Integral if kind is int else Real):
                    raise ValueError(f"{name} is {item!r}; expected a {'whole ' * (kind is int)}number.")
                if not holds(item):
                    raise ValueError(f"{name} is {item!r}; expected {rule}.")

    @classmethod
    def with_tuples(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Where an option takes several numbers or names, a list or a single one will do."""
        result, hints = dict(values), get_type_hints(cls)
        for name, value in values.items():
            if any(get_origin(kind) is tuple for kind in get_args(hints.get(name))):
                result[name] = (
                    (value,) if isinstance(value, Real | str) else tuple(value) if type(value) is list else value
                )
        return result


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose one of {', '.join(map(repr, choices))}.")


def _as_typed(label: Any) -> Any:
    """A label means the same from the command line, where it is text, as from Python or a file."""
    for kind in (int, float) if isinstance(label, str) else ():
        with suppress(ValueError):
            return kind(label)
    return label


def _choices(hint: Any) -> tuple[Any, ...]:
    return next((get_args(kind) for kind in (hint, *get_args(hint)) if get_origin(kind) is Literal), ())


def _members(hint: Any) -> tuple[Any, ...]:
    """The types in `int`, `int | None` or `tuple[int, ...] | None`."""
    return (hint, *get_args(hint), *(inner for kind in get_args(hint) for inner in get_args(kind)))
