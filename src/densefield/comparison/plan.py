"""All that is settled before any arm trains, and where each arm keeps its files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from densefield.checking.fingerprint import Fingerprint
from densefield.comparison.arms import Arm
from densefield.comparison.options import ComparisonOptions
from densefield.comparison.schedule import Timetable
from densefield.comparison.splits import Split
from densefield.datasets.cases import Case, Dataset
from densefield.metrics.case import WMH_OTHER_PATHOLOGY
from densefield.model.config import ModelConfig
from densefield.outputs.result_files import ResultFiles
from densefield.training.checkpoint import TrainingState
from densefield.training.planning import plan as plan_model
from densefield.training.planning import plan_lines
from densefield.training.records import RECORD_FILE
from densefield.training.schedule import Progress
from densefield.training.settings import TrainingSettings
from densefield.training.sizing import batch_size

WARM_UP_FOLDER, PREDICTED_FOLDER, WORK_FOLDER = "warm-up", "predicted", ".densefield-work"
# Further than any split's own seed.
_RESEEDING = 1000


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`steps` is each arm's budget. `networks` has each CNN's description in each split, by `network_key`.

    `unlisted` has the titles of arms that earlier calls began in the folder, and that this one leaves out.
    """

    folder: Path
    data: Dataset
    fingerprints: Mapping[str, Fingerprint]
    label_values: tuple[int, ...]
    options: ComparisonOptions
    arms: Sequence[Arm]
    splits: Sequence[Split]
    device: torch.device
    steps: int
    networks: Mapping[str, ModelConfig]
    unlisted: Sequence[str] = ()

    @cached_property
    def cases(self) -> dict[str, Case]:
        return {case.name: case for case in self.data.every_case}

    @property
    def settings(self) -> TrainingSettings:
        """Those that every arm shares."""
        return self.arms[0].settings

    @property
    def scored_labels(self) -> tuple[int, ...]:
        unscored = WMH_OTHER_PATHOLOGY if self.options.protocol == "wmh" else None
        return tuple(value for value in self.label_values[1:] if value != unscored)

    @property
    def pooled_labels(self) -> tuple[int, ...]:
        """Those that accuracy and mIoU count."""
        return self.label_values[0], *self.scored_labels

    @property
    def tested(self) -> list[str]:
        """The cases that any split tests on."""
        return sorted({name for split in self.splits for name in split.test})

    @property
    def trained_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.is_trained]

    @property
    def network_lines(self) -> dict[str, str]:
        """The first CNN of the first split, in words."""
        lines = plan_lines(self.networks[self.network_key(self.splits[0], self.arms[0])])
        return {heading: line for heading, line in lines.items() if heading != "CRF"} | {"loss": self.settings.loss}

    def cnn_of(self, arm: Arm) -> Arm:
        """The arm with the same network and no CRF."""
        return arm if arm.is_cnn else next(other for other in self.arms if other.title == arm.baseline)

    def source_of(self, arm: Arm) -> Arm:
        """The arm whose model it runs."""
        return arm if arm.is_trained else self.cnn_of(arm)

    def seed_of(self, split: Split) -> int:
        return self.settings.seed + split.number - 1

    def shares_warm_up(self, arm: Arm) -> bool:
        """An FL-CRF's head must learn from the first step, and changes the network as it does."""
        own = arm.settings
        is_alike = arm.kind == "trained" and not own.feature_level and own.warm_up == self.settings.warm_up
        return arm.is_cnn or (is_alike and own.warm_up > 0)

    def folder_of(self, split: Split, arm: Arm) -> Path:
        return self.folder / split.folder_name / arm.folder_name

    def warm_up_folder(self, split: Split, arm: Arm) -> Path:
        return self.folder_of(split, self.cnn_of(arm)) / WARM_UP_FOLDER

    def prediction_file(self, split: Split, arm: Arm, case: Case) -> Path:
        folder = self.folder_of(split, arm) / PREDICTED_FOLDER
        return ResultFiles.in_folder(folder, case.name, case.images[0], False, self.label_values).labels

    def network_key(self, split: Split, arm: Arm) -> str:
        return f"{split.folder_name}/{self.cnn_of(arm).folder_name}"

    def timetable(self, split: Split) -> Timetable:
        """Once the first CNN's warm-up has ended."""
        record = json.loads((self.warm_up_folder(split, self.arms[0]) / RECORD_FILE).read_bytes())
        return Timetable.after(record["step"], self.steps, self.settings.warm_up)

    def describe(self, split: Split, settings: TrainingSettings) -> ModelConfig:
        training = [self.fingerprints[name] for name in split.training]
        return plan_model(training, self.label_values, self.data, settings, self.device)

    def new_run(self, split: Split, arm: Arm, steps: int) -> TrainingState:
        cnn = self.networks[self.network_key(split, arm)]
        network = replace(cnn.network, feature_level=arm.settings.feature_level)
        crf = self.describe(split, arm.settings).crf if arm.has_crf else None
        seed = self.seed_of(split) + _RESEEDING * (arm.kind == "reseeded")
        batch = batch_size(arm.settings, network.axes)
        return TrainingState(
            settings=replace(arm.settings, seed=seed, steps=steps, minutes=None, batch_size=batch),
            description=replace(cnn, network=network, crf=crf),
            checksums={name: self.fingerprints[name].checksum for name in (*split.training, *split.validation)},
            validation_cases=split.validation,
            progress=Progress(),
        )
