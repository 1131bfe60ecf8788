"""To be written."""

from collections.abc import Callable
from pathlib import Path

from densefield.images.image import Image


def holds_slices(folder: Path) -> bool:
    return False


def read_stack(folder: Path, read_slice: Callable[[Path], Image]) -> Image:
    raise NotImplementedError
