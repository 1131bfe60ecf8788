"""What ranks say to each other. A process that trains alone is a group of one, and needs no network.

Gradients aside, everything passes through one kind of exchange. So a rank that fails can put its error into
whichever exchange the others come to next.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from torch import distributed

from densefield.training.distributed.errors import LostContactError, ReportedElsewhereError, portable

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass
class _Failure:
    error: Exception


class _OtherRankFailedError(Exception):
    """Its argument is that rank's error."""


class Ranks:
    """Every rank must call the same methods in the same order."""

    def __init__(self, group: "distributed.ProcessGroup | None" = None) -> None:
        self._group = group
        self.rank = 0 if group is None else group.rank()
        self.count = 1 if group is None else group.size()
        self.is_first = self.rank == 0
        self._can_exchange = True
        self._warned: set[str] = set()

    def gather(self, value: _Item) -> list[_Item]:
        """Each rank's value, in the order of the ranks."""
        values = self._exchange(value)
        for failure in values:
            if isinstance(failure, _Failure):
                raise _OtherRankFailedError(failure.error)
        return values

    def from_first(self, work: Callable[[], _Result]) -> _Result:
        """The first rank does the work, and all wait for its result."""
        values: list[Any] = self.gather(work() if self.is_first else None)
        return values[0]

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Each item is worked on by one rank, and every rank gets every result, in order, with its warnings."""
        if self.count == 1:
            yield from map(work, items)
            return
        remaining = iter(items)
        while round_ := list(islice(remaining, self.count)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                own = [work(item) for item in round_[self.rank : self.rank + 1]]
            for results, messages in self.gather((own, [str(warning.message) for warning in caught])):
                for message in messages:
                    if message not in self._warned:
                        self._warned.add(message)
                        warnings.warn(message, stacklevel=2)
                yield from results

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """For a block that communicates, in which the others would never hear of an error."""
        could_exchange, self._can_exchange = self._can_exchange, self.count == 1
        try:
            yield
        except RuntimeError as error:
            # Gloo has no exception of its own.
            if self.count == 1 or not re.search("gloo|nccl|connection|timed out", str(error), re.IGNORECASE):
                raise
            detail = f"\n{error}" if "NCCL" in str(error) else ""  # which may be a fault in its set-up
            # One voice is enough, but it may be the first rank that has gone.
            raise (LostContactError if self.rank < 2 else ReportedElsewhereError)(
                f"Rank {self.rank} of {self.count} lost contact with another, which may have been killed or run "
                f"out of memory. Add --resume to go on from the last checkpoint.{detail}"
            ) from error
        self._can_exchange = could_exchange

    @contextmanager
    def failing_together(self, undo: Callable[[], None] = lambda: None) -> Iterator[None]:
        """An error on any rank ends the block on all. The first rank calls `undo` and raises that error."""
        try:
            with warnings.catch_warnings(action="ignore") if self.rank else nullcontext():
                yield
            self.gather(None)
        except Exception as error:
            cause = error.args[0] if isinstance(error, _OtherRankFailedError) else error
            if cause is error and self._can_exchange and self.count > 1:
                with suppress(LostContactError, ReportedElsewhereError):
                    self._exchange(_Failure(portable(error, self.rank)))
            # As after Ctrl-C or a kill, what is done stays for resuming.
            if self.is_first and not isinstance(error, LostContactError):
                undo()
            if not self._can_exchange:
                raise
            # A launcher kills all ranks as soon as one ends.
            with suppress(LostContactError, ReportedElsewhereError):
                self._exchange(None)
            if not self.is_first:
                raise ReportedElsewhereError(str(cause)) from None
            if cause is error:
                raise
            raise cause from None

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            with self.in_step():
                distributed.all_gather_object(values, value, self._group)
        return values
