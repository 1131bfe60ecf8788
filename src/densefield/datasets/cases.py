"""What a case is, whatever layout it came from, and how its files become arrays on one grid."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from densefield.images import Image, align, read_image, read_labels


@dataclass(frozen=True)
class Case:
    """One subject: image files in channel order and, if it is labelled, a label map."""

    name: str
    images: tuple[Path, ...]
    label: Path | None = None


@dataclass(frozen=True)
class Dataset:
    """Labelled cases. The names are empty where the data set gives none."""

    cases: tuple[Case, ...]
    channel_names: tuple[str, ...]
    label_names: dict[int, str]


def load_case(case: Case) -> tuple[Image, np.ndarray | None]:
    """Return a float32 image of all channels and the labels `(*S)`, both on the first file's own grid.

    The spacing is that file's too, even if only the label map states one: prediction will see no label map,
    and must find the scale that training did.
    """
    if not case.images:
        raise ValueError(f"case {case.name} has no image files. Give it at least one.")
    try:
        first = _read_intensities(case.images[0])
        others = [on_grid(_read_intensities(path), path, first, case.images[0]) for path in case.images[1:]]
        labels = on_grid(read_labels(case.label), case.label, first, case.images[0])[0] if case.label else None
    except FileNotFoundError as error:
        raise FileNotFoundError(f"case {case.name}: {error}") from error
    except ValueError as error:
        raise ValueError(f"case {case.name}: {error}") from error
    image = replace(first, data=np.concatenate([first.data, *others]), channel_names=()) if others else first
    return image, labels


def _read_intensities(path: Path) -> Image:
    image = read_image(path)
    with np.errstate(over="ignore"):  # an overflow becomes infinite and is reported below
        data = image.data.astype(np.float32, copy=False)
    invalid = data.size - np.count_nonzero(np.isfinite(data))
    if invalid:
        raise ValueError(
            f"{path} has NaN or infinite values in {invalid:,} of {data.size:,} voxels, "
            "but intensities must be finite. Replace them with the background's value."
        )
    return replace(image, data=data)


def on_grid(image: Image, path: Path, first: Image, first_path: Path) -> np.ndarray:
    """The voxels of one file of a case, on the grid of another."""
    try:
        return align(image, like=first).data
    except ValueError as error:
        raise ValueError(
            f"{path} does not match {first_path}: {error}\n"
            "The files of a case must share a grid: register or resample first or, "
            "if the voxels already correspond, correct the header."
        ) from error
