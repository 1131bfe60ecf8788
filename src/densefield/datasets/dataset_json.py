"""Read dataset.json, which names a data set's channels and labels and may list its cases."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from densefield.images.label_codes import as_code, members_of, region_code

DESCRIPTION_FILE = "dataset.json"
_LONGEST_EXCERPT = 120


@dataclass(frozen=True)
class DatasetJson:
    """What a dataset.json says. `entries` is the whole file, with its keys in lower case."""

    path: Path
    channel_names: tuple[str, ...]
    label_names: dict[int, str]
    ignore_label: int | None
    regions: dict[int, str]
    entries: dict[str, Any]

    @property
    def is_nnunet(self) -> bool:
        return "channel_names" in self.entries


def read_description(folder: Path) -> DatasetJson:
    """Read a folder's dataset.json, the Decathlon's or nnU-Net's. Without one, the description is empty."""
    path = folder / DESCRIPTION_FILE
    entries = {}
    if path.exists():
        entries = _read_json(path)

    is_nnunet = "channel_names" in entries
    key = "channel_names" if is_nnunet else "modality"
    channel_names = _numbered_names(entries.get(key), key, path, example='{"0": "CT"}')
    if list(channel_names) != list(range(len(channel_names))):
        raise ValueError(
            f'{path}: "{key}" numbers its channels {list(channel_names)}. Number them from 0 without gaps.'
        )

    labels = _labels_by_value(entries.get("labels"))
    label_names = _numbered_names(labels, "labels", path, example='{"0": "background", "1": "liver"}')
    ignore_label = None
    if is_nnunet:
        ignore_label = min((value for value, name in label_names.items() if name == "ignore"), default=None)
    regions = _regions(entries.get("labels"), path)
    # The smallest region that holds a label names it, unless it has a name of its own.
    for code in sorted(regions, key=lambda code: len(members_of(code))):
        for label in members_of(code):
            label_names.setdefault(label, f"{regions[code]} (label {label})")
    label_names = dict(sorted(label_names.items()))
    return DatasetJson(path, tuple(channel_names.values()), label_names, ignore_label, regions, entries)


def nnunet_cases(description: DatasetJson) -> dict[str, Any]:
    """Return the object under nnU-Net's key "dataset", whose own keys name cases and so keep their letter case."""
    if not isinstance(description.entries.get("dataset"), dict):
        return {}
    entries = json.loads(description.path.read_bytes())
    names = next(value for key, value in entries.items() if key.strip().lower() == "dataset")
    return {name: description.entries["dataset"][name.strip().lower()] for name in names}


def excerpt(value: Any) -> str:
    """Return the start of a JSON value, for a message."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > _LONGEST_EXCERPT:
        return text[:_LONGEST_EXCERPT] + "..."
    return text


def _read_json(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes(), object_pairs_hook=_with_lower_case_keys)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Correct it there.") from error
    if not isinstance(entries, dict):
        raise ValueError(f'{path} must hold one JSON object with "modality", "labels" and "training".')
    return entries


def _with_lower_case_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if name in entries and entries[name] != value:
            raise ValueError(f'the key "{key}" occurs twice in one object, with different values')
        entries[name] = value
    return entries


def _labels_by_value(labels: Any) -> Any:
    """Turn nnU-Net 2's `{name: value}` into the Decathlon's `{value: name}`. Anything else is returned as it is."""
    if not isinstance(labels, dict) or all(_is_label_value(key) for key in labels):
        return labels
    names = {}
    for name, value in labels.items():
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        # A name with several values is a region, which is no label of its own.
        if not isinstance(value, list):
            names[str(value)] = name
    return names


def _regions(labels: Any, path: Path) -> dict[int, str]:
    """Return nnU-Net's regions by their codes. Once one name has several values, every name is a region."""
    if not isinstance(labels, dict) or not any(isinstance(value, list) and len(value) > 1 for value in labels.values()):
        return {}
    regions = {}
    for name, value in labels.items():
        members = value if isinstance(value, list) else [value]
        try:
            code = region_code([as_code(member) for member in members])
        except ValueError as error:
            raise ValueError(f'{path}: "{name}" under "labels" is {excerpt(value)}: {error}') from error
        if name not in ("background", "ignore") and code != 0:
            regions[code] = name
    return regions


def _is_label_value(text: str) -> bool:
    try:
        as_code(text)
    except ValueError:
        return False
    return True


def _numbered_names(entries: Any, key: str, path: Path, *, example: str) -> dict[int, str]:
    """Check an object that gives each number a name, and return it sorted by number."""
    if entries is None:
        return {}
    if isinstance(entries, dict):
        names = {}
        for number, name in entries.items():
            if _is_label_value(number) and isinstance(name, str):
                names[as_code(number)] = name.strip()
        if len(names) == len(entries):
            return dict(sorted(names.items()))
    raise ValueError(
        f'{path}: "{key}" is {excerpt(entries)}, but it must give each number one name. Write it like {example}.'
    )
