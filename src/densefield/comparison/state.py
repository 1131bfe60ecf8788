"""A comparison's folder: the state that it resumes from, what may change when it does, and what may be removed.

One comparison uses a folder at a time, and removes only what a comparison has put there.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from densefield.checking.fingerprint import Fingerprint
from densefield.comparison.arms import Arm
from densefield.comparison.options import ComparisonOptions
from densefield.comparison.plan import WORK_FOLDER, Plan
from densefield.comparison.splits import Split
from densefield.images.atomic import atomic_write, remove_folder
from densefield.model.config import ModelConfig
from densefield.model.storage import reading
from densefield.options.base import Precision
from densefield.outputs.checks import check_not_among_inputs, check_resumable
from densefield.outputs.locks import locked
from densefield.reports.pages import PAGE_FILE
from densefield.training.cases import check_same_cases
from densefield.training.checkpoint import VERSION_2_SETTINGS, version_2_description
from densefield.training.settings import parse_settings
from densefield.training.splits import parted_subject

STATE_FILE = "comparison.json"
_FORMAT_VERSION = 2
_MAY_CHANGE_ON_RESUME = ("splits", "test_cases", "use_test_set")


class ComparisonFile(StrEnum):
    """The files that hold the results of a finished comparison."""

    RESULTS = "results.csv"
    TESTS = "tests.csv"
    POOLED = "pooled.csv"
    CASES = "cases.csv"
    MARKDOWN = "results.md"
    SUMMARY = "summary.json"
    PAGE = PAGE_FILE


@dataclass(frozen=True, kw_only=True)
class ComparisonState:
    """The content of comparison.json.

    `arms` are those of the latest call. The fields after it also cover the arms, splits and cases of earlier calls,
    whose folders are still there.
    """

    format_version: int = _FORMAT_VERSION
    shared: dict[str, Any]  # the options of training that the user gave
    options: ComparisonOptions
    arms: tuple[Arm, ...]
    steps: int
    begun: dict[str, Arm]  # every arm that has a folder, by that folder's name
    splits: tuple[Split, ...]
    networks: dict[str, ModelConfig]
    checksums: dict[str, int]
    test_set_checksums: dict[str, int]
    dense_checksums: dict[str, int] = field(default_factory=dict)  # of the cases with the masks of `dense`
    precision: Precision | None = None

    def check_options(self, shared: Mapping[str, Any], options: ComparisonOptions) -> None:
        """Refuse to resume with options that differ from those that the comparison began with."""
        old_values = vars(parse_settings(self.shared)) | vars(self.options)
        new_values = vars(parse_settings(shared)) | vars(options)
        for name, value in new_values.items():
            if name not in _MAY_CHANGE_ON_RESUME and value != old_values[name]:
                raise ValueError(
                    f"This comparison began with {name}={old_values[name]!r} and cannot resume with {value!r}, as its "
                    "arms would no longer be alike. Leave the option out, or start a new comparison."
                )

    def parts_a_subject(self, cases: Sequence[Fingerprint]) -> bool:
        """Whether the comparison began without the grouping that these cases have now."""
        for split in self.splits:
            names = {*split.training, *split.validation, *split.test}
            used = [case for case in cases if case.name in names]
            if parted_subject(used, split.training) or parted_subject(used, split.validation):
                return True
        return False

    def stored_splits(self, options: ComparisonOptions, test_set: Collection[str]) -> Sequence[Split]:
        """The splits that still stand under these options, however they would be drawn today."""
        tests_alike = (options.test_cases, options.use_test_set) == (self.options.test_cases, self.options.use_test_set)
        splits = self.splits[: min(options.splits, self.options.splits)]
        if not tests_alike or (test_set and set(test_set) != set(splits[0].test)):
            return ()
        return splits

    def continue_plan(self, plan: Plan) -> Plan:
        """Check a new plan against the stored one, and give it the titles, steps and networks that that began with."""
        plan = replace(plan, arms=self._with_first_titles(plan.arms))
        self._check_cases(plan)
        self._check_arms(plan)
        self._check_splits(plan)
        listed_folders = {arm.folder_name for arm in plan.arms}
        unlisted_titles = [arm.title for folder, arm in self.begun.items() if folder not in listed_folders]
        return replace(
            plan, steps=self.steps, networks=self.networks, precision=self.precision, unlisted_titles=unlisted_titles
        )

    def _with_first_titles(self, arms: Sequence[Arm]) -> tuple[Arm, ...]:
        """Give each arm the title that it began with. Under another it would train again, unlike its partners."""
        titles_by_identity = {arm.identity: arm.title for arm in self.begun.values()}
        first_titles: dict[str | None, str] = {}
        for arm in arms:
            first_titles[arm.title] = titles_by_identity.get(arm.identity, arm.title)
        renamed = [replace(arm, title=first_titles[arm.title], baseline=first_titles.get(arm.baseline)) for arm in arms]
        return tuple(renamed)

    def _check_cases(self, plan: Plan) -> None:
        cases = [plan.fingerprints[case.name] for case in plan.data.cases]
        check_same_cases(self.checksums, cases, "comparison")
        # The test set may be left out or grow, but a case that is tested again must be the same.
        retested = [name for name in self.test_set_checksums if name in plan.fingerprints]
        checksums = {name: self.test_set_checksums[name] for name in retested}
        check_same_cases(checksums, [plan.fingerprints[name] for name in retested], "comparison")
        if plan.dense:
            masks = [case for case in plan.dense.fingerprints.values() if case.name in self.dense_checksums]
            check_same_cases({case.name: self.dense_checksums[case.name] for case in masks}, masks, "comparison")

    def _check_arms(self, plan: Plan) -> None:
        for arm in plan.arms:
            earlier_arm = self.begun.get(arm.folder_name)
            if earlier_arm is not None and earlier_arm.identity != arm.identity:
                raise ValueError(f"{arm.title!r} began with other settings in {plan.folder}. Give it another name.")

    def _check_splits(self, plan: Plan) -> None:
        for old, new in zip(self.splits, plan.splits, strict=False):
            if old.training != new.training or old.validation != new.validation:
                raise ValueError(
                    f"Split {new.number} would no longer train and validate on the same cases. Leave test_cases and "
                    "use_test_set as they were, or start a new comparison."
                )


_STATE_ADAPTER = TypeAdapter(ComparisonState)


def read_state(folder: Path) -> ComparisonState | None:
    """Return the state of the comparison in `folder`, or None if it holds none."""
    path = folder / STATE_FILE
    if not path.exists():
        return None
    with reading(path):
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version not in (1, _FORMAT_VERSION):
            raise ValueError(f"it has format version {version}, and this densefield reads up to {_FORMAT_VERSION}")
        if version == 1:
            _migrate_version_1(content)
        return _STATE_ADAPTER.validate_python(content)


def _migrate_version_1(content: dict[str, Any]) -> None:
    """State what were then the defaults, so that arms that are added train as the others did."""
    content["format_version"] = _FORMAT_VERSION
    content["precision"] = "float32"
    for arm in (*content["arms"], *content["begun"].values()):
        arm["settings"] = VERSION_2_SETTINGS | arm["settings"]
    first_settings = content["arms"][0]["settings"]
    content["shared"] |= {name: first_settings[name] for name in VERSION_2_SETTINGS}
    for key, description in content["networks"].items():
        _, folder_name = key.split("/")
        content["networks"][key] = version_2_description(description, content["begun"][folder_name]["settings"])


def write_state(plan: Plan, shared: Mapping[str, Any], resumed: ComparisonState | None) -> None:
    """Store the plan, along with whatever `resumed` knows of arms, splits and test cases that the plan leaves out."""
    begun = {}
    test_set_checksums = {}
    splits = list(plan.splits)
    if resumed:
        begun.update(resumed.begun)
        test_set_checksums.update(resumed.test_set_checksums)
        splits += resumed.splits[len(plan.splits) :]

    for arm in plan.arms:
        if not arm.predictions:
            begun[arm.folder_name] = arm
    pool_names = {case.name for case in plan.data.cases}
    checksums = {}
    for name, fingerprint in plan.fingerprints.items():
        if name in pool_names:
            checksums[name] = fingerprint.checksum
        else:
            test_set_checksums[name] = fingerprint.checksum
    dense_checksums = {}
    if plan.dense:
        dense_checksums = {name: case.checksum for name, case in plan.dense.fingerprints.items()}

    state = ComparisonState(
        shared=dict(shared),
        options=plan.options,
        arms=tuple(plan.arms),
        steps=plan.steps,
        begun=begun,
        splits=tuple(splits),
        networks=dict(plan.networks),
        checksums=checksums,
        test_set_checksums=test_set_checksums,
        dense_checksums=dense_checksums,
        precision=plan.precision,
    )
    with atomic_write(plan.folder / STATE_FILE) as temporary:
        temporary.write_bytes(_STATE_ADAPTER.dump_json(state, indent=1) + b"\n")


def check_folder(folder: Path, inputs: Sequence[Path], *, resume: bool, overwrite: bool) -> None:
    """Refuse a folder in which a comparison would destroy an input, or anything that is not its own."""
    state_file = folder / STATE_FILE
    outputs = [state_file] + [folder / name for name in ComparisonFile]
    check_resumable(state_file, outputs, "comparison", inputs=inputs, resume=resume, overwrite=overwrite)
    check_not_among_inputs(folder, [path for path in inputs if not path.is_dir()])

    split_folders = _split_folders(folder)
    if not split_folders:
        return
    if not state_file.exists():
        raise FileExistsError(
            f"{split_folders[0]} is in the way, and is no comparison's. Move it, or choose another --out."
        )
    _check_inputs_lie_outside(split_folders, inputs)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock the folder, and give it an empty work folder for as long as the lock is held."""
    work_folder = folder / WORK_FOLDER
    with locked(folder):
        shutil.rmtree(work_folder, ignore_errors=True)
        work_folder.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(work_folder, ignore_errors=True)


def remove_results(folder: Path) -> None:
    """Remove the tables and the page, which would pass for those of the arms that are about to run."""
    for name in ComparisonFile:
        (folder / name).unlink(missing_ok=True)


def remove_splits(folder: Path) -> None:
    """Remove every split's folder, with all that its arms have trained and predicted."""
    for path in _split_folders(folder):
        remove_folder(path)


def _split_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("split-*") if re.fullmatch(r"split-[1-9]\d*", path.name))


def _check_inputs_lie_outside(folders: Iterable[Path], inputs: Iterable[Path]) -> None:
    real_folders = {Path(os.path.realpath(folder)) for folder in folders}
    for path in inputs:
        real_path = Path(os.path.realpath(path))
        if real_path in real_folders or not real_folders.isdisjoint(real_path.parents):
            raise ValueError(f"The input {path} lies in a folder that the comparison rewrites. Copy it elsewhere.")
