"""Refusals that every reader words the same way."""

import math
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from densefield.images.memory import memory_limit

MAX_VOXELS = 2**31
MAX_OPENED_VOXELS = 2**42
MOST_NAMED = 10
_FILTERING = threading.RLock()


class TooLarge(ValueError):
    """It does not fit in memory all at once."""


def check_size(shape: tuple[int, ...], path: Path, *, itemsize: int = 1) -> None:
    """Call with the header's shape and the bytes of a decoded value, before any voxel is decoded."""
    voxels = math.prod(map(int, shape))
    claim = f"{path} claims {voxels:,} voxels (shape {shape})"
    advice = "If the header is right, crop or split the image."
    if voxels > MAX_VOXELS:
        raise TooLarge(f"{claim}, over the limit of {MAX_VOXELS:,}. {advice}")
    # Readers hold the stored voxels and the arranged ones at once.
    if (needed := 2 * voxels * itemsize) > memory_limit():
        raise TooLarge(
            f"{claim}. Reading them needs {needed / 1e9:,.1f} GB of memory, "
            f"but there is {memory_limit() / 1e9:,.1f} GB. {advice}"
        )


def check_extent(shape: tuple[int, ...], path: Path) -> None:
    """For a file that is read in parts, where only a nonsensical header need be refused."""
    if (voxels := math.prod(map(int, shape))) > MAX_OPENED_VOXELS:
        raise ValueError(
            f"{path} claims {voxels:,} voxels (shape {shape}), over the limit of {MAX_OPENED_VOXELS:,}. "
            "If the header is right, crop or split the image."
        )


def check_block(block: tuple[int, ...], path: Path, *, itemsize: int) -> None:
    try:
        check_size(block, path, itemsize=itemsize)
    except ValueError as error:
        raise ValueError(
            f"{path} is stored in pieces of {math.prod(block):,} voxels (shape {block}), which must be decoded whole "
            f"and are over the limit of {MAX_VOXELS:,} voxels or half the memory. Save it with smaller chunks or tiles."
        ) from error


@contextmanager
def without_warnings() -> Iterator[None]:
    """Python's filters belong to the process: threads that overlapped here would leave each other's in force."""
    with _FILTERING, warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({reason}). Copy or export it again.")


def lacks_header(path: Path, header: str, *, export_as: str) -> ValueError:
    return ValueError(
        f"{path} does not start with {header}: it is empty, truncated or in another format. "
        f"Export it again as {export_as}."
    )


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Blame the file for a decoder's failure: on bad bytes, they raise almost any type of exception."""
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        raise damaged(path, str(error).partition("\n")[0] or type(error).__name__) from error


def lossy_labels(path: Path, compression: str) -> ValueError:
    return ValueError(
        f"{path} is compressed as {compression}, but a label map must be stored exactly: {compression} changes "
        "label values. Export it again from its source, as PNG or a losslessly compressed TIFF."
    )


def first_few(items: Sequence[str], total: int | None = None) -> str:
    """Names for a message, which thousands of them would push off the screen."""
    named = items[:MOST_NAMED]
    more = (total or len(items)) - len(named)
    return ", ".join(named) + (f" and {more:,} more" if more else "")


def require_memory(shapes: Iterable[Sequence[int]], bytes_per_voxel: int, what: str, way_out: str) -> None:
    """Refuse at once what would otherwise swap for hours or be killed."""
    needed, total = bytes_per_voxel * sum(map(math.prod, shapes)), memory_limit()
    if needed > total:
        raise TooLarge(
            f"{what} needs about {needed / 1e9:,.0f} GB of memory, but there is only {total / 1e9:,.0f} GB. {way_out}"
        )


def check_exists(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
