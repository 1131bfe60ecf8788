"""From the files of a case to voxels on one grid.

`open_case` opens and checks the files, and may leave their voxels on disk. To load a case is to open it with its
voxels in memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from densefield.datasets.cases import Case
from densefield.datasets.digest import scan_digest
from densefield.images.files import open_image, read_image
from densefield.images.image import Image, placeholder
from densefield.images.labels import open_labels, read_labels
from densefield.images.lazy import InMemory, LazyImage, Window, lazy_of
from densefield.images.mask_files import read_truth
from densefield.images.orientation import align, for_model
from densefield.images.sparse_labels import without_empty_slices
from densefield.images.turned_masks import check_not_turned
from densefield.images.voxel_size import with_option_voxel_size
from densefield.options.base import Labelled

OpenFile = tuple[Path, LazyImage]


class CaseError(ValueError):
    """Everything that is wrong with the files of one case."""

    def __init__(self, name: str, *faults: str) -> None:
        self.faults = [f"case {name}: {fault}" for fault in faults]
        super().__init__("\n".join(self.faults))


@dataclass(frozen=True)
class LoadedCase:
    """A case in memory. `image` is float32 and holds every channel. `mask` is (*S), and True in the brain."""

    image: Image
    labels: Image | None = None
    mask: np.ndarray | None = None

    @property
    def digest(self) -> bytes:
        """Of the voxels alone. A copy has it in any format, type and orientation."""
        return scan_digest(self.image.data)

    def for_model(self, *, slices: bool = False) -> "LoadedCase":
        """Return the case turned so that every case has the same axes, however it was stored."""
        labels = None
        if self.labels is not None:
            labels = for_model(self.labels, slices=slices)
        mask = None
        if self.mask is not None:
            mask = for_model(replace(self.image, data=self.mask[None]), slices=slices).data[0]
        return LoadedCase(for_model(self.image, slices=slices), labels, mask)

    def as_labelled(self, labelled: Labelled, unlabelled: int | None) -> "LoadedCase":
        """Return the case as the option `labelled` reads it. With "slices", unpainted ones become `unlabelled`."""
        if labelled != "slices" or self.labels is None or unlabelled is None:
            return self
        data = without_empty_slices(self.labels.data[0], unlabelled)
        return replace(self, labels=replace(self.labels, data=data[None]))


@dataclass(frozen=True)
class OpenedCase:
    """The files of a case on one grid. The voxels of each are in memory, or still on disk."""

    images: list[OpenFile]
    labels: OpenFile | None = None
    mask: OpenFile | None = None

    @property
    def grid(self) -> Image:
        """The image of all the channels, but for its voxels."""
        grids = [image.grid for _, image in self.images]
        if len(grids) == 1:
            return grids[0]
        channels = sum(len(grid.data) for grid in grids)
        data = placeholder((channels, *grids[0].data.shape[1:]), np.float32)
        modalities = {grid.modality for grid in grids}
        modality = modalities.pop() if len(modalities) == 1 else None
        return replace(grids[0], data=data, channel_names=(), modality=modality)

    def turned(self, turn: Callable[[Image], Image]) -> "OpenedCase":
        """Apply a change of orientation or of header to each file."""

        def turn_file(file: OpenFile | None) -> OpenFile | None:
            if file is None:
                return None
            return file[0], _regridded(file[1], turn)

        images = [(path, _regridded(image, turn)) for path, image in self.images]
        return OpenedCase(images, turn_file(self.labels), turn_file(self.mask))

    def loaded(self) -> LoadedCase:
        """Return a case that was opened with its voxels in memory as arrays."""
        channels = [image.view().data for _, image in self.images]
        data = channels[0] if len(channels) == 1 else np.concatenate(channels)
        labels = None
        if self.labels is not None:
            labels = self.labels[1].view()
        mask = None
        if self.mask is not None:
            mask = self.mask[1].view().data[0] != 0
        return LoadedCase(replace(self.grid, data=data), labels, mask)


def load_case(case: Case) -> LoadedCase:
    """Read and check the files of a case, as `open_case` describes."""
    return open_case(case).loaded()


def open_case(case: Case, first: LazyImage | None = None) -> OpenedCase:
    """Open the files of a case and put them on the first file's grid. The error names each file that is at fault.

    The spacing is that file's too, even if only the label map states one: prediction will see no label map,
    and must find the scale that training did.

    Args:
        first: The first file, from `open_image`. If it is given, every file that can be read in parts stays on
            disk, and whoever reads its voxels must check them. Otherwise all are read and checked now.
    """
    if not case.images:
        raise ValueError(f"case {case.name} has no image files. Give it at least one.")
    in_parts = first is not None
    faults: list[str] = []

    def attempt(open_file: Callable[[Path, str | None, bool], LazyImage], path: Path | None) -> OpenFile | None:
        if path is None:
            return None
        try:
            image = open_file(path, case.axes, in_parts)
            if first is not None:
                stored = image
                image = _regridded(image, partial(on_grid, path=path, first=first.grid, first_path=case.images[0]))
                if path in (case.label, case.mask):
                    _check_not_turned(stored, path, first, case.images[0])
        except (ValueError, OSError) as error:
            faults.append(str(error))
            return None
        return path, image

    if first is None:
        first_file = attempt(_open_intensities, case.images[0])
        if first_file is not None:
            _, first = first_file
    others = [attempt(_open_intensities, path) for path in case.images[1:]]
    if case.structures:
        labels = attempt(lambda path, axes, _: lazy_of(read_truth(path, case.structures, axes)), case.label)
    else:
        labels = attempt(_open_label_map, case.label)
    mask = attempt(_open_mask, case.mask)
    if faults or first is None:
        raise CaseError(case.name, *faults)
    opened = OpenedCase([(case.images[0], first), *(file for file in others if file is not None)], labels, mask)
    with naming_case(case.name):
        return opened.turned(partial(with_option_voxel_size, voxel_size=case.voxel_size))


def on_grid(image: Image, path: Path, first: Image, first_path: Path) -> Image:
    """Put one file of a case on the grid of its first file."""
    try:
        return align(image, like=first)
    except ValueError as error:
        raise ValueError(
            f"{path} does not match {first_path}: {error} "
            "The files of a case must share a grid: register or resample first or, "
            "if the voxels already correspond, correct the header."
        ) from error


def as_finite(values: np.ndarray, dtype: DTypeLike, name: str | Path, window: Window | None = None) -> np.ndarray:
    """Return (C, *S) `values` as `dtype`, and refuse any that are NaN or infinite in it.

    Args:
        name: The file or image that they are from, for the message.
        window: Where they lie in that image, if they are only a part of it.
    """
    with np.errstate(over="ignore"):  # an overflow becomes infinite and is reported below
        data = values.astype(dtype, copy=False)
    if values.dtype.kind != "f":
        return data
    is_finite = np.isfinite(data)
    if is_finite.all():
        return data
    voxel = np.array(np.unravel_index(is_finite.argmin(), data.shape)[1:])
    if window is None:
        extent = f" in {data.size - np.count_nonzero(is_finite):,} of {data.size:,} voxels"
    else:
        extent = ""
        voxel += [side.start for side in window]
    raise ValueError(
        f"{name} has NaN or infinite values{extent}, such as at voxel {tuple(voxel.tolist())}, but they must be "
        "finite. Replace them with the background's value."
    )


def empty_mask(name: str | Path) -> ValueError:
    return ValueError(f"{name} is an empty brain mask, which would hide the whole scan. Make it again.")


@contextmanager
def naming_case(name: str) -> Iterator[None]:
    """Put the case's name before the message of any ValueError in the block."""
    try:
        yield
    except CaseError:
        raise
    except ValueError as error:
        raise CaseError(name, with_notes(error)) from error


def with_notes(error: BaseException) -> str:
    """Return the error's message, followed by any notes that were added to it."""
    return " ".join([str(error), *getattr(error, "__notes__", ())]).strip()


def _open_intensities(path: Path, axes: str | None, in_parts: bool) -> LazyImage:
    if in_parts:
        on_disk = open_image(path, axes=axes)
        if on_disk is not None:
            return on_disk
    image = read_image(path, axes=axes)
    return lazy_of(replace(image, data=as_finite(image.data, np.float32, path)))


def _open_label_map(path: Path, axes: str | None, in_parts: bool, *, fractions: bool = True) -> LazyImage:
    if in_parts:
        on_disk = open_labels(path, axes=axes, fractions=fractions)
        if on_disk is not None:
            return on_disk
    return lazy_of(read_labels(path, axes=axes, fractions=fractions))


def _open_mask(path: Path, axes: str | None, in_parts: bool) -> LazyImage:
    mask = _open_label_map(path, axes, in_parts, fractions=False)
    if isinstance(mask.voxels, InMemory) and not mask.voxels.data.any():
        raise empty_mask(path)
    return mask


def _check_not_turned(labels: LazyImage, path: Path, image: LazyImage, image_path: Path) -> None:
    if not isinstance(labels.voxels, InMemory) or not isinstance(image.voxels, InMemory):
        return
    try:
        check_not_turned(labels.view(), image.view())
    except ValueError as error:
        raise ValueError(f"{path} does not match {image_path}: {error}") from error


def _regridded(image: LazyImage, change: Callable[[Image], Image]) -> LazyImage:
    """Apply a change of orientation or of header to an open file."""
    if isinstance(image.voxels, InMemory):
        return lazy_of(change(image.view()))
    # Only a file that states no directions is left on disk, and the voxels of such a file never move.
    return replace(image, grid=change(image.grid))
