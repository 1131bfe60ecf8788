"""One course of training for all the arms of a split: the same learning rate at every step, and the same end.

The first CNN warms up first, and the step at which it stops fixes the split's `Timetable`. Every arm then
follows that timetable.
"""

import math
from dataclasses import dataclass
from typing import Self

from densefield.training.schedule import Schedule


@dataclass(frozen=True)
class Timetable:
    """How long the arms of one split train."""

    budget: int  # the most steps that an arm may take
    turn: int  # the step at which the first CNN's warm-up ended
    steps: int  # the steps that every arm takes, warm-up included

    @classmethod
    def after(cls, turn: int, budget: int, warm_up: float) -> Self:
        """Return the timetable for a warm-up that took `turn` steps. `warm_up` is its share of the training."""
        if turn >= _longest_warm_up(warm_up, budget):
            return cls(budget, turn, steps=budget)
        if not warm_up:
            return cls(budget, turn, steps=turn)
        # The warm-up ended early. The whole is shortened so that the warm-up keeps its share.
        return cls(budget, turn, steps=min(_round_up(turn / warm_up), budget))

    @property
    def has_stalled(self) -> bool:
        """Whether training ends before the budget does, because validation stopped improving."""
        return self.steps < self.budget

    def done(self, step: int) -> float:
        """Return how far the learning rate has decayed at `step`, from 0 to 1."""
        if step <= self.turn or not self.has_stalled:
            return step / self.budget
        # What a shortened warm-up left of the decay is spread over the steps after it.
        decay_left = 1 - self.turn / self.budget
        return 1 - decay_left * (self.steps - step) / (self.steps - self.turn)


@dataclass(frozen=True)
class WarmUpSchedule(Schedule):
    """The schedule of the first CNN's warm-up, which ends early if validation stops improving.

    In a comparison with no warm-up, this is all of that CNN's training.
    """

    @property
    def is_over(self) -> bool:
        last_step = _longest_warm_up(self.settings.warm_up, self.settings.steps or 0)
        return self.progress.step >= last_step or self.has_stalled


@dataclass(frozen=True)
class ArmSchedule(Schedule):
    """The schedule of a run that follows a timetable, and never stops early."""

    timetable: Timetable
    attach: int  # from this step on it trains any CRF, and only from there can its best model come
    until: int  # its last step

    @property
    def done(self) -> float:
        return self.timetable.done(self.progress.step)

    @property
    def wants_crf(self) -> bool:
        return self.settings.crf != "none" and self.progress.step >= self.attach

    @property
    def chooses_anew(self) -> bool:
        # This holds for a CNN too, or it would get to choose from more models than the CRFs do.
        return self.progress.step == self.attach

    @property
    def has_stalled(self) -> bool:
        return False

    @property
    def is_over(self) -> bool:
        return self.progress.step >= self.until

    @property
    def wants_validation(self) -> bool:
        return super().wants_validation or self.progress.step == self.timetable.turn


def end_of_warm_up(share: float, steps: int) -> int:
    """Return the last step of a warm-up, which leaves the CRF at least one."""
    return min(_round_up(share * steps), steps - 1)


def _longest_warm_up(share: float, budget: int) -> int:
    """Return the step at which the first CNN's first run ends, unless it stalls."""
    end = end_of_warm_up(share, budget)
    if end == 0:
        return budget
    return end


def _round_up(steps: float) -> int:
    """Round up, but not for an error in the last digits: 0.07 × 100 is a little over 7."""
    return math.ceil(round(steps, 9))
