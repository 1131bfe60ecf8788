"""From a case's files to what the refinement takes, and from its result back to the files' own grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from densefield.datasets.loading import OpenFile
from densefield.images.files import output_suffix
from densefield.images.image import Image
from densefield.images.label_codes import as_label
from densefield.images.lazy import LazyImage, Voxels, lazy_of
from densefield.images.orientation import align, canonical
from densefield.images.voxel_size import checked_voxel_size, with_option_voxel_size
from densefield.refinement.axes import check_logits_layout
from densefield.refinement.inputs import IsLarge, PredictedCase, is_oriented, open_prediction
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.plan import RefinementInput, one_tile_refiner
from densefield.refinement.refiner import Refiner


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
    strides: tuple[float, ...] = ()  # by which the prediction was upsampled, if it was

    @property
    def channels(self) -> int:
        return _count_channels(self.images)

    @property
    def is_grey_photo(self) -> bool:
        return self.channels == 1 and output_suffix(self.case.images[0]).lower() == ".png"

    def result_channels(self, kind: Kind, label_values: Sequence[int]) -> int:
        """How many of the last classes have their probabilities written. A foreground channel comes back as one."""
        if kind == "labels":
            return len(label_values)
        return self.prediction.voxels.shape[0]

    def as_input(
        self, prediction: Voxels, image: Voxels | None, kind: Kind, settings: RefineSettings
    ) -> RefinementInput:
        """What the refinement takes, given the case's voxels in the form in which they are to be read."""
        # NIfTI files with no unit are in millimetres in practice.
        in_millimetres = self.stored.unit == "mm" or is_oriented(self.stored)
        spacing = self.prediction.grid.spacing
        if kind != "labels" and self.stored.label_values and not settings.label_values:
            settings = replace(settings, label_values=tuple(as_label(code) for code in self.stored.label_values))
        return RefinementInput(
            prediction, image, kind, settings, spacing, in_millimetres, self.is_grey_photo, self.strides
        )

    def refiner(self, kind: Kind, settings: RefineSettings, device: str) -> Refiner:
        """The refiner of the whole case, which must be in memory, and so has all its channels in one image."""
        image = self.images[0][1].voxels if self.images else None
        return one_tile_refiner(self.as_input(self.prediction.voxels, image, kind, settings), device)

    def as_stored(self, data: np.ndarray) -> Image:
        return align(replace(self.prediction.grid, data=data), like=self.stored)


def given_voxel_size(voxel_size: Sequence[float] | None, spacing: Sequence[float] | None) -> tuple[float, ...] | None:
    """The size that `refine_files` or `tune` was given, under the name that all commands have or that of `refine`."""
    if voxel_size is None:
        return checked_voxel_size(spacing)
    if spacing is not None:
        raise ValueError("voxel_size and spacing are two names for one option. Give only one.")
    return checked_voxel_size(voxel_size)


def open_upright(
    case: PredictedCase, kind: Kind, spacing: Sequence[float] | None, is_large: IsLarge | None = None
) -> ReorientedCase:
    """Open a case and turn it. It is read into memory unless it `is_large` and needs no turning.

    `spacing`, in millimetres, is for files that state none.
    """
    prediction, images, labels, strides = open_prediction(case, kind, is_large)
    if kind == "logits" and len(case.files) == 1:
        if case.is_bare(case.prediction):
            check_logits_layout(prediction.view().data, axes_are_named=len(spacing or ()) == 3)
        else:
            check_logits_layout(prediction.grid.data, axes_are_named=True)
    if spacing is not None:
        prediction = replace(prediction, grid=with_option_voxel_size(prediction.grid, tuple(spacing)))

    if is_large and is_large(prediction.voxels.shape, _count_channels(images)) and not is_oriented(prediction.grid):
        return ReorientedCase(case, prediction.grid, prediction, images, labels, strides)
    image = _read_channels(images)
    del images  # which would otherwise stay in memory beside their concatenation and its turned copy
    if strides:  # which turn with the axes, as a spacing does
        one_voxel = np.zeros((1,) * prediction.grid.data.ndim)
        strides = canonical(replace(prediction.grid, data=one_voxel, spacing=strides)).spacing or ()
    return replace(as_upright(case, prediction.view(), image, labels), strides=strides)


def as_upright(
    case: PredictedCase, stored: Image, image: np.ndarray | None, labels: np.ndarray | None
) -> ReorientedCase:
    """Turn a case that is in memory. `image` and `labels` are on the grid of the prediction, `stored`."""

    def turned(data: np.ndarray) -> Image:
        return canonical(replace(stored, data=data))

    images = []
    if image is not None:
        images.append((case.images[0], lazy_of(turned(image))))
    if labels is not None:
        labels = turned(labels[None]).data[0]
    return ReorientedCase(case, lazy_of(stored).grid, lazy_of(turned(stored.data)), images, labels)


def _count_channels(images: Sequence[OpenFile]) -> int:
    return sum(image.voxels.shape[0] for _, image in images)


def _read_channels(images: Sequence[OpenFile]) -> np.ndarray | None:
    arrays = [image.view().data for _, image in images]
    if not arrays:
        return None
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays)
