"""What a user may set for a comparison, besides the options of training."""

from dataclasses import dataclass
from typing import Literal

from densefield.options.base import Options
from densefield.tuning.options import SearchOptions

CaseMetric = Literal["dice", "iou", "h95", "avd", "recall", "lesion_recall", "lesion_f1"]

DEFAULT_MINUTES = 120.0
_MAX_SPLITS = 100


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions(Options):
    """The splits and the scores.

    Parameters
    ----------
    splits
        How many random splits of the cases every arm is trained and tested on.
    train_cases
        How many cases train in each split. By default all that are left.
    validation_cases
        How many cases choose each arm's best model and tune postproc. By default --validation-share of all.
    test_cases
        How many cases are scored in each split. By default a fifth or, with --train-cases, all that are left.
    use_test_set
        Score on the data set's own test cases, which are otherwise never read.
    dense
        For sparse labels: a data set with full masks of the same cases, to score every arm on and to train one more.
    metric
        The metric that the verdict goes by, and that postproc is tuned for.
    protocol
        How to score. 'wmh' follows the WMH Segmentation Challenge, which leaves label 2 out.
    search
        How postproc searches: 'optuna' learns from earlier trials, and 'paper' draws at random as Chen et al. do.
    trials
        How many settings postproc tries in each split. By default 200, or 500 with --search paper.
    """

    splits: int = 5
    train_cases: int | None = None
    validation_cases: int | None = None
    test_cases: int | None = None
    use_test_set: bool = False
    dense: str | None = None
    metric: CaseMetric = "dice"
    protocol: Literal["standard", "wmh"] = "standard"
    search: Literal["optuna", "paper"] = "optuna"
    trials: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.splits > _MAX_SPLITS:
            raise ValueError(f"splits is {self.splits:,}; the limit is {_MAX_SPLITS}.")
        if self.use_test_set and self.test_cases:
            raise ValueError("use_test_set scores all the data set's test cases. Leave test_cases out.")
        self.search_options(seed=0)  # checks `search` and `trials`

    def search_options(self, seed: int) -> SearchOptions:
        return SearchOptions(search=self.search, trials=self.trials, metric=self.metric, seed=seed)
