"""dataset.json, which names a data set's channels and labels and may list its cases."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DESCRIPTION_FILE = "dataset.json"


@dataclass(frozen=True)
class Description:
    """What a dataset.json says. `entries` is all of it, under lower-case keys."""

    path: Path
    channel_names: tuple[str, ...]
    label_names: dict[int, str]
    entries: dict[str, Any]


def read_description(folder: Path) -> Description:
    """Read a folder's dataset.json. Without one, the description is empty."""
    path = folder / DESCRIPTION_FILE
    description = _read_json(path) if path.exists() else {}
    channel_names = _numbered_names(description, "modality", path, example='{"0": "CT"}')
    if list(channel_names) != list(range(len(channel_names))):
        raise ValueError(
            f'{path}: "modality" numbers its channels {list(channel_names)}. Number them from 0 without gaps.'
        )
    label_names = _numbered_names(description, "labels", path, example='{"0": "background", "1": "liver"}')
    return Description(path, tuple(channel_names.values()), label_names, description)


def excerpt(value: Any) -> str:
    """The start of a JSON value, for a message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else text[:120] + "..."


def _read_json(path: Path) -> dict[str, Any]:
    try:
        description = json.loads(path.read_bytes(), object_pairs_hook=_with_plain_keys)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Correct it there.") from error
    if not isinstance(description, dict):
        raise ValueError(f'{path} must hold one JSON object with "modality", "labels" and "training".')
    return description


def _with_plain_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if name in plain and plain[name] != value:
            raise ValueError(f'the key "{key}" occurs twice in one object, with different values')
        plain[name] = value
    return plain


def _numbered_names(description: dict[str, Any], key: str, path: Path, *, example: str) -> dict[int, str]:
    entries = description.get(key)
    if entries is None:
        return {}
    if isinstance(entries, dict) and all(
        number.removeprefix("-").isdecimal() and isinstance(name, str) for number, name in entries.items()
    ):
        names = {int(number): name.strip() for number, name in entries.items()}
        if len(names) == len(entries):
            return dict(sorted(names.items()))
    raise ValueError(
        f'{path}: "{key}" is {excerpt(entries)}, but it must give each number one name. Write it like {example}.'
    )
