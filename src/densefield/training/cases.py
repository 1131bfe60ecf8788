"""Opens a data set and checks its cases, for `train` and `compare` alike."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from densefield.checking.findings import Findings, examine
from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import abridged
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.layouts import open_dataset
from densefield.images.label_codes import as_label
from densefield.networks.timm_encoder import published_config
from densefield.outputs.progress import counted
from densefield.training.distributed.group import Ranks
from densefield.training.settings import TrainingSettings


def open_for(dataset: Path, runs: Sequence[TrainingSettings]) -> Dataset:
    """The runs agree on how to read it. A wrong name for an encoder is reported first."""
    for name in dict.fromkeys(filter(None, (settings.timm_name for settings in runs))):
        published_config(name)
    return open_dataset(dataset, label_file=runs[0].label_file, channels=runs[0].channels, axes=runs[0].axes)


def with_ignore_label(settings: TrainingSettings, data: Dataset) -> TrainingSettings:
    """The data set's own, unless the user has given one."""
    if settings.ignore_label is None and data.ignore_label is not None:
        return replace(settings, ignore_label=as_label(data.ignore_label))
    return settings


def checked_cases(
    data: Dataset, cases: Sequence[Case], settings: TrainingSettings, ranks: Ranks, progress: bool
) -> Findings:
    """As `check` does, but the data set's other cases stay unread."""
    findings = examine(
        data,
        counted(cases, "Checking cases", show=progress),
        ignore_label=settings.ignored_code,
        in_voxels=settings.in_voxels or bool(settings.resize),
        slices=settings.slices,
        map_cases=ranks.map,
    )
    if errors := [problem for problem in findings.problems if problem.is_error]:
        heading = [f"the data set has {len(errors):,} errors. `densefield check` lists them with pictures."]
        raise ValueError("\n".join(heading * (len(errors) > 1) + abridged(errors)))
    for line in abridged(findings.problems):
        warnings.warn(line, stacklevel=4)
    return findings


def check_same_cases(checksums: Mapping[str, int], cases: Sequence[Fingerprint], what: str) -> None:
    differences = checksums.items() ^ {(case.name, case.checksum) for case in cases}
    if changed := sorted({name for name, _ in differences}):
        raise ValueError(
            f"{len(changed)} case(s) were added, removed or changed since this {what} began, among them "
            f"{', '.join(changed[:5])}. Resume with the same data set, or start a new {what}."
        )
