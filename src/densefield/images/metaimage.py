"""To be written."""

from pathlib import Path

from densefield.images.image import Image


def read_metaimage(path: Path, *, as_labels: bool) -> Image:
    raise NotImplementedError


def write_metaimage(path: Path, image: Image) -> None:
    raise NotImplementedError


def metaimage_files(path: Path) -> list[Path]:
    raise NotImplementedError
