"""Hold back Ctrl+C during a short step that an exception at any point would leave broken."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def signals_deferred() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [one for one in (signal.SIGINT, signal.SIGTERM) if is_main and callable(signal.getsignal(one))]
    caught: set[int] = set()
    try:
        with ExitStack() as handlers:
            for number in numbers:
                handlers.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, lambda number, _: caught.add(number))
            yield
    finally:
        for missed in caught:
            signal.raise_signal(missed)
