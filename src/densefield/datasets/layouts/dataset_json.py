"""dataset.json, which names a data set's channels and labels and may list its cases."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Case, ChannelFiles, Dataset
from densefield.images.label_codes import as_code

DESCRIPTION_FILE = "dataset.json"


@dataclass(frozen=True)
class DatasetJson:
    """What a dataset.json says. `entries` is all of it, under lower-case keys."""

    path: Path
    channel_names: tuple[str, ...]
    label_names: dict[int, str]
    ignore_label: int | None
    entries: dict[str, Any]

    @property
    def is_nnunet(self) -> bool:
        return "channel_names" in self.entries

    def dataset(
        self, cases: Sequence[Case], tests: Sequence[Case], files: ChannelFiles, faults: Sequence[str], label_home: str
    ) -> Dataset:
        return Dataset(
            tuple(cases),
            self.channel_names,
            self.label_names,
            tuple(tests),
            files,
            ignore_label=self.ignore_label,
            faults=tuple(faults),
            label_home=label_home,
        )


def read_description(folder: Path) -> DatasetJson:
    """Read a folder's dataset.json, the Decathlon's or nnU-Net's. Without one, the description is empty."""
    path = folder / DESCRIPTION_FILE
    description = _read_json(path) if path.exists() else {}
    key = "channel_names" if "channel_names" in description else "modality"
    channel_names = _numbered_names(description.get(key), key, path, example='{"0": "CT"}')
    if list(channel_names) != list(range(len(channel_names))):
        raise ValueError(
            f'{path}: "{key}" numbers its channels {list(channel_names)}. Number them from 0 without gaps.'
        )
    labels = _by_value(description.get("labels"))
    label_names = _numbered_names(labels, "labels", path, example='{"0": "background", "1": "liver"}')
    ignored = next((value for value, name in label_names.items() if name == "ignore" and key == "channel_names"), None)
    return DatasetJson(path, tuple(channel_names.values()), label_names, ignored, description)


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


def _by_value(labels: Any) -> Any:
    """nnU-Net 2 gives each name its value, or the several values of a region, which is no label of its own."""
    if not isinstance(labels, dict) or all(map(_is_label, labels)):
        return labels
    values = {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in labels.items()
    }
    return {str(value): name for name, value in values.items() if not isinstance(value, list)}


def _is_label(text: str) -> bool:
    try:
        as_code(text)
    except ValueError:
        return False
    return True


def _numbered_names(entries: Any, key: str, path: Path, *, example: str) -> dict[int, str]:
    if entries is None:
        return {}
    if isinstance(entries, dict) and all(
        _is_label(number) and isinstance(name, str) for number, name in entries.items()
    ):
        names = {as_code(number): name.strip() for number, name in entries.items()}
        if len(names) == len(entries):
            return dict(sorted(names.items()))
    raise ValueError(
        f'{path}: "{key}" is {excerpt(entries)}, but it must give each number one name. Write it like {example}.'
    )
