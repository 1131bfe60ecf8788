"""Hold back Ctrl+C during a short step that an exception at any point would leave broken."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Handle an interrupt or a request to terminate only when the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python runs signal handlers only in the main thread
        return
    deferred: set[int] = set()
    try:
        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if callable(handler):
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, lambda received, frame: deferred.add(received))
            yield
    finally:
        for received in deferred:
            signal.raise_signal(received)
