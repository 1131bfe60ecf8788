"""From a case's files to a refiner, and from its result back to the files' own grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from densefield.crf.kernel import one_each
from densefield.datasets.loading import OpenFile
from densefield.images.files import output_suffix
from densefield.images.formats.arrays import is_array
from densefield.images.image import Image, UnorientedHeader, unoriented_grid
from densefield.images.lazy import InMemory, LazyImage, lazy_of
from densefield.images.orientation import align, canonical
from densefield.refinement.inputs import IsLarge, PredictedCase, load_prediction, open_prediction
from densefield.refinement.layout import check_logits_layout
from densefield.refinement.options import Kind, UnaryOptions
from densefield.refinement.refiner import Refiner
from densefield.refinement.unary import as_unary


@dataclass(frozen=True)
class ReorientedCase:
    """A case that is turned as `train` turns a scan, so that the stored order of axes changes nothing.

    `stored` is the prediction's own grid.
    """

    case: PredictedCase
    stored: Image
    prediction: LazyImage
    images: list[OpenFile]
    labels: np.ndarray | None = None

    @property
    def channels(self) -> int:
        return sum(image.voxels.shape[0] for _, image in self.images)

    @property
    def in_millimetres(self) -> bool:
        # NIfTI files with no unit are in millimetres in practice.
        return self.stored.unit == "mm" or not isinstance(self.stored.header, UnorientedHeader)

    @property
    def is_grey_photo(self) -> bool:
        return self.channels == 1 and output_suffix(self.case.images[0]).lower() == ".png"

    def is_foreground(self, kind: Kind) -> bool:
        """Whether the prediction is one channel of scores."""
        return kind != "labels" and len(self.stored.data) == 1

    def refiner(self, kind: Kind, options: UnaryOptions, device: torch.device) -> Refiner:
        """For a case from `load_upright`."""
        spacing = self.prediction.grid.spacing
        unary = as_unary(_array(self.prediction), kind, options, spacing)
        image = next((_array(image) for _, image in self.images), None)
        return Refiner(unary, image, spacing, in_millimetres=self.in_millimetres, device=device)

    def as_stored(self, data: np.ndarray) -> Image:
        return align(replace(self.prediction.grid, data=data), like=self.stored)


def open_upright(
    case: PredictedCase, kind: Kind, spacing: Sequence[float] | None, is_large: IsLarge
) -> ReorientedCase | None:
    """With the voxels left on disk, or None. Such files state no directions, so nothing is turned."""
    if (opened := open_prediction(case, kind, is_large)) is None:
        return None
    prediction, images = opened
    stored = _checked(prediction.grid, case, kind, spacing, axes_are_named=True)
    return ReorientedCase(case, stored, replace(prediction, grid=stored), images)


def load_upright(case: PredictedCase, kind: Kind, spacing: Sequence[float] | None) -> ReorientedCase:
    """`spacing`, in millimetres, is for files that state none."""
    stored, image, labels = load_prediction(case, kind)
    stored = _checked(stored, case, kind, spacing, axes_are_named=not is_array(case.prediction))
    return as_upright(case, stored, image, labels)


def as_upright(
    case: PredictedCase, stored: Image, image: np.ndarray | None, labels: np.ndarray | None
) -> ReorientedCase:
    """`image` and `labels` are on the grid of the prediction, `stored`."""

    def turned(data: np.ndarray) -> Image:
        return canonical(replace(stored, data=data))

    images = [] if image is None else [(case.images[0], lazy_of(turned(image)))]
    labels = None if labels is None else turned(labels[None]).data[0]
    return ReorientedCase(case, lazy_of(stored).grid, lazy_of(turned(stored.data)), images, labels)


def _array(image: LazyImage) -> np.ndarray:
    assert isinstance(image.voxels, InMemory)
    return image.voxels.data


def _checked(
    stored: Image, case: PredictedCase, kind: Kind, spacing: Sequence[float] | None, *, axes_are_named: bool
) -> Image:
    if kind == "logits" and len(case.files) == 1:
        check_logits_layout(stored.data, axes_are_named=axes_are_named)
    return stored if spacing is None else _with_spacing(stored, spacing, case)


def _with_spacing(image: Image, spacing: Sequence[float], case: PredictedCase) -> Image:
    sizes = one_each("spacing", spacing, image.data.ndim - 1, "axis")
    if isinstance(image.header, UnorientedHeader) and image.unit is None:
        return replace(
            unoriented_grid(image.data.shape, image.data.dtype, image.header, spacing=sizes, unit="mm"), data=image.data
        )
    if not np.allclose(image.spacing or 0, sizes, rtol=0.01):
        raise ValueError(
            f"spacing is {sizes}, but {case.grid_file} states {image.spacing}. Leave it out, or correct the header."
        )
    return image
