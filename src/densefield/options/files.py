"""TOML files of settings, as people type them, and their checking against a dataclass."""

import tomllib
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

SETTINGS_FILE = "settings.toml"

_Settings = TypeVar("_Settings")
# Paths, titles and regular expressions mean something else in lower case.
_CASE_SENSITIVE = ("encoder_weights", "init", "dense", "predictions", "name", "methods", "subject")


def read_toml(path: Path) -> dict[str, Any]:
    """Read options named as in Python or as on the command line, in any letter case, from a file or `tune`'s folder."""
    if path.is_dir():
        path = path / SETTINGS_FILE
    try:
        return _standardized(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f'{path} is not valid TOML: {error}. Write lines like name = 1.5 or name = "text".') from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def check_names(given: Mapping[str, Any], *kinds: type, what: str = "setting") -> None:
    """Refuse a name that is no field of these dataclasses, and suggest those that are close."""
    known: list[str] = []
    for kind in kinds:
        known += [field.name for field in fields(kind)]
    unknown = sorted(given.keys() - known)
    if not unknown:
        return
    close = get_close_matches(unknown[0], known)
    if close:
        advice = f"Did you mean {' or '.join(close)}?"
    else:
        advice = f"The settings are {', '.join(known)}."
    raise ValueError(f"There is no {what} {unknown[0]!r}. {advice}")


def validated(adapter: TypeAdapter[_Settings], options: Mapping[str, Any]) -> _Settings:
    """Build the settings, and turn pydantic's first complaint into a sentence."""
    try:
        return adapter.validate_python(options)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise first["ctx"]["error"] from None
        if first["type"] == "value_error":
            raise ValueError(f"{first['loc'][0]}: {first['ctx']['error']}") from None
        raise ValueError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None


def _standardized(value: Any, name: str = "") -> Any:
    """The value of the option `name`, with its names and choices spelled as Python has them."""
    if isinstance(value, dict):
        table = {}
        for typed_name, item in value.items():
            key = typed_name.strip().lower().lstrip("-").replace("-", "_")
            if key in table:
                raise ValueError(f"{key} is set twice. Keep one.")
            table[key] = _standardized(item, key)
        return table
    if isinstance(value, list):
        return [_standardized(item, name) for item in value]
    if isinstance(value, str) and name not in _CASE_SENSITIVE:
        return value.strip().lower()
    return value
