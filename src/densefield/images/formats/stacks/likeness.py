"""What the slices of a volume must share."""

from pathlib import Path

from densefield.images.image import Image
from densefield.images.unplaced import unplaced_header


def flat(image: Image, path: Path) -> Image:
    if image.data.ndim > 3:
        raise ValueError(
            f"{path} is a volume of {image.data.shape[1]} slices, but a folder is read as one volume only if each file "
            "is a 2D slice. Give that file itself."
        )
    return image


def check_alike(image: Image, path: Path, first: Image, first_name: str) -> None:
    if _describe(flat(image, path)) != _describe(first):
        raise ValueError(
            f"{path} has {_describe(image)}, but {first_name} has {_describe(first)}. "
            "The slices of a volume must be alike: export them again together, or move the stray file out."
        )


def _describe(image: Image) -> str:
    """All that the slices of a stack must share."""
    channels, rows, columns = image.data.shape
    size = "×".join(f"{step:.5g}" for step in image.spacing[::-1]) if image.spacing else "no stated size"
    orientation = unplaced_header(image).tiff_orientation
    return (
        f"{columns}×{rows} pixels of {size}{f' {image.unit}' if image.unit else ''} "
        f"in {channels} channel(s) of {image.data.dtype}"
        + (f", with TIFF orientation {orientation}" if orientation != 1 else "")
    )
