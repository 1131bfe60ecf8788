"""Checks and errors that all readers share: files that are missing, damaged, or too large for the memory."""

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
_WARNING_FILTERS_LOCK = threading.RLock()


class TooLarge(ValueError):
    """The data does not fit in memory all at once."""


def check_exists(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({reason}). Copy or export it again.")


def lacks_header(path: Path, header: str, *, export_as: str) -> ValueError:
    return ValueError(
        f"{path} does not start with {header}: it is empty, truncated or in another format. "
        f"Export it again as {export_as}."
    )


def lossy_labels(path: Path, compression: str) -> ValueError:
    return ValueError(
        f"{path} is compressed as {compression}, but a label map must be stored exactly: {compression} changes "
        "label values. Export it again from its source, as PNG or a losslessly compressed TIFF."
    )


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Report a failure in the block as damage to `path`. On bad bytes, decoders raise almost any type of exception."""
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise damaged(path, first_line or type(error).__name__) from error


@contextmanager
def without_warnings() -> Iterator[None]:
    """Ignore user warnings in the block."""
    # The filters belong to the process, so threads that overlapped here would leave each other's in force.
    with _WARNING_FILTERS_LOCK, warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def first_few(items: Sequence[str], total: int | None = None) -> str:
    """List the first items for a message, and count the rest. Give `total` if `items` are not all that there are."""
    shown = items[:MOST_NAMED]
    text = ", ".join(shown)
    omitted = (total or len(items)) - len(shown)
    if omitted:
        text += f" and {omitted:,} more"
    return text


def check_size(shape: tuple[int, ...], path: Path, *, itemsize: int = 1) -> None:
    """Refuse an image that is too large to read whole. Call this with the header's shape, before decoding a voxel.

    Args:
        itemsize: The bytes of one decoded value.
    """
    voxels = _count_voxels(shape)
    claim = f"{path} claims {voxels:,} voxels (shape {shape})"
    advice = "If the header is right, crop or split the image."
    if voxels > MAX_VOXELS:
        raise TooLarge(f"{claim}, over the limit of {MAX_VOXELS:,}. {advice}")
    needed = 2 * voxels * itemsize  # readers hold the stored voxels and the rearranged ones at once
    if needed > memory_limit():
        raise TooLarge(
            f"{claim}. Reading them needs {needed / 1e9:,.1f} GB of memory, "
            f"but there is {memory_limit() / 1e9:,.1f} GB. {advice}"
        )


def check_extent(shape: tuple[int, ...], path: Path) -> None:
    """Refuse a nonsensical shape. A file that is read in windows need not fit in memory."""
    voxels = _count_voxels(shape)
    if voxels > MAX_OPENED_VOXELS:
        raise ValueError(
            f"{path} claims {voxels:,} voxels (shape {shape}), over the limit of {MAX_OPENED_VOXELS:,}. "
            "If the header is right, crop or split the image."
        )


def check_block(block: tuple[int, ...], path: Path, *, itemsize: int) -> None:
    """Refuse a file whose chunks, strips or tiles are too large to decode."""
    try:
        check_size(block, path, itemsize=itemsize)
    except ValueError as error:
        raise ValueError(
            f"{path} is stored in pieces of {math.prod(block):,} voxels (shape {block}), which must be decoded whole "
            f"and are over the limit of {MAX_VOXELS:,} voxels or half the memory. Save it with smaller chunks or tiles."
        ) from error


def require_memory(shapes: Iterable[Sequence[int]], bytes_per_voxel: int, what: str, way_out: str) -> None:
    """Refuse at once a task that would otherwise swap for hours or be killed."""
    needed = bytes_per_voxel * sum(math.prod(shape) for shape in shapes)
    total = memory_limit()
    if needed > total:
        raise TooLarge(
            f"{what} needs about {needed / 1e9:,.0f} GB of memory, but there is only {total / 1e9:,.0f} GB. {way_out}"
        )


def _count_voxels(shape: tuple[int, ...]) -> int:
    return math.prod(int(size) for size in shape)  # a header's NumPy integers would overflow
