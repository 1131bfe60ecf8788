"""Score many settings on many cases, side by side.

One refinement on each core is faster than all cores on one, as the metrics use a single core.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from threading import Event
from typing import Self, TypeVar

import numpy as np

from densefield.devices import SharedCores, affordable_jobs
from densefield.metrics.target import TargetMetric
from densefield.refinement.options import RefineSettings
from densefield.refinement.refiner import FilterCache
from densefield.tuning.cases import LabelledCase

# A batch has at least this many lattices for each case, so this many workers can always be kept busy.
_LATTICES_IN_BATCH = 4

_Task = TypeVar("_Task")


class Workers:
    """A pool of threads that turn settings into tallies, from which the goal's score is pooled over the cases."""

    def __init__(self, goal: TargetMetric, jobs: int, *, in_millimetres: bool) -> None:
        self._goal = goal
        self._in_millimetres = in_millimetres
        self._pool = SharedCores(jobs)
        self._stopped = Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._pool.__exit__()

    def spacing(self, case: LabelledCase) -> list[float] | None:
        """The spacing for a case's distances, which must be in one unit for all the cases."""
        if not self._in_millimetres:
            return None
        return case.refiner.spacing.tolist()

    def refine(self, cases: Sequence[LabelledCase], trials: Sequence[RefineSettings]) -> list[list[np.ndarray]]:
        """For each trial, each case's tally. Neighbouring trials with the same θα and θβ share a lattice."""
        lattice_sigmas = attrgetter("position_sigma", "feature_sigma")
        groups = [list(group) for _, group in groupby(trials, lattice_sigmas)]
        if len(groups) == 1:  # which would leave workers idle
            groups = [[trial] for trial in trials]
        return self._run(self._refine_on_one_lattice, cases, groups)

    def threshold(
        self, cases: Sequence[LabelledCase], thresholds: Sequence[float], current: float
    ) -> list[list[np.ndarray]]:
        """For each plain threshold, each case's tally. The cases' logits are undecided at the `current` one."""

        def apply_threshold(case: LabelledCase, threshold: float) -> list[np.ndarray]:
            return [self._tally(case, case.thresholded(threshold, current))]

        return self._run(apply_threshold, cases, thresholds)

    def _refine_on_one_lattice(self, case: LabelledCase, trials: list[RefineSettings]) -> list[np.ndarray]:
        cache: FilterCache = {}
        tallies = []
        for trial in trials:
            if self._stopped.is_set():
                break
            settings = case.refiner.complete(trial)
            tallies.append(self._tally(case, case.refiner.logits(settings, cache)))
        return tallies

    def _tally(self, case: LabelledCase, logits: np.ndarray) -> np.ndarray:
        return self._goal.tally(case.labels(logits), case.truth, self.spacing(case))

    def _run(
        self,
        work: Callable[[LabelledCase, _Task], list[np.ndarray]],
        cases: Sequence[LabelledCase],
        tasks: Sequence[_Task],
    ) -> list[list[np.ndarray]]:
        """Run each task on each case. A task gives a tally for each of its trials, and the result is by trial."""
        futures_by_task = []
        for task in tasks:
            futures_by_task.append([self._pool.submit(work, case, task) for case in cases])
        tallies_by_trial = []
        for futures in futures_by_task:
            tallies_by_case = [future.result() for future in futures]
            tallies_by_trial += [list(tallies) for tallies in zip(*tallies_by_case, strict=True)]
        return tallies_by_trial


def usual_jobs(cases: Sequence[LabelledCase], settings: RefineSettings, device: str) -> int:
    """One worker for each core, as far as there is work for them and memory for their largest lattices."""
    if device != "cpu":
        return 1
    largest = max(case.refiner.worst_bytes(settings.reference) for case in cases)
    return affordable_jobs(_LATTICES_IN_BATCH * len(cases), largest)
