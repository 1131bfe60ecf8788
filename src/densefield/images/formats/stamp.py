"""Notice that a file has changed between its opening and a later read."""

from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """A file's size and modification time. `path` is absolute, because a worker may have another working folder."""

    path: Path
    size: int
    modified: int

    def check(self) -> None:
        """Refuse a file that has changed, of which the old header would make garbage. Call this within `decoding`."""
        if stamp_of(self.path) != self:
            raise ValueError(f"{self.path.name} has changed since it was opened")


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(path.absolute(), status.st_size, status.st_mtime_ns)
