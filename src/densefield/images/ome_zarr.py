"""To be written."""

from pathlib import Path

from densefield.images.image import Image


def read_ome_zarr(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    raise NotImplementedError


def write_ome_zarr(path: Path, image: Image) -> None:
    raise NotImplementedError
