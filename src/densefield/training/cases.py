"""Opens a data set and checks its cases, for `fit`, `train` and `compare` alike."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from densefield.checking.findings import FROM_FILES, CaseLoader, Findings, examine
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
    """Open a data set for runs that agree on how to read it."""
    for settings in runs:
        check_encoder(settings)
    first = runs[0]
    return open_dataset(
        dataset,
        label_file=first.label_file,
        channels=first.channels,
        axes=first.axes,
        voxel_size=first.voxel_size,
        subject=first.subject,
    )


def check_encoder(settings: TrainingSettings) -> None:
    """Report a wrong name for an encoder now, and not after all the cases have been read."""
    if settings.timm_name:
        published_config(settings.timm_name)


def with_ignore_label(settings: TrainingSettings, data: Dataset) -> TrainingSettings:
    """The settings with the data set's ignore label, unless the user has given one."""
    if settings.ignore_label is None and data.ignore_label is not None:
        return replace(settings, ignore_label=as_label(data.ignore_label))
    return settings


def checked_cases(
    data: Dataset,
    cases: Sequence[Case],
    settings: TrainingSettings,
    ranks: Ranks,
    progress: bool,
    loader: CaseLoader = FROM_FILES,
    *,
    is_resumed: bool = False,
) -> Findings:
    """Check `cases` as `check` does, raise their errors and warn of the rest. Other cases of `data` stay unread."""
    findings = examine(
        data,
        counted(cases, "Checking cases", show=progress),
        loader=loader,
        ignore_label=settings.ignored_code,
        labelled=settings.labelled,
        in_voxels=settings.in_voxels or bool(settings.resize),
        slices=settings.slices,
        intensities=settings.intensities,
        allow_unusual=settings.allow_unusual,
        is_resumed=is_resumed,
        map_cases=ranks.map,
    )
    errors = [problem for problem in findings.problems if problem.is_error]
    if errors:
        lines = abridged(errors)
        if len(errors) > 1:
            lines.insert(0, f"the data set has {len(errors):,} errors. `densefield check` lists them with pictures.")
        raise ValueError(loader.reword("\n".join(lines)))
    for line in abridged(findings.problems):
        warn_user(loader.reword(line))
    return findings


def check_same_cases(checksums: Mapping[str, int], cases: Sequence[Fingerprint], what: str) -> None:
    """Refuse to resume `what`, a run or a comparison, on other cases than it began with."""
    current = {case.name: case.checksum for case in cases}
    names = checksums.keys() | current.keys()
    changed = sorted(name for name in names if checksums.get(name) != current.get(name))
    if changed:
        raise ValueError(
            f"{len(changed)} case(s) were added, removed or changed since this {what} began, among them "
            f"{', '.join(changed[:5])}. Resume with the same data set, or start a new {what}."
        )


def warn_user(message: str) -> None:
    """Warn from the line that called densefield. Each command reaches this at another depth."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("densefield."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
