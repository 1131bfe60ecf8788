"""The state of a run, and the one file that it resumes from.

That file is replaced in one move, so a kill leaves the last one whole.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from densefield.checking.coverage import Coverage
from densefield.images.sparse_labels import SCORE_NAMES, Labelling
from densefield.model.config import FORMAT_VERSION, ModelConfig
from densefield.model.storage import (
    CHECKPOINT_FILE,
    current_description,
    current_names,
    read_tensors,
    reading,
    stored_version,
    write_tensors,
)
from densefield.options.base import Precision
from densefield.prediction.training_scans import TrainingScan
from densefield.training.options import LABELLED_ONLY
from densefield.training.schedule import Progress
from densefield.training.settings import TrainingSettings

Tensors = dict[str, dict[str, Tensor]]
"""Named groups of named tensors."""


@dataclass(frozen=True, kw_only=True)
class WholeScores:
    """The mean foreground Dice of the finished model on the labelled voxels of whole validation cases."""

    cases: int
    dice: float
    before_postprocessing: float
    before_crf: float | None


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """Everything about a run but its tensors: what was planned, on which cases, and how far it has come."""

    format_version: int = FORMAT_VERSION
    settings: TrainingSettings
    description: ModelConfig
    checksums: dict[str, int]  # of each case, to notice a data set that has changed
    validation_cases: tuple[str, ...]
    test_cases: tuple[str, ...] = ()
    coverage: Coverage = field(default_factory=Coverage)  # of the training cases
    validated_on: Labelling = "dense"
    caveats: tuple[str, ...] = ()  # how the split flatters the scores
    progress: Progress
    precision: Precision | None = None  # if the user chose one
    inherited_scans: tuple[TrainingScan, ...] = ()  # that the model of `init` had seen
    is_finished: bool = False
    whole_scores: WholeScores | None = None
    # The test cases of each fold. Such a run has no tensors, since each fold is a run of its own.
    folds: tuple[tuple[str, ...], ...] = ()

    @property
    def score_name(self) -> str:
        """What validation measures, as people should read it."""
        return SCORE_NAMES[self.validated_on]

    @property
    def is_judged_by_strokes(self) -> bool:
        return self.validated_on == "strokes"


# What training did up to version 2, so that a run ends as it began.
VERSION_2_SETTINGS = {
    "optimizer": "adamw",
    "deep_supervision": False,
    "postprocess": False,
    "dice_tolerance": 0.0,
    "foreground_share": 1 / 3,
    **LABELLED_ONLY,
}
_STATE_ADAPTER = TypeAdapter(TrainingState)


def write_checkpoint(folder: Path, run: TrainingState, tensors: Tensors) -> None:
    by_full_name = {}
    for group, members in tensors.items():
        for name, tensor in members.items():
            by_full_name[f"{group}/{name}"] = tensor
    metadata = {"run": json.dumps(_STATE_ADAPTER.dump_python(run))}
    write_tensors(folder / CHECKPOINT_FILE, by_full_name, metadata)


def read_checkpoint(folder: Path) -> tuple[TrainingState, Tensors]:
    path = folder / CHECKPOINT_FILE
    with reading(path):
        by_full_name, metadata = read_tensors(path)
        content = json.loads(metadata["run"])
        version = stored_version(content)
        tensors: Tensors = {}
        for full_name, tensor in current_names(by_full_name, version).items():
            group, name = full_name.split("/", 1)
            tensors.setdefault(group, {})[name] = tensor
        if version == 1:
            _migrate_version_1(content)
        if version <= 2:
            _migrate_version_2(content)
        run = _STATE_ADAPTER.validate_python(content)
        if "model" not in tensors and not run.folds:
            raise KeyError("model")
        return run, tensors


def _migrate_version_1(content: dict[str, Any]) -> None:
    content["settings"]["crf_learning_rate"] = 0.01  # it was fixed then
    content["settings"] = TrainingSettings.with_tuples(content["settings"])
    progress = content["progress"]
    progress["history"] = [{"epoch": epoch, **row} for epoch, row in enumerate(progress["history"], start=1)]


def _migrate_version_2(content: dict[str, Any]) -> None:
    content["format_version"] = FORMAT_VERSION
    content["settings"] = VERSION_2_SETTINGS | content["settings"]
    content["description"] = version_2_description(content["description"], content["settings"])
    content["progress"]["highest_dice"] = content["progress"]["best_dice"]
    content["precision"] = content.get("precision") or "float32"


def version_2_description(description: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The description of a model that began training under version 1 or 2, when `mirror` flipped every axis."""
    description = current_description(description)
    if settings["mirror"]:
        description["mirror_axes"] = list(range(len(description["patch_size"])))
    return description
