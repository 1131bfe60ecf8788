"""To be written."""

from pathlib import Path

from densefield.images.image import Image


def read_nrrd(path: Path, *, as_labels: bool) -> Image:
    raise NotImplementedError


def write_nrrd(path: Path, image: Image) -> None:
    raise NotImplementedError


def nrrd_files(path: Path) -> list[Path]:
    raise NotImplementedError
