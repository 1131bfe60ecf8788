"""Progress on standard error: a live bar in a terminal, and plain lines in a log."""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, track

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LINES = 10


@cache  # bars can be nested only on one console
def _console(show: bool) -> Console:
    return Console(stderr=True, quiet=not show, markup=False, emoji=False, highlight=False, soft_wrap=True)


def counted(items: Sequence[_Item], task: str, *, show: bool) -> Iterable[_Item]:
    console = _console(show)
    if not console.is_terminal:
        console.print(f"{task}: {len(items)}")
    return track(items, task, console=console, transient=True, disable=not (show and console.is_terminal))


class _Display:
    def __init__(self, *, show: bool) -> None:
        self.show, self._console = show, _console(show)
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not (show and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def note(self, text: str) -> None:
        self._console.print(text)


class TrainingDisplay(_Display):
    def step(self, step: int, done: float, seconds_left: float) -> None:
        self._bar.update(self._task, completed=done, description=f"step {step}, {_clock(seconds_left)} left")

    def validation(self, row: Mapping[str, Any], seconds_left: float, *, is_best: bool) -> None:
        self.note(
            f"step {row['step']:>6}  loss {row['training_loss']:.3f}  validation Dice {row['validation_dice']:.4f}"
            f"{' (best)' if is_best else ' ' * 7}  {_clock(seconds_left)} left"
        )


class ArmDisplay(TrainingDisplay):
    """One line for each arm of a comparison. Processes that share a terminal can have no bar."""

    def __init__(self, title: str, *, show: bool, has_bar: bool) -> None:
        super().__init__(show=show and has_bar)
        self._title, self._lines, self._started = title, _console(show), time.monotonic()

    def step(self, step: int, done: float, seconds_left: float) -> None:
        self._bar.update(self._task, completed=done, description=escape(f"{self._title}: step {step}"))

    def note(self, text: str) -> None:
        """The account of an arm's training is in its folder."""

    def finish(self, outcome: str) -> None:
        self._lines.print(f"{self._title}: {outcome} ({_clock(time.monotonic() - self._started)})")


class SearchDisplay(_Display):
    def __init__(self, metric: str, trials: int, no_crf: float, *, show: bool) -> None:
        super().__init__(show=show)
        self._metric, self._trials, self._no_crf, self._tenths = metric, trials, no_crf, 0

    def advance(self, done: int, best: float) -> None:
        text = f"trial {done} of {self._trials}: best {self._metric} {best:.4f}, no CRF {self._no_crf:.4f}"
        self._bar.update(self._task, completed=done / self._trials, description=text)
        if not self._console.is_terminal and 10 * done // self._trials > self._tenths:
            self._tenths = 10 * done // self._trials
            self.note(text)


class CountDisplay(_Display):
    """Of `total` items, `done` were finished before this run.

    Without `counts` it shows only their share, and without `estimates` no time left.
    """

    def __init__(
        self, task: str, total: int, done: int, *, show: bool, counts: bool = True, estimates: bool = True
    ) -> None:
        super().__init__(show=show)
        self._title, self._total, self._counts, self._estimates = task, total, counts, estimates
        self._before = self._done = done
        self._started = self._logged = time.monotonic()
        self._bar.update(self._task, completed=done / total, description=escape(task))
        if done:
            self.note(f"{task}: resuming after {done:,} of {total:,}")
        elif not self._console.is_terminal:
            self.note(f"{task}: {total:,}" if counts else task)

    def advance(self, count: int = 1) -> None:
        self._done += count
        now = time.monotonic()
        left = (now - self._started) * (self._total - self._done) / (self._done - self._before)
        state = f"{self._done:,} of {self._total:,}" if self._counts else f"{self._done / self._total:.0%}"
        text = f"{self._title}: {state}" + f", {_clock(left)} left" * self._estimates
        self._bar.update(self._task, completed=self._done / self._total, description=escape(text))
        if not self._console.is_terminal and now - self._logged > _SECONDS_BETWEEN_LINES:
            self._logged = now
            self.note(text)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(max(seconds, 0))))
