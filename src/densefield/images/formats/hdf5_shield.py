"""Keep failures away from HDF5: a write that fails inside it, as on a full disk, crashes the interpreter."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from densefield.images.formats.signals import signals_deferred

RunStep = Callable[[Callable[[Any], object]], None]


@contextmanager
def shielded_file(path: Path) -> Iterator[RunStep]:
    """Create an HDF5 file, and yield a function that runs a step on it and then raises any error from the disk.

    Signals are deferred during a step: Ctrl+C would raise inside the Python code that HDF5 calls, and fail its write.
    """
    import h5py

    def run(step: Callable[[Any], object]) -> None:
        with signals_deferred():
            step(file)
        stream.raise_failure()

    file = None
    with _UnfailingFile(path) as stream:
        try:
            with signals_deferred():
                file = h5py.File(stream, "w")
            yield run
        finally:
            with signals_deferred():
                if file is not None:
                    file.close()
        stream.raise_failure()


class _UnfailingFile(io.FileIO):
    """A file that hides its first failure from HDF5, and keeps it for `raise_failure`.

    Later writes go to memory, where HDF5 can read them back until it has closed the file.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def write(self, content: Any) -> int:
        content = memoryview(content).cast("B")
        start = self.tell()
        end = start + len(content)
        try:
            while not self._failure and self.tell() < end:
                super().write(content[self.tell() - start :])
        except OSError as error:
            self._failure = OSError(*error.args)  # without the traceback, which holds HDF5's buffer
        if self._failure:
            self._unwritten.append((start, bytes(content)))
            self.seek(end)
        return len(content)

    def readinto(self, buffer: Any) -> int:
        buffer = memoryview(buffer).cast("B")
        start = self.tell()
        end = start + len(buffer)
        count = super().readinto(buffer) or 0
        buffer[count:] = bytes(len(buffer) - count)
        for offset, content in self._unwritten:
            first = max(offset, start)
            stop = min(offset + len(content), end)
            if first < stop:
                buffer[first - start : stop - start] = content[first - offset : stop - offset]
        self.seek(end)
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0
