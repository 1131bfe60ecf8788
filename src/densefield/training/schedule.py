"""How far a run has come, and what that means for the learning rate, the CRF and when to stop.

Patches are drawn at random, so an epoch is no pass over the data: it is the steps between two validations.
"""

from dataclasses import dataclass, field
from typing import Any

from densefield.training.settings import TrainingSettings

VALIDATIONS = 20  # in a run, as far as the next limits allow
STEPS_BETWEEN_VALIDATIONS = (20, 500)

# The learning rate rises for this share of the budget, or for this many steps if those end first.
_RAMP_SHARE = 0.02
_RAMP_STEPS = 100
_LOWEST_RATE_FACTOR = 0.01
_READING_SECONDS_ALWAYS_CHARGED = 300
# A batch takes under half a step to validate, so this keeps validation below a tenth of the time.
_STEPS_FOR_EACH_VALIDATION_BATCH = 5
# Strokes are matched long before boundaries are, and best by structures that are too thick. So a score on them
# stops no run, and passes over the latest model only if that has collapsed.
_STROKES_TOLERANCE = 0.1
WHOLE_VALIDATION_SHARE = 0.05  # of the training's work, at most


@dataclass
class Progress:
    """Everything about a run that changes, besides its tensors."""

    step: int = 0
    crf_steps: int = 0
    extra_batches: int = 0  # drawn by ranks besides the first, whose number may change on resuming
    validation_batches: int = 0
    whole_validation_steps: float = 0.0  # as many steps as it would take to segment every validation case
    seconds: float = 0.0
    seconds_before_training: float = 0.0
    seconds_to_validate: float = 0.0
    losses: list[float] = field(default_factory=list)  # since the last validation
    validated_at: float = 0.0  # as a share of the budget
    stale_validations: int = 0  # in a row, without improvement
    best_step: int | None = None  # of the model that is kept
    best_dice: float = 0.0
    best_loss: float | None = None  # of the best model, or None while there is none to beat
    highest_dice: float = 0.0  # of any model
    lowest_loss: float | None = None  # of any model
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def validation_gaps(self) -> tuple[int, int]:
        """The fewest and the most steps between two validations."""
        fewest, most = STEPS_BETWEEN_VALIDATIONS
        affordable = _STEPS_FOR_EACH_VALIDATION_BATCH * self.validation_batches
        return min(max(fewest, affordable), most), most

    def record(self, row: dict[str, Any], done: float, tolerance: float) -> bool:
        """Add a validation to the history, and return whether to keep its model.

        Within `tolerance`, the highest Dice is mostly luck, and the latest model has had the lowest rate.
        """
        dice = row["validation_dice"]
        loss = row["validation_loss"]
        is_highest = self.best_loss is None or dice > self.highest_dice
        if is_highest:
            self.highest_dice = dice
        is_best = dice >= self.highest_dice - tolerance
        if is_best:
            self.best_step = self.step
            self.best_dice = dice
            self.best_loss = loss
        is_lowest = self.lowest_loss is None or loss < self.lowest_loss
        if is_lowest:
            self.lowest_loss = loss
        # Dice stays at zero until a small structure is first found, so a falling loss counts as progress.
        if is_highest or is_lowest:
            self.stale_validations = 0
        else:
            self.stale_validations += 1
        self.history.append(row)
        self.losses = []
        self.validated_at = done
        return is_best

    def forget_best(self) -> None:
        """Let the next validation's model be the best, whatever it scores."""
        self.best_loss = None
        self.lowest_loss = None
        self.stale_validations = 0


@dataclass(frozen=True)
class Schedule:
    """Decides what a run does next. With a number of steps that fits the time limit, nothing depends on the clock."""

    settings: TrainingSettings
    progress: Progress
    on_strokes: bool = field(default=False, kw_only=True)  # whether validation has nothing better

    @property
    def tolerance(self) -> float:
        """How far below the highest validation score a later model may be, and still be kept."""
        if self.on_strokes:
            return max(self.settings.dice_tolerance, _STROKES_TOLERANCE)
        return self.settings.dice_tolerance

    @property
    def done(self) -> float:
        """The share of the budget that is spent."""
        if not self.settings.steps:
            return self._time_spent
        by_steps = self.progress.step / self.settings.steps
        # The clock counts only from half time, at double speed. Steps that fit the time limit then
        # always lead it, and a run whose steps do not fit still gets its CRF and its falling rate.
        by_clock = 2 * self._time_spent - 1
        return min(max(by_steps, by_clock), 1.0)

    @property
    def seconds_left(self) -> float:
        by_clock = self.settings.seconds - self.progress.seconds
        if not self.settings.steps:
            return by_clock
        seconds_per_step = self._training_seconds / max(self.progress.step, 1)
        steps_left = self.settings.steps - self.progress.step
        return min(by_clock, seconds_per_step * steps_left)

    @property
    def rate_factor(self) -> float:
        """The share of the peak learning rate for the next step.

        It follows a short ramp, and then a straight line down to nearly zero, which leaves nothing for an average of
        the weights to gain. The papers' rate is fixed.
        """
        if self.settings.optimizer == "adam":
            return 1.0
        ramp = max(self.done / _RAMP_SHARE, (self.progress.step + 1) / _RAMP_STEPS)
        return min(ramp, 1.0) * max(1 - self.done, _LOWEST_RATE_FACTOR)

    @property
    def wants_crf(self) -> bool:
        """Whether the next step trains through the CRF. Once true, it stays so."""
        if self.settings.crf == "none":
            return False
        if self.progress.crf_steps > 0:
            return True
        is_last_step = self.progress.step + 1 == self.settings.steps
        return self.done >= self.settings.warm_up or is_last_step or self.has_stalled

    @property
    def chooses_anew(self) -> bool:
        """Whether the choice of the best model starts again with the next step, the first to train the CRF."""
        return self.wants_crf and self.progress.crf_steps == 0

    @property
    def has_stalled(self) -> bool:
        if self.on_strokes:
            return False
        return self.progress.stale_validations >= self.settings.patience

    @property
    def is_over(self) -> bool:
        """Whether the run has ended. However short the budget, the whole model gets at least one step."""
        whole_model_steps = self.progress.step if self.settings.crf == "none" else self.progress.crf_steps
        return whole_model_steps > 0 and (self.done >= 1 or self.has_stalled)

    @property
    def wants_validation(self) -> bool:
        fewest, most = self.progress.validation_gaps
        steps = len(self.progress.losses)
        is_due = steps >= fewest and self.done >= self.progress.validated_at + 1 / VALIDATIONS
        return is_due or steps >= most or self.is_over

    def uncharged(self, reading: float) -> float:
        """How many of the seconds spent on reading the data do not count against the budget.

        If all of them did, a large data set could use it up before the first step.
        """
        budget_left = self.settings.seconds - self.progress.seconds
        most_charged = max(budget_left / 2, _READING_SECONDS_ALWAYS_CHARGED)
        return max(reading - most_charged, 0.0)

    @property
    def _training_seconds(self) -> float:
        return self.progress.seconds - self.progress.seconds_before_training

    @property
    def _time_spent(self) -> float:
        """The share of the time for training that is gone. Time for the last validations is set aside."""
        available = self.settings.seconds - self.progress.seconds_before_training - self.progress.seconds_to_validate
        if available <= 0:
            return 1.0
        extra_share = min(self.progress.whole_validation_steps / max(self.progress.step, 1), WHOLE_VALIDATION_SHARE)
        return min(self._training_seconds * (1 + extra_share) / available, 1.0)
