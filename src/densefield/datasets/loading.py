"""From the files of a case to arrays on one grid."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from densefield.datasets.cases import Case
from densefield.images.files import open_image, read_image
from densefield.images.image import Image, placeholder
from densefield.images.labels import open_labels, read_labels
from densefield.images.lazy import LazyImage, lazy_of
from densefield.images.orientation import align, for_model


class CaseError(ValueError):
    """Everything that is wrong with the files of one case."""

    def __init__(self, name: str, *faults: str) -> None:
        self.faults = [f"case {name}: {fault}" for fault in faults]
        super().__init__("\n".join(self.faults))


@dataclass(frozen=True)
class LoadedCase:
    """`image` is float32 and holds every channel. `mask` is (*S), and True in the brain."""

    image: Image
    labels: Image | None = None
    mask: np.ndarray | None = None

    def for_model(self, *, slices: bool = False) -> "LoadedCase":
        """Turned so that every case has the same axes, however it was stored."""
        mask = None if self.mask is None else for_model(replace(self.image, data=self.mask[None]), slices=slices)
        labels = self.labels and for_model(self.labels, slices=slices)
        return LoadedCase(for_model(self.image, slices=slices), labels, mask.data[0] if mask else None)


def load_case(case: Case) -> LoadedCase:
    """Everything is put on the first file's own grid. The error names each file that is at fault.

    The spacing is that file's too, even if only the label map states one: prediction will see no label map,
    and must find the scale that training did.
    """
    if not case.images:
        raise ValueError(f"case {case.name} has no image files. Give it at least one.")
    faults: list[str] = []

    def attempt(read: Callable[..., Image], path: Path | None, like: Image | None) -> Image | None:
        if path is None:
            return None
        try:
            image = read(path, axes=case.axes)
            return on_grid(image, path, like, case.images[0]) if like else image
        except (ValueError, OSError) as error:
            faults.append(str(error))
            return None

    first = attempt(_read_intensities, case.images[0], None)
    others = [image.data for path in case.images[1:] if (image := attempt(_read_intensities, path, first))]
    labels, mask = attempt(read_labels, case.label, first), attempt(_read_mask, case.mask, first)
    if faults or first is None:
        raise CaseError(case.name, *faults)
    image = replace(first, data=np.concatenate([first.data, *others]), channel_names=()) if others else first
    return LoadedCase(image, labels, mask.data[0] != 0 if mask else None)


def on_grid(image: Image, path: Path, first: Image, first_path: Path) -> Image:
    """One file of a case, on the grid of another."""
    try:
        return align(image, like=first)
    except ValueError as error:
        raise ValueError(
            f"{path} does not match {first_path}: {error} "
            "The files of a case must share a grid: register or resample first or, "
            "if the voxels already correspond, correct the header."
        ) from error


def empty_mask(path: Path) -> ValueError:
    return ValueError(f"{path} is an empty brain mask, which would hide the whole scan. Make it again.")


def _read_intensities(path: Path, *, axes: str | None) -> Image:
    image = read_image(path, axes=axes)
    with np.errstate(over="ignore"):  # an overflow becomes infinite and is reported below
        data = image.data.astype(np.float32, copy=False)
    invalid = data.size - np.count_nonzero(np.isfinite(data))
    if invalid:
        raise ValueError(
            f"{path} has NaN or infinite values in {invalid:,} of {data.size:,} voxels, "
            "but intensities must be finite. Replace them with the background's value."
        )
    return replace(image, data=data)


def _read_mask(path: Path, *, axes: str | None) -> Image:
    mask = read_labels(path, axes=axes, fractions=False)
    if not mask.data.any():
        raise empty_mask(path)
    return mask


@contextmanager
def naming_case(name: str) -> Iterator[None]:
    try:
        yield
    except CaseError:
        raise
    except ValueError as error:
        raise CaseError(name, with_notes(error)) from error


def with_notes(error: BaseException) -> str:
    return " ".join([str(error), *getattr(error, "__notes__", ())]).strip()


OpenFile = tuple[Path, LazyImage]


@dataclass(frozen=True)
class OpenedCase:
    """`grid` and the voxels are turned as the model or the CRF takes them. `stored` is the first file's own grid."""

    stored: Image
    grid: Image
    images: list[OpenFile]
    mask: OpenFile | None = None


def open_case(case: Case, first: LazyImage) -> OpenedCase:
    """For a case whose `first` file is open. Such a file states no directions, so nothing is turned."""
    others = [
        (path, open_image(path, axes=case.axes) or lazy_of(read_image(path, axes=case.axes)))
        for path in case.images[1:]
    ]
    mask = None
    if case.mask:
        labels = open_labels(case.mask, axes=case.axes, fractions=False)
        mask = case.mask, labels or lazy_of(read_labels(case.mask, axes=case.axes, fractions=False))
    for path, image in [*others, *filter(None, [mask])]:
        on_grid(image.grid, path, first.grid, case.images[0])
    grid = for_model(replace(first.grid, channel_names=()) if others else first.grid)
    return OpenedCase(first.grid, grid, [(case.images[0], first), *others], mask)


def as_opened(case: Case, loaded: LoadedCase, *, slices: bool, as_pictures: bool) -> OpenedCase:
    """A case that had to be read whole. `as_pictures` turns each slice as a 2D image, and keeps their order."""
    stored = loaded.image
    if as_pictures:
        first = for_model(stored.picture(0))
        data = placeholder((1, stored.data.shape[1], *first.data.shape[1:]), np.uint8)
        spacing = stored.spacing and first.spacing and (stored.spacing[0], *first.spacing)
        like = replace(stored, data=data, spacing=None, affine=np.column_stack([stored.affine[:, 0], first.affine]))
        image = replace(align(stored, like=like), spacing=spacing)
    else:
        image = for_model(stored, slices=slices)
    mask = None
    if case.mask and loaded.mask is not None:
        mask = case.mask, lazy_of(align(replace(stored, data=loaded.mask[None]), like=image))
    upright = lazy_of(image)
    return OpenedCase(lazy_of(stored).grid, upright.grid, [(case.images[0], upright)], mask)
