"""To be written."""

from pathlib import Path

from densefield.images.image import Image


def read_hdf5(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    raise NotImplementedError


def write_hdf5(path: Path, image: Image) -> None:
    raise NotImplementedError
