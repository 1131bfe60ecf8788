"""All that is settled before any arm trains, and where each arm keeps its files.

The arms of a split have the same cases, starting weights, patches, learning rates and number of steps. Only the
reseeded CNN has other weights and patches. Unless it stops early, an arm ends with the weights that `train` reaches on
the same cases with the same network and seed.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from densefield.checking.coverage import Coverage
from densefield.checking.fingerprint import Fingerprint
from densefield.comparison.arms import Arm
from densefield.comparison.options import ComparisonOptions
from densefield.comparison.schedule import Timetable
from densefield.comparison.splits import Split
from densefield.datasets.cases import Case, Dataset
from densefield.metrics.case import WMH_OTHER_PATHOLOGY
from densefield.model.config import ModelConfig
from densefield.options.base import Precision
from densefield.outputs.result_files import ResultFiles
from densefield.training.checkpoint import TrainingState
from densefield.training.plan_text import plan_lines
from densefield.training.planning import plan as plan_model
from densefield.training.records import RECORD_FILE
from densefield.training.schedule import Progress
from densefield.training.settings import TrainingSettings
from densefield.training.sizing import batch_size
from densefield.training.splits import validated_on

WARM_UP_FOLDER = "warm-up"
PREDICTED_FOLDER = "predicted"
WORK_FOLDER = ".densefield-work"
# This exceeds the number of splits, so the reseeded CNN never gets the seed of another split.
_RESEEDING_OFFSET = 1000


class DenseMasks(NamedTuple):
    """A second data set, with full masks for cases that have sparse labels."""

    data: Dataset
    fingerprints: Mapping[str, Fingerprint]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The cases, arms, splits and budget of one comparison."""

    folder: Path
    data: Dataset
    fingerprints: Mapping[str, Fingerprint]
    label_values: tuple[int, ...]  # the background first
    options: ComparisonOptions
    arms: Sequence[Arm]  # in the order of `build_arms`, so the first is the main CNN
    splits: Sequence[Split]
    device: torch.device
    steps: int  # the budget of each arm
    networks: Mapping[str, ModelConfig]  # of each CNN in each split, by `network_key`
    dense: DenseMasks | None = None
    precision: Precision | None = None  # for a comparison that began before the device chose it
    unlisted_titles: Sequence[str] = ()  # of the arms that earlier calls began in the folder, and this one leaves out

    @cached_property
    def cases(self) -> dict[str, Case]:
        return {case.name: case for case in self.data.every_case}

    @cached_property
    def with_dense_masks(self) -> "Plan":
        """The plan with the full masks, if there are any, in place of the sparse labels."""
        if self.dense is None:
            return self
        masked = {case.name: case for case in self.dense.data.every_case if case.label}

        def with_mask(case: Case) -> Case:
            source = masked.get(case.name, case)
            return replace(case, label=source.label, structures=source.structures)

        data = self.data.with_each(with_mask)
        return replace(self, data=data, fingerprints={**self.fingerprints, **self.dense.fingerprints}, dense=None)

    @cached_property
    def postprocesses(self) -> bool:
        """Whether the first CNN chooses a post-processing for all the arms. Sparse labels leave stray islands."""
        return self.settings.postprocess and Coverage.of(list(self.fingerprints.values())).is_sparse

    def source_of(self, arm: Arm) -> "Plan":
        """The plan whose labels the arm trains on."""
        if arm.kind == "dense":
            return self.with_dense_masks
        return self

    def reference_of(self, name: str) -> Path:
        """The label map against which a test case is scored."""
        label = self.with_dense_masks.cases[name].label
        assert label is not None  # only labelled cases are tested
        return label

    @property
    def tested_cases(self) -> list[str]:
        """The names of the cases that any split tests on."""
        names: set[str] = set()
        for split in self.splits:
            names.update(split.test)
        return sorted(names)

    @property
    def settings(self) -> TrainingSettings:
        """The settings that every arm shares."""
        return self.arms[0].settings

    @property
    def scored_labels(self) -> tuple[int, ...]:
        return tuple(self.data.regions) or self.pooled_labels[1:]

    @property
    def pooled_labels(self) -> tuple[int, ...]:
        """The labels that accuracy and mIoU count, which include the background."""
        background, *foreground = self.label_values
        if self.options.protocol == "wmh":
            foreground = [label for label in foreground if label != WMH_OTHER_PATHOLOGY]
        return (background, *foreground)

    @property
    def trained_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.is_trained]

    def cnn_of(self, arm: Arm) -> Arm:
        """Return the arm with the same network and no CRF."""
        if arm.is_cnn:
            return arm
        arms_by_title: dict[str | None, Arm] = {other.title: other for other in self.arms}
        return arms_by_title[arm.baseline]

    def model_arm_of(self, arm: Arm) -> Arm:
        """Return the arm that trains the model which `arm` runs."""
        if arm.is_trained:
            return arm
        return self.cnn_of(arm)

    def shares_warm_up(self, arm: Arm) -> bool:
        """Return whether the arm goes on from its CNN's warm-up, rather than training from the start."""
        if arm.is_cnn:
            return True
        # An FL-CRF's head must learn from the first step, and changes the network as it does.
        # So does a CRF loss.
        if arm.kind != "trained" or arm.settings.feature_level or arm.settings.crf_loss:
            return False
        return arm.settings.warm_up > 0 and arm.settings.warm_up == self.settings.warm_up

    def seed_of(self, split: Split) -> int:
        return self.settings.seed + split.number - 1

    def folder_of(self, split: Split, arm: Arm) -> Path:
        return self.folder / split.folder_name / arm.folder_name

    def warm_up_folder(self, split: Split, arm: Arm) -> Path:
        return self.folder_of(split, self.cnn_of(arm)) / WARM_UP_FOLDER

    def prediction_file(self, split: Split, arm: Arm, case: Case) -> Path:
        folder = self.folder_of(split, arm) / PREDICTED_FOLDER
        return ResultFiles.in_folder(folder, case.name, case.images[0], False, self.label_values).labels

    def timetable(self, split: Split) -> Timetable:
        """Read a split's timetable, which is known once the first CNN's warm-up has ended."""
        record_file = self.warm_up_folder(split, self.arms[0]) / RECORD_FILE
        warm_up_steps = json.loads(record_file.read_bytes())["step"]
        return Timetable.after(warm_up_steps, self.steps, self.settings.warm_up)

    def network_key(self, split: Split, arm: Arm) -> str:
        return f"{split.folder_name}/{self.cnn_of(arm).folder_name}"

    def network_lines(self) -> dict[str, str]:
        """Describe the first CNN of the first split, with a line of text for each heading."""
        config = self.networks[self.network_key(self.splits[0], self.arms[0])]
        lines = {heading: line for heading, line in plan_lines(config).items() if heading != "CRF"}
        lines["loss"] = self.settings.loss
        return lines

    def configure_model(self, split: Split, settings: TrainingSettings) -> ModelConfig:
        """Plan the model that `train` would make from the split's training cases."""
        fingerprints = [self.fingerprints[name] for name in split.training]
        return plan_model(fingerprints, self.label_values, self.data, settings, self.device)

    def new_run(self, split: Split, arm: Arm, steps: int) -> TrainingState:
        """Return the state that an arm starts training from: its CNN's network, with the arm's own CRF."""
        cnn = self.networks[self.network_key(split, arm)]
        network = replace(cnn.network, feature_level=arm.settings.feature_level)
        crf = None
        if arm.has_crf_layer:
            # With steps, planning does not time a network, which the CRF does not depend on.
            crf = self.configure_model(split, replace(arm.settings, steps=steps or 1)).crf
        seed = self.seed_of(split)
        if arm.kind == "reseeded":
            seed += _RESEEDING_OFFSET
        batch = batch_size(arm.settings, network.axes)
        fingerprints = self.source_of(arm).fingerprints
        cases = [fingerprints[name] for name in (*split.training, *split.validation)]
        return TrainingState(
            settings=replace(arm.settings, seed=seed, steps=steps, minutes=None, batch_size=batch),
            description=replace(cnn, network=network, crf=crf),
            checksums={case.name: case.checksum for case in cases},
            coverage=Coverage.of([fingerprints[name] for name in split.training]),
            validated_on=validated_on(cases, split.validation, ()),
            validation_cases=split.validation,
            progress=Progress(),
            precision=self.precision,
        )
