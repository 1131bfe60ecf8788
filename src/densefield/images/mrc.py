"""To be written."""

from pathlib import Path

from densefield.images.image import Image


def read_mrc(path: Path, *, as_labels: bool) -> Image:
    raise NotImplementedError


def write_mrc(path: Path, image: Image) -> None:
    raise NotImplementedError
