"""Progress on standard error: a live bar in a terminal, and plain lines in a log."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, track

_Item = TypeVar("_Item")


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


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(max(seconds, 0))))
