"""Runs work beside the window, and turns its errors into messages."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from napari.utils.notifications import notification_manager, show_error
from qtpy.QtCore import QObject, Signal

from densefield.datasets.loading import with_notes


class Jobs(QObject):
    """Each job has a thread of its own. napari's workers share a pool, which a training could fill for minutes."""

    message = Signal(str)
    _arrived = Signal(object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.running = 0
        self._arrived.connect(self.attempt)

    def start(
        self, work: Callable[[], Any], on_result: Callable[[Any], None], on_end: Callable[[], None] | None = None
    ) -> None:
        """Call `work` on a thread. On the window's, call `on_result` if it succeeds, and then `on_end` anyhow."""

        def run() -> None:
            try:
                self.in_window(partial(on_result, work()))
            except Exception as error:
                self.in_window(partial(self.report, error))
            self.in_window(partial(self._end, on_end))

        self.running += 1
        threading.Thread(target=run, name="densefield-viewer").start()

    def in_window(self, call: Callable[[], None]) -> None:
        """From any thread, have the window's thread make a call."""
        with suppress(RuntimeError):  # the panel has been closed
            self._arrived.emit(call)

    def report(self, error: Exception) -> None:
        text = with_notes(error) or type(error).__name__
        self.message.emit(text)
        if isinstance(error, ValueError | OSError):  # a user's mistake, which needs no traceback
            show_error(text)
        else:
            notification_manager.receive_error(type(error), error, error.__traceback__)

    def attempt(self, call: Callable[[], None]) -> None:
        """Make a call on this thread, and report its error."""
        try:
            call()
        except Exception as error:
            self.report(error)

    def _end(self, on_end: Callable[[], None] | None) -> None:
        self.running -= 1
        if on_end is not None:
            on_end()
