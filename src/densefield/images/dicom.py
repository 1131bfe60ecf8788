"""To be written."""

from pathlib import Path

from densefield.images.image import Image


def read_dicom(path: Path, *, as_labels: bool) -> Image:
    raise NotImplementedError


def is_dicom(path: Path) -> bool:
    return False


def holds_dicom(folder: Path) -> bool:
    return False
