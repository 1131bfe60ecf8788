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


def note(text: str, *, show: bool) -> None:
    _console(show).print(text)


def counted(items: Sequence[_Item], task: str, *, show: bool) -> Iterable[_Item]:
    """The items, with a bar that advances as they are used. A log gets one line with their number."""
    console = _console(show)
    if not console.is_terminal:
        console.print(f"{task}: {len(items)}")
    has_bar = show and console.is_terminal
    return track(items, task, console=console, transient=True, disable=not has_bar)


class _Display:
    """A bar that is live inside a `with` block, and notes above it. Without `show` it prints nothing."""

    def __init__(self, *, show: bool) -> None:
        self.show = show
        self._console = _console(show)
        has_bar = show and self._console.is_terminal
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not has_bar,
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def note(self, text: str) -> None:
        self._console.print(text)

    def _move_bar(self, share: float, text: str) -> None:
        self._bar.update(self._task, completed=share, description=escape(text))


class TrainingDisplay(_Display):
    """A bar for a run's budget, and a line for each validation."""

    def step(self, step: int, done: float, seconds_left: float) -> None:
        self._move_bar(done, f"step {step}, {_clock(seconds_left)} left")

    def validation(self, row: Mapping[str, Any], seconds_left: float, *, is_best: bool, score: str = "Dice") -> None:
        """Show a row of the run's history."""
        mark = "(kept)" if is_best else ""
        self.note(
            f"step {row['step']:>6}  loss {row['training_loss']:.3f}  validation {score} {row['validation_dice']:.4f} "
            f"{mark:<6}  {_clock(seconds_left)} left"
        )


class ArmDisplay(TrainingDisplay):
    """One line for each arm of a comparison. Processes that share a terminal can have no bar."""

    def __init__(self, title: str, *, show: bool, has_bar: bool) -> None:
        super().__init__(show=show and has_bar)
        self._title = title
        self._outcome_console = _console(show)
        self._started = time.monotonic()

    def step(self, step: int, done: float, seconds_left: float) -> None:
        self._move_bar(done, f"{self._title}: step {step}")

    def note(self, text: str) -> None:
        """Show nothing, as the account of an arm's training is in its folder."""

    def finish(self, outcome: str) -> None:
        elapsed = time.monotonic() - self._started
        self._outcome_console.print(f"{self._title}: {outcome} ({_clock(elapsed)})")


class SearchDisplay(_Display):
    """A bar for the trials of a search, with the best score so far. A log gets a line for each tenth of them."""

    def __init__(self, metric: str, trials: int, no_crf: float, *, show: bool) -> None:
        super().__init__(show=show)
        self._metric = metric
        self._trials = trials
        self._no_crf = no_crf
        self._tenths_logged = 0

    def advance(self, done: int, best: float) -> None:
        text = f"trial {done} of {self._trials}: best {self._metric} {best:.4f}, no CRF {self._no_crf:.4f}"
        self._move_bar(done / self._trials, text)
        tenths = 10 * done // self._trials
        if not self._console.is_terminal and tenths > self._tenths_logged:
            self._tenths_logged = tenths
            self.note(text)


class CountDisplay(_Display):
    """A bar for `total` items, of which `done` were finished before this run.

    Without `counts` it shows only their share, and without `estimates` no time left.
    """

    def __init__(
        self, task: str, total: int, done: int, *, show: bool, counts: bool = True, estimates: bool = True
    ) -> None:
        super().__init__(show=show)
        self._title = task
        self._total = total
        self._done = done
        self._done_at_start = done
        self._shows_counts = counts
        self._shows_estimate = estimates
        self._started = time.monotonic()
        self._logged_at = self._started
        self._move_bar(done / max(total, 1), task)
        if done:
            self.note(f"{task}: resuming after {done:,} of {total:,}")
        elif not self._console.is_terminal:
            heading = f"{task}: {total:,}" if counts else task
            self.note(heading)

    def advance(self, count: int = 1) -> None:
        self._done += count
        share = self._done / self._total
        now = time.monotonic()
        if self._shows_counts:
            text = f"{self._title}: {self._done:,} of {self._total:,}"
        else:
            text = f"{self._title}: {share:.0%}"
        if self._shows_estimate:
            seconds_per_item = (now - self._started) / (self._done - self._done_at_start)
            text += f", {_clock(seconds_per_item * (self._total - self._done))} left"
        self._move_bar(share, text)
        if not self._console.is_terminal and now - self._logged_at > _SECONDS_BETWEEN_LINES:
            self._logged_at = now
            self.note(text)


def _clock(seconds: float) -> str:
    """The seconds as H:MM:SS."""
    return str(timedelta(seconds=round(max(seconds, 0))))
