"""Keep failures away from HDF5: a write that fails inside it, as on a full disk, crashes the interpreter."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Run = Callable[[Callable[[Any], object]], None]


@contextmanager
def shielded_file(path: Path) -> Iterator[Run]:
    """Create an HDF5 file, and yield a function that runs a step on it and then raises what the disk refused.

    The steps have a thread of their own, because Ctrl+C in the main one could interrupt a write.
    """
    import h5py

    def run(step: Callable[[Any], object]) -> None:
        thread.submit(step, opening.result()).result()
        stream.raise_failure()

    with _UnfailingFile(path, "w+") as stream, ThreadPoolExecutor(1) as thread:
        opening = thread.submit(h5py.File, stream, "w")
        try:
            yield run
        finally:
            thread.submit(lambda: opening.result().close()).result()
        stream.raise_failure()


class _UnfailingFile(io.FileIO):
    """After a failure, writes go to memory, where HDF5 can read them back until it has closed the file."""

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self._failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def write(self, content: Any) -> int:
        start, content = self.tell(), memoryview(content).cast("B")
        try:
            while not self._failure and (done := self.tell() - start) < len(content):
                super().write(content[done:])
        except OSError as error:
            self._failure = OSError(*error.args)  # without the traceback, which holds HDF5's buffer
        if self._failure:
            self._unwritten.append((start, bytes(content)))
            self.seek(start + len(content))
        return len(content)

    def readinto(self, buffer: Any) -> int:
        start, buffer = self.tell(), memoryview(buffer).cast("B")
        count = super().readinto(buffer) or 0
        buffer[count:] = bytes(len(buffer) - count)
        for offset, content in self._unwritten:
            first, stop = max(offset, start), min(offset + len(content), start + len(buffer))
            if first < stop:
                buffer[first - start : stop - start] = content[first - offset : stop - offset]
        self.seek(start + len(buffer))
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0
