"""A method as users type it, such as `posterior+iterations=5`, or as a table of options."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, get_args

from densefield.options.network import ENCODERS, TIMM
from densefield.training.options import CRFKind
from densefield.training.settings import TrainingSettings

Method = str | Mapping[str, Any]

PAPER_METHODS = ("cnn", "postproc", "spatial", "intensity", "posterior")
_RIVALS = ("postproc", "reseeded", "largest-component")
_WORDS: dict[str, dict[str, Any]] = {
    **{kind: {"crf": kind} for kind in get_args(CRFKind)},
    **{rival: {"crf": rival} for rival in _RIVALS},
    **{encoder: {"encoder": encoder} for encoder in ENCODERS},
    "cnn": {"crf": "none"},
    "fcn8": {"decoder": "fcn8"},
}
_SWITCHES = tuple(field.name for field in fields(TrainingSettings) if isinstance(field.default, bool))
_BEFORE_A_WORD = r"\s*(?=[a-zA-Z]|$)"


def read_methods(methods: Method | Iterable[Method]) -> list[dict[str, Any]]:
    """Each as options of `train`, where `crf` may also name a rival, with any `name` and `predictions`."""
    tables: list[dict[str, Any]] = []
    for method in [methods] if isinstance(methods, str | Mapping) or not isinstance(methods, Iterable) else methods:
        if isinstance(method, Mapping):
            tables.append(_from_table(dict(method)))
        elif isinstance(method, str):
            # A comma before a digit goes on with a list of numbers.
            for text in filter(None, re.split(f"[,;]{_BEFORE_A_WORD}", method.strip())):
                is_one = _plain(text) in _WORDS or re.search("(name|weights) *=", text, re.IGNORECASE)
                words = [text] if is_one else re.sub(r"\s*([+=,])\s*", r"\1", text).split()
                tables += map(_from_text, words)
        else:
            raise ValueError(f"methods holds {method!r}; expected names such as 'posterior', or tables of options.")
    return tables


def _from_table(table: dict[str, Any]) -> dict[str, Any]:
    if isinstance(kind := table.get("crf"), str):
        table["crf"] = _WORDS.get(_plain(kind), {}).get("crf", kind)
    return table


def _from_text(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for part in re.split(rf"\+(?:--)?{_BEFORE_A_WORD}", text):
        for name, value in _from_part(part.strip(), text).items():
            if options.get(name) == "none" and name == "crf":  # as in cnn+posterior
                options[name] = value
            if options.setdefault(name, value) != value:
                raise ValueError(f"The method {text!r} sets {name} twice. For two arms, part them with a space.")
    return _from_table(options)


def _from_part(part: str, text: str) -> dict[str, Any]:
    name, is_set, value = part.partition("=")
    name = name.strip().lower().replace("-", "_")
    if is_set:
        values = [one.strip() for one in value.split(",")]
        return {name: value.strip() if name in ("name", "encoder_weights") else _typed(values)}
    if part.lower().startswith(TIMM):
        return {"encoder": part.lower()}
    if name.removeprefix("no_") in _SWITCHES:
        return {name.removeprefix("no_"): not name.startswith("no_")}
    if _plain(part) in _WORDS:
        return _WORDS[_plain(part)]
    close = get_close_matches(part.lower(), [*_WORDS, *_SWITCHES], n=1)
    raise ValueError(
        f"There is no method {part!r}{f' (in {text!r})' * (part != text)}. "
        + (f"Did you mean {close[0]}? " if close else "")
        + f"Choose from {', '.join(PAPER_METHODS)}, e1 to e5, d1 to d4 and the encoders, and add options of train "
        "with +, as in posterior+learn-sigmas or resnet50+intensity+iterations=10."
    )


def _plain(word: str) -> str:
    """The papers' spellings, such as Posterior-CRF and FL-CRF-e-1, mean the same."""
    word = re.sub(r"^fl-(crf-)?|-(crf|cnn)$", "", re.sub(r"[\s_]+", "-", word.strip().lower()))
    return word if word in _WORDS else word.replace("-", "")


def _typed(values: list[str]) -> Any:
    """Checking the settings turns text into numbers and truth values."""
    lowered = [value.lower() for value in values]
    return lowered if len(lowered) > 1 else lowered[0]
