"""To be written."""

from pathlib import Path

from densefield.images.image import Image


def read_analyze(path: Path, *, as_labels: bool) -> Image:
    raise NotImplementedError


def write_analyze(path: Path, image: Image) -> None:
    raise NotImplementedError


def analyze_files(path: Path) -> list[Path]:
    raise NotImplementedError
