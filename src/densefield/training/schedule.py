"""How far a run has come, and what that means for the learning rate, the CRF and when to stop."""

from dataclasses import dataclass, field
from typing import Any

from densefield.training.settings import TrainingSettings

_RAMP = 0.02
VALIDATIONS = 20
_BRIEF_READING = 300  # seconds
STEPS_BETWEEN_VALIDATIONS = (20, 500)


@dataclass
class Progress:
    """Everything about a run that changes, besides its tensors."""

    step: int = 0
    crf_steps: int = 0
    extra_batches: int = 0  # drawn by ranks besides the first, whose number may change on resuming
    seconds: float = 0.0
    seconds_before_training: float = 0.0
    seconds_to_validate: float = 0.0
    losses: list[float] = field(default_factory=list)  # since the last validation
    validated_at: float = 0.0  # as a share of the budget
    stale_validations: int = 0
    best_step: int | None = None
    best_dice: float = 0.0
    best_loss: float | None = None
    lowest_loss: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)

    def record(self, row: dict[str, Any], done: float) -> bool:
        """Take in a validation, and say whether its model is the best so far."""
        dice, loss = row["validation_dice"], row["validation_loss"]
        is_best = self.best_loss is None or (dice, -loss) > (self.best_dice, -self.best_loss)
        # Dice stays at zero until a small structure is first found, so a falling loss counts as progress.
        is_lowest = self.lowest_loss is None or loss < self.lowest_loss
        if is_best:
            self.best_step, self.best_dice, self.best_loss = self.step, dice, loss
        if is_lowest:
            self.lowest_loss = loss
        self.stale_validations = 0 if is_best or is_lowest else self.stale_validations + 1
        self.history.append(row)
        self.losses, self.validated_at = [], done
        return is_best

    def forget_best(self) -> None:
        self.best_loss = self.lowest_loss = None
        self.stale_validations = 0


@dataclass(frozen=True)
class Schedule:
    """With a number of steps that fits the time limit, nothing depends on the clock."""

    settings: TrainingSettings
    progress: Progress

    @property
    def done(self) -> float:
        """The share of the budget that is spent."""
        if self.settings.steps:
            # The clock counts only from half time, at double speed. Steps that fit the time limit then
            # always lead it, and a run whose steps do not fit still gets its CRF and its falling rate.
            return min(max(self.progress.step / self.settings.steps, 2 * self._time_spent - 1), 1.0)
        return self._time_spent

    @property
    def seconds_left(self) -> float:
        by_clock = self.settings.seconds - self.progress.seconds
        if not self.settings.steps:
            return by_clock
        steps_left = self.settings.steps - self.progress.step
        return min(by_clock, self._training_seconds / max(self.progress.step, 1) * steps_left)

    @property
    def rate_factor(self) -> float:
        """A short ramp, then a straight line down to nearly zero. The papers' rate is fixed."""
        if self.settings.optimizer == "adam":
            return 1.0
        ramp = max(self.done / _RAMP, (self.progress.step + 1) / 100)
        return min(ramp, 1.0) * max(1 - self.done, 0.01)

    @property
    def wants_crf(self) -> bool:
        """Whether the next step trains through the CRF. Once true, it stays so."""
        settings, progress = self.settings, self.progress
        last_step = progress.step + 1 == settings.steps
        warm_up_over = self.done >= settings.warm_up or last_step or self.has_stalled
        return settings.crf != "none" and (progress.crf_steps > 0 or warm_up_over)

    @property
    def chooses_anew(self) -> bool:
        """Whether no model before the next step may be the one that is kept, as its CRF was not trained with it."""
        return self.wants_crf and self.progress.crf_steps == 0

    @property
    def has_stalled(self) -> bool:
        return self.progress.stale_validations >= self.settings.patience

    @property
    def is_over(self) -> bool:
        """However short the budget, the whole model gets at least one step."""
        trained = self.progress.step if self.settings.crf == "none" else self.progress.crf_steps
        return trained > 0 and (self.done >= 1 or self.has_stalled)

    @property
    def wants_validation(self) -> bool:
        fewest, most = STEPS_BETWEEN_VALIDATIONS
        steps = len(self.progress.losses)
        due = steps >= fewest and self.done >= self.progress.validated_at + 1 / VALIDATIONS
        return due or steps >= most or self.is_over

    def uncharged(self, reading: float) -> float:
        """Of the seconds spent on the data, those that the budget is spared. A large data set could use it all up."""
        return max(reading - max((self.settings.seconds - self.progress.seconds) / 2, _BRIEF_READING), 0.0)

    @property
    def _training_seconds(self) -> float:
        return self.progress.seconds - self.progress.seconds_before_training

    @property
    def _time_spent(self) -> float:
        """The share of the time for training that is gone. Time for a last validation is set aside."""
        available = self.settings.seconds - self.progress.seconds_before_training - self.progress.seconds_to_validate
        return min(self._training_seconds / available, 1.0) if available > 0 else 1.0
