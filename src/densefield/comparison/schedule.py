"""One course of training for all the arms of a split: the same rate at every step, and the same end."""

import math
from dataclasses import dataclass
from typing import Self

from densefield.training.schedule import Schedule


def end_of_warm_up(share: float, steps: int) -> int:
    """The CRF gets at least one step."""
    return min(math.ceil(round(share * steps, 9)), steps - 1)


@dataclass(frozen=True)
class WarmUpSchedule(Schedule):
    """The first CNN's warm-up, which ends early if validation stops improving. With no warm-up, all its training."""

    @property
    def is_over(self) -> bool:
        return self.progress.step >= _latest_turn(self.settings.warm_up, self.settings.steps or 0) or self.has_stalled


@dataclass(frozen=True)
class Timetable:
    """Of a `budget` of steps, the lead took `turn`, and every arm takes `steps`."""

    budget: int
    turn: int
    steps: int

    @classmethod
    def after(cls, turn: int, budget: int, warm_up: float) -> Self:
        """A warm-up that ended early is still its share of the whole."""
        if turn >= _latest_turn(warm_up, budget):
            return cls(budget, turn, budget)
        return cls(budget, turn, min(math.ceil(round(turn / warm_up, 9)), budget) if warm_up else turn)

    @property
    def has_stalled(self) -> bool:
        return self.steps < self.budget

    def done(self, step: int) -> float:
        """The share of the rate's fall. What the lead left of it is spread over the steps after the turn."""
        if step <= self.turn or not self.has_stalled:
            return step / self.budget
        return 1 - (1 - self.turn / self.budget) * (self.steps - step) / (self.steps - self.turn)


@dataclass(frozen=True)
class ArmSchedule(Schedule):
    """Runs to the step `until`. From `attach` on it trains any CRF, and only from there can a model be chosen."""

    timetable: Timetable
    attach: int
    until: int

    @property
    def done(self) -> float:
        return self.timetable.done(self.progress.step)

    @property
    def wants_crf(self) -> bool:
        return self.settings.crf != "none" and self.progress.step >= self.attach

    @property
    def chooses_anew(self) -> bool:
        """A CNN too, or it would get to choose from more models than the CRFs do."""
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


def _latest_turn(warm_up: float, budget: int) -> int:
    return end_of_warm_up(warm_up, budget) or budget
