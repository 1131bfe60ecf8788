"""What to train, settled once and before any scan is read. Every rank then works from the same job."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from densefield.datasets.cases import Dataset
from densefield.model.storage import DESCRIPTION_FILE, WEIGHTS_FILE
from densefield.options.base import check_choice
from densefield.outputs.checks import check_resumable
from densefield.training.cases import open_for, with_ignore_label
from densefield.training.checkpoint import CHECKPOINT_FILE, TrainingState, read_checkpoint
from densefield.training.options import CacheMode, Precision
from densefield.training.records import RECORD_FILES
from densefield.training.settings import TrainingSettings, parse_settings, read_config

_FILES = (WEIGHTS_FILE, DESCRIPTION_FILE, CHECKPOINT_FILE, *RECORD_FILES)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """`resumed` is the run to go on with, if there is one."""

    data: Dataset
    folder: Path
    settings: TrainingSettings
    resumed: TrainingState | None
    overwrite: bool
    cache: CacheMode
    precision: Precision | None

    @property
    def is_forestalled(self) -> bool:
        """Until its own first checkpoint: whether a run that it may not replace has appeared in its folder."""
        return not (self.resumed or self.overwrite) and (self.folder / CHECKPOINT_FILE).exists()


def open_job(
    dataset: Path,
    folder: Path,
    settings: Mapping[str, Any],
    *,
    config: str | Path | None,
    resume: bool,
    overwrite: bool,
    cache: CacheMode,
    precision: Precision | None,
) -> RunConfig:
    """Nothing is written."""
    check_choice("cache", cache, get_args(CacheMode))
    if precision is not None:
        check_choice("precision", precision, get_args(Precision))
    given = (read_config(Path(config)) if config else {}) | dict(settings)
    resumed = None
    if resume and (folder / CHECKPOINT_FILE).exists():
        resumed = _with_budget(read_checkpoint(folder)[0], given)
        precision = precision or resumed.precision
    chosen = resumed.settings if resumed else parse_settings(given)
    data = open_for(dataset, [chosen])
    chosen = with_ignore_label(chosen, data)
    inputs, outputs = [dataset, *data.files], (folder / name for name in _FILES)
    check_resumable(folder / CHECKPOINT_FILE, outputs, "run", inputs=inputs, resume=resume, overwrite=overwrite)
    return RunConfig(
        data=data,
        folder=folder,
        settings=chosen,
        resumed=resumed,
        overwrite=overwrite,
        cache=cache,
        precision=precision,
    )


def _with_budget(run: TrainingState, given: Mapping[str, Any]) -> TrainingState:
    """A budget given on resuming replaces the old one. Any other change would make it another run."""
    asked = parse_settings(given, base=run.settings)
    budget: dict[str, Any] = {name: getattr(asked, name) if name in given else None for name in ("minutes", "steps")}
    for name in given.keys() - budget.keys():
        if (value := getattr(asked, name)) != getattr(run.settings, name):
            raise ValueError(
                f"This run began with {name}={getattr(run.settings, name)!r} and cannot resume with {value!r}. "
                "Leave the option out, or start a new run."
            )
    settings = replace(run.settings, **budget)
    if settings == run.settings or not any(budget.values()):
        return run
    return replace(run, settings=settings, progress=replace(run.progress, validated_at=0, stale_validations=0))
