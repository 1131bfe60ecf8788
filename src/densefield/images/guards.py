"""Refusals that every reader words the same way."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_VOXELS = 2**31


def check_size(shape: tuple[int, ...], path: Path) -> None:
    """Call with the header's shape, before any voxel is decoded."""
    if math.prod(shape) > MAX_VOXELS:
        raise ValueError(
            f"{path} claims {math.prod(shape):,} voxels (shape {shape}), over the limit of {MAX_VOXELS:,}. "
            "If the header is right, crop or split the image."
        )


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({reason}). Copy or export it again.")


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
