"""What ranks say to each other. A process that trains alone is a group of one, and needs no network.

Gradients aside, everything passes through one kind of exchange. So a rank that fails can put its error into
whichever exchange the others come to next.
"""

import re
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
        self.rank = 0
        self.count = 1
        if group is not None:
            # Gloo's threads end only with their group, and one that still runs as Python exits aborts the process.
            # So torch alone keeps the group alive, even if a traceback outlives the run and holds this object.
            self._group = weakref.ref(group)
            self.rank = group.rank()
            self.count = group.size()
        self.is_first = self.rank == 0
        self._can_exchange = True
        self._warned: set[str] = set()

    def gather(self, value: _Item) -> list[_Item]:
        """Each rank's value, in the order of the ranks."""
        values = self._exchange(value)
        for received in values:
            if isinstance(received, _Failure):
                raise _OtherRankFailedError(received.error)
        return values

    def from_first(self, work: Callable[[], _Result]) -> _Result:
        """The first rank does the work, and all wait for its result."""
        result: Any = None
        if self.is_first:
            result = work()
        return self.gather(result)[0]

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Each item is worked on by one rank, and every rank gets every result, in order, with its warnings."""
        if self.count == 1:
            yield from map(work, items)
            return
        remaining = iter(items)
        while True:
            one_for_each_rank = list(islice(remaining, self.count))
            if not one_for_each_rank:
                return
            results = []
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                if self.rank < len(one_for_each_rank):
                    results.append(work(one_for_each_rank[self.rank]))
            messages = [str(warning.message) for warning in caught]
            for rank_results, rank_messages in self.gather((results, messages)):
                self._warn_once(rank_messages)
                yield from rank_results

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Mark a block that communicates, from which an error could never reach the other ranks."""
        could_exchange = self._can_exchange
        self._can_exchange = self.count == 1
        try:
            yield
        except RuntimeError as error:
            # Gloo has no exception of its own.
            if self.count == 1 or not re.search("gloo|nccl|connection|timed out", str(error), re.IGNORECASE):
                raise
            message = (
                f"Rank {self.rank} of {self.count} lost contact with another, which may have been killed or run "
                "out of memory. Add --resume to go on from the last checkpoint."
            )
            if "NCCL" in str(error):  # which may be a fault in its set-up
                message += f"\n{error}"
            # One report would be enough, but it may be the first rank that has gone.
            if self.rank < 2:
                raise LostContactError(message) from error
            raise ReportedElsewhereError(message) from error
        self._can_exchange = could_exchange

    @contextmanager
    def failing_together(self, undo: Callable[[], None] = lambda: None) -> Iterator[None]:
        """An error on any rank ends the block on all. The first rank calls `undo` and raises that error."""
        try:
            with ExitStack() as stack:
                if not self.is_first:
                    stack.enter_context(warnings.catch_warnings(action="ignore"))
                yield
            self.gather(None)
        except Exception as error:
            cause = error
            if isinstance(error, _OtherRankFailedError):
                cause = error.args[0]
            elif self._can_exchange and self.count > 1:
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

    def _warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=3)

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            with self.in_step():
                distributed.all_gather_object(values, value, self._group())
        return values
