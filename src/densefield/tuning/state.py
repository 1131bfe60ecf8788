"""The stored trials of a search: the record that it resumes from, and a table of them for people."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from densefield.outputs.tables import write_csv, write_json
from densefield.tuning.space import Trial

RECORD_FILE = "search.json"
TRIALS_FILE = "trials.csv"
_FORMAT_VERSION = 1


def write_record(folder: Path, identity: Mapping[str, Any], trials: Sequence[Trial]) -> None:
    """Replace the record in one move. `identity` is all that the scores depend on."""
    content = {"format_version": _FORMAT_VERSION, "identity": identity, "trials": [asdict(trial) for trial in trials]}
    write_json(folder / RECORD_FILE, content)


def write_trials(path: Path, trials: Sequence[Trial], metric: str, no_crf: float) -> None:
    """Write the table, which begins with a row for no CRF."""
    rows = [{"trial": number, **trial.parameters, metric: trial.score} for number, trial in enumerate(trials, 1)]
    write_csv(path, [{"trial": "no CRF", metric: no_crf}, *rows], columns=list(rows[0]))


def stored_cases(folder: Path) -> list[str]:
    """The names of the cases of any search in `folder`, the searched ones first."""
    path = folder / RECORD_FILE
    if not path.exists():
        return []
    identity, _ = _read(path)
    return list(identity.get("cases") or ())


def _read(path: Path) -> tuple[dict[str, Any], list[Trial]]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version != _FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this densefield reads {_FORMAT_VERSION}")
        return dict(content["identity"]), [Trial(**trial) for trial in content["trials"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be resumed from ({error}). Start again with --overwrite.") from error


def read_record(folder: Path, identity: Mapping[str, Any]) -> list[Trial]:
    """The trials so far, of a search that must have begun with this `identity`."""
    stored_identity, trials = _read(folder / RECORD_FILE)
    identity_as_stored = json.loads(json.dumps(identity))  # in which tuples have become lists
    for name, value in identity_as_stored.items():
        stored_value = stored_identity.get(name)
        if stored_value == value:
            continue
        change = f"{name}={stored_value!r}, not {value!r}"
        if isinstance(value, dict):  # which is too long to show
            change = f"other {name}"
        raise ValueError(
            f"The search in {folder} began with {change}. Resume with the same files and options, apart from "
            "trials and jobs, or start again with --overwrite."
        )
    return trials
