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
_CASE_SENSITIVE = ("encoder_weights", "name", "predictions", "methods")


def read_toml(path: Path) -> dict[str, Any]:
    """Options named as in Python or as on the command line, in any letter case. A folder is one of `tune`'s."""
    path = path / SETTINGS_FILE if path.is_dir() else path
    try:
        return _plain(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f'{path} is not valid TOML: {error}. Write lines like name = 1.5 or name = "text".') from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def check_names(given: Mapping[str, Any], *kinds: type, what: str = "setting") -> None:
    known = [field.name for kind in kinds for field in fields(kind)]
    if unknown := sorted(given.keys() - known):
        close = get_close_matches(unknown[0], known)
        advice = f"Did you mean {' or '.join(close)}?" if close else f"The settings are {', '.join(known)}."
        raise ValueError(f"There is no {what} {unknown[0]!r}. {advice}")


def validated(adapter: TypeAdapter[_Settings], options: Mapping[str, Any]) -> _Settings:
    """Pydantic's first complaint becomes a sentence."""
    try:
        return adapter.validate_python(options)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise first["ctx"]["error"] from None
        if first["type"] == "value_error":
            raise ValueError(f"{first['loc'][0]}: {first['ctx']['error']}") from None
        raise ValueError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None


def _plain(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        names = [key.strip().lower().lstrip("-").replace("-", "_") for key in value]
        if repeated := [key for key in names if names.count(key) > 1]:
            raise ValueError(f"{repeated[0]} is set twice. Keep one.")
        return {key: _plain(item, key) for key, item in zip(names, value.values(), strict=True)}
    if isinstance(value, list):
        return [_plain(item, name) for item in value]
    return value.strip().lower() if isinstance(value, str) and name not in _CASE_SENSITIVE else value
