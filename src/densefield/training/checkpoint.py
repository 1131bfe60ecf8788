"""The one file that a run resumes from. It is replaced in one move, so a kill leaves the last one whole."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from densefield.model.config import FORMAT_VERSION, ModelConfig
from densefield.model.storage import (
    current_description,
    current_names,
    read_tensors,
    reading,
    stored_version,
    write_tensors,
)
from densefield.training.options import Precision
from densefield.training.schedule import Progress
from densefield.training.settings import TrainingSettings

CHECKPOINT_FILE = "checkpoint.safetensors"

Tensors = dict[str, dict[str, Tensor]]
"""Named groups of named tensors."""


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    format_version: int = FORMAT_VERSION
    settings: TrainingSettings
    description: ModelConfig
    checksums: dict[str, int]  # of each case, to notice a data set that has changed
    validation_cases: tuple[str, ...]
    test_cases: tuple[str, ...] = ()
    progress: Progress
    precision: Precision | None = None  # if the user chose one


_RUN = TypeAdapter(TrainingState)


def write_checkpoint(folder: Path, run: TrainingState, tensors: Tensors) -> None:
    flat = {f"{group}/{name}": tensor for group, named in tensors.items() for name, tensor in named.items()}
    write_tensors(folder / CHECKPOINT_FILE, flat, {"run": json.dumps(_RUN.dump_python(run))})


def read_checkpoint(folder: Path) -> tuple[TrainingState, Tensors]:
    tensors: Tensors = {}
    with reading(folder / CHECKPOINT_FILE):
        flat, metadata = read_tensors(folder / CHECKPOINT_FILE)
        content = json.loads(metadata["run"])
        for key, tensor in current_names(flat, stored_version(content)).items():
            group, name = key.split("/", 1)
            tensors.setdefault(group, {})[name] = tensor
        if "model" not in tensors:
            raise KeyError("model")
        if stored_version(content) == 1:
            _migrate_version_1(content)
        return _RUN.validate_python(content), tensors


def _migrate_version_1(content: dict[str, Any]) -> None:
    content["format_version"] = FORMAT_VERSION
    content["description"] = current_description(content["description"])
    content["settings"]["crf_learning_rate"] = 0.01  # which was no option then
    content["settings"] = TrainingSettings.with_tuples(content["settings"])
    history = content["progress"]["history"]
    history[:] = [{"epoch": epoch, **row} for epoch, row in enumerate(history, start=1)]
