"""The file that a comparison resumes from, and what may change when it does."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from densefield.comparison.arms import Arm
from densefield.comparison.options import ComparisonOptions
from densefield.comparison.plan import Plan
from densefield.comparison.splits import Split
from densefield.images.atomic import atomic_write
from densefield.model.config import ModelConfig
from densefield.model.storage import reading
from densefield.training.cases import check_same_cases
from densefield.training.settings import parse_settings

RECORD_FILE = "comparison.json"
_FORMAT_VERSION = 1
_MAY_CHANGE = ("splits", "test_cases", "use_test_set")


@dataclass(frozen=True, kw_only=True)
class ComparisonState:
    """`shared` has the options of training that the user gave, and `arms` are those of the latest call.

    The other fields also cover the arms, splits and cases of earlier calls, whose folders are still there.
    """

    format_version: int = _FORMAT_VERSION
    shared: dict[str, Any]
    options: ComparisonOptions
    arms: tuple[Arm, ...]
    steps: int
    begun: dict[str, Arm]  # by folder
    splits: tuple[Split, ...]
    networks: dict[str, ModelConfig]
    checksums: dict[str, int]
    test_set_checksums: dict[str, int]

    def check_options(self, shared: Mapping[str, Any], options: ComparisonOptions) -> None:
        before = vars(parse_settings(self.shared)) | vars(self.options)
        for name, value in (vars(parse_settings(shared)) | vars(options)).items():
            if name not in _MAY_CHANGE and value != before[name]:
                raise ValueError(
                    f"This comparison began with {name}={before[name]!r} and cannot resume with {value!r}, as its arms "
                    "would no longer be alike. Leave the option out, or start a new comparison."
                )

    def _as_begun(self, arms: Sequence[Arm]) -> tuple[Arm, ...]:
        """An arm keeps its first title. Under another it would train again, and no longer match its partners."""
        known = {arm.identity: arm.title for arm in self.begun.values()}
        titles: dict[str | None, str] = {arm.title: known.get(arm.identity, arm.title) for arm in arms}
        return tuple(replace(arm, title=titles[arm.title], baseline=titles.get(arm.baseline)) for arm in arms)

    def continued(self, plan: Plan) -> Plan:
        """The plan with the titles, steps and networks that the comparison began with."""
        plan = replace(plan, arms=self._as_begun(plan.arms))
        self._check_plan(plan)
        listed = {arm.folder_name for arm in plan.arms}
        unlisted = [arm.title for name, arm in self.begun.items() if name not in listed]
        return replace(plan, steps=self.steps, networks=self.networks, unlisted=unlisted)

    def _check_plan(self, plan: Plan) -> None:
        pool = {case.name for case in plan.data.cases}
        check_same_cases(self.checksums, [plan.fingerprints[name] for name in pool], "comparison")
        again = plan.fingerprints.keys() & self.test_set_checksums.keys()
        before = {name: self.test_set_checksums[name] for name in again}
        check_same_cases(before, [plan.fingerprints[name] for name in again], "comparison")
        for arm in plan.arms:
            if self.begun.get(arm.folder_name, arm).identity != arm.identity:
                raise ValueError(f"{arm.title!r} began with other settings in {plan.folder}. Give it another name.")
        for old, new in zip(self.splits, plan.splits, strict=False):
            if replace(old, test=new.test) != new:
                raise ValueError(
                    f"Split {new.number} would no longer train and validate on the same cases. Leave test_cases and "
                    "use_test_set as they were, or start a new comparison."
                )


_RECORD = TypeAdapter(ComparisonState)


def write_record(plan: Plan, shared: Mapping[str, Any], earlier: ComparisonState | None) -> None:
    pool = {case.name for case in plan.data.cases}
    checksums = {name: case.checksum for name, case in plan.fingerprints.items()}
    record = ComparisonState(
        shared=dict(shared),
        options=plan.options,
        arms=tuple(plan.arms),
        steps=plan.steps,
        begun=(earlier.begun if earlier else {}) | {arm.folder_name: arm for arm in plan.arms if not arm.predictions},
        splits=(*plan.splits, *(earlier.splits[len(plan.splits) :] if earlier else ())),
        networks=dict(plan.networks),
        checksums={name: checksum for name, checksum in checksums.items() if name in pool},
        test_set_checksums=(earlier.test_set_checksums if earlier else {})
        | {name: checksum for name, checksum in checksums.items() if name not in pool},
    )
    with atomic_write(plan.folder / RECORD_FILE) as temporary:
        temporary.write_bytes(_RECORD.dump_json(record, indent=1) + b"\n")


def read_record(folder: Path) -> ComparisonState | None:
    if not (folder / RECORD_FILE).exists():
        return None
    with reading(folder / RECORD_FILE):
        content = json.loads((folder / RECORD_FILE).read_bytes())
        if (version := content["format_version"]) != _FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this densefield reads {_FORMAT_VERSION}")
        return _RECORD.validate_python(content)
