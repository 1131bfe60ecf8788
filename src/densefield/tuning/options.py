"""What a user may set for the search."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from densefield.options.base import Label, Options

Metric = Literal[
    "dice", "iou", "h95", "avd", "recall", "lesion_recall", "lesion_precision", "lesion_f1", "accuracy", "miou"
]  # fmt: skip

_TRIALS = {"optuna": 200, "paper": 500}
_MOST_TRIALS = 10_000


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Options):
    """The search.

    Parameters
    ----------
    search
        'optuna' learns from earlier trials. 'paper' draws settings at random from Posterior-CRF's ranges.
    trials
        How many settings to try. By default 200, or 500 with the search 'paper'.
    metric
        The goal, as evaluate defines it.
    score_labels
        The labels over which the metric is averaged. By default all but the background.
    held_out
        The share of cases kept out of the search, to measure the gain on. A single case is cut in two.
    test_cases
        The names of the cases to keep out, in place of a share.
    seed
        Decides the held-out cases and the trials.
    jobs
        Refinements that run side by side. By default one for each core, as memory allows.
    ignore_label
        Voxels with this value in the labels count in no metric.
    protocol
        'wmh' scores as the WMH Segmentation Challenge does, where label 2 is background.
    """

    search: Literal["optuna", "paper"] = "optuna"
    trials: int | None = None
    metric: Metric = "dice"
    score_labels: tuple[Label, ...] | None = None
    held_out: float = 0.33
    test_cases: tuple[str, ...] | None = None
    seed: int = 0
    jobs: int | None = None
    ignore_label: Label | None = None
    protocol: Literal["standard", "wmh"] = "standard"

    _RANGES: ClassVar = {"seed": "not negative", "held_out": "share"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trial_count > _MOST_TRIALS:
            raise ValueError(f"trials is {self.trials:,}; the limit is {_MOST_TRIALS:,}.")

    @property
    def trial_count(self) -> int:
        return self.trials or _TRIALS[self.search]
