"""Scores many settings on many cases, side by side.

One refinement on each core is faster than all cores on one, as the metrics use a single core.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from threading import Event
from typing import Any, Self

import numpy as np
import torch

from densefield.devices import SharedCores, affordable_jobs
from densefield.metrics.target import TargetMetric
from densefield.refinement.options import RefineSettings
from densefield.tuning.cases import LabelledCase

# A batch has at least this many lattices for each case, so this many workers can always be kept busy.
_LATTICES_IN_BATCH = 4


class Workers:
    def __init__(self, goal: TargetMetric, jobs: int, *, in_millimetres: bool) -> None:
        self._goal, self._in_millimetres, self._pool = goal, in_millimetres, SharedCores(jobs)
        self._stopped = Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._pool.__exit__()

    def spacing(self, case: LabelledCase) -> list[float] | None:
        """Distances are in one unit for all the cases."""
        return case.refiner.spacing.tolist() if self._in_millimetres else None

    def refine(self, cases: Sequence[LabelledCase], trials: Sequence[RefineSettings]) -> list[list[np.ndarray]]:
        """For each trial, each case's tally. Neighbouring trials with the same θα and θβ share a lattice."""

        def on_one_lattice(case: LabelledCase, group: list[RefineSettings]) -> list[np.ndarray]:
            filters: dict = {}
            running = (trial for trial in group if not self._stopped.is_set())
            return [self._tally(case, case.refiner.logits(case.refiner.complete(trial), filters)) for trial in running]

        groups = [list(group) for _, group in groupby(trials, lambda one: (one.position_sigma, one.feature_sigma))]
        return self._each(on_one_lattice, cases, groups if len(groups) > 1 else [[trial] for trial in trials])

    def threshold(self, cases: Sequence[LabelledCase], values: Sequence[float], now: float) -> list[list[np.ndarray]]:
        """The same for plain thresholds. The cases' logits are undecided at the threshold `now`."""
        return self._each(lambda case, value: [self._tally(case, case.thresholded(value, now))], cases, values)

    def _tally(self, case: LabelledCase, logits: np.ndarray) -> np.ndarray:
        return self._goal.tally(case.labels(logits), case.truth, self.spacing(case))

    def _each(
        self,
        work: Callable[[LabelledCase, Any], list[np.ndarray]],
        cases: Sequence[LabelledCase],
        groups: Sequence[Any],
    ) -> list[list[np.ndarray]]:
        futures = [[self._pool.submit(work, case, group) for case in cases] for group in groups]
        return [list(tallies) for row in futures for tallies in zip(*(one.result() for one in row), strict=True)]


def usual_jobs(cases: Sequence[LabelledCase], settings: RefineSettings, device: torch.device) -> int:
    """One for each core, as far as there is work for them and memory for their largest lattices."""
    if device.type != "cpu":
        return 1
    largest = max(case.refiner.worst_bytes(settings.reference) for case in cases)
    return affordable_jobs(_LATTICES_IN_BATCH * len(cases), largest)
