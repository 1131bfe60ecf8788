"""The files of a case on one grid, with their voxels left on disk where the format allows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from densefield.datasets.cases import Case
from densefield.datasets.loading import LoadedCase, on_grid
from densefield.images.files import open_image, read_image
from densefield.images.image import Image
from densefield.images.labels import open_labels, read_labels
from densefield.images.lazy import LazyImage, lazy_of, placeholder
from densefield.images.orientation import align, for_model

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
