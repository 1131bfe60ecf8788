"""The file that a search resumes from. It is replaced in one move after each batch of trials."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from densefield.outputs.tables import write_csv, write_json
from densefield.tuning.samplers import Trial

RECORD_FILE, TRIALS_FILE = "search.json", "trials.csv"
_FORMAT_VERSION = 1


def write_record(folder: Path, identity: Mapping[str, Any], trials: Sequence[Trial]) -> None:
    """`identity` is all that the scores depend on."""
    content = {"format_version": _FORMAT_VERSION, "identity": identity, "trials": [asdict(trial) for trial in trials]}
    write_json(folder / RECORD_FILE, content)


def write_trials(path: Path, trials: Sequence[Trial], metric: str, no_crf: float) -> None:
    """The same trials as a table for people."""
    rows = [{"trial": number, **trial.parameters, metric: trial.score} for number, trial in enumerate(trials, 1)]
    write_csv(path, [{"trial": "no CRF", metric: no_crf}, *rows], columns=list(rows[0]))


def read_record(folder: Path, identity: Mapping[str, Any]) -> list[Trial]:
    path = folder / RECORD_FILE
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) != _FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this densefield reads {_FORMAT_VERSION}")
        began, trials = dict(content["identity"]), [Trial(**trial) for trial in content["trials"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be resumed from ({error}). Start again with --overwrite.") from error
    for name, value in json.loads(json.dumps(identity)).items():
        if began.get(name) != value:
            change = f"other {name}" if isinstance(value, dict) else f"{name}={began.get(name)!r}, not {value!r}"
            raise ValueError(
                f"The search in {folder} began with {change}. Resume with the same files and options, apart from "
                "trials and jobs, or start again with --overwrite."
            )
    return trials
