"""From a case's files to a refiner, and from its result back to the files' own grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from densefield.crf.kernel import one_each
from densefield.datasets.predictions import PredictedCase, load_prediction
from densefield.images import Image, align, canonical, output_suffix
from densefield.images.formats.arrays import is_array
from densefield.images.unplaced import Unplaced, unplaced_image
from densefield.workflows.refining.layout import check_logits_layout
from densefield.workflows.refining.options import Kind, UnaryOptions
from densefield.workflows.refining.refiner import Refiner
from densefield.workflows.refining.unary import as_unary


@dataclass(frozen=True)
class OpenCase:
    """`refiner` and `labels` are turned as `train` turns a scan, so that the stored order of axes changes nothing."""

    refiner: Refiner
    labels: np.ndarray | None
    is_foreground: bool  # whether the prediction was one channel of scores
    is_grey_photo: bool
    _stored: Image
    _upright: Image

    def as_stored(self, data: np.ndarray) -> Image:
        return align(replace(self._upright, data=data), like=self._stored)


def open_case(
    case: PredictedCase, kind: Kind, options: UnaryOptions, spacing: Sequence[float] | None, device: torch.device
) -> OpenCase:
    """`spacing`, in millimetres, is for files that state none."""
    stored, image, labels = load_prediction(case, kind)
    if spacing is not None:
        stored = _with_spacing(stored, spacing, case)
    if kind == "logits" and len(case.files) == 1:
        check_logits_layout(stored.data, axes_are_named=not is_array(case.prediction))

    def turned(data: np.ndarray) -> np.ndarray:
        return canonical(replace(stored, data=data)).data

    upright = canonical(stored)
    refiner = Refiner(
        as_unary(upright.data, kind, options, upright.spacing),
        None if image is None else turned(image),
        upright.spacing,
        # NIfTI files with no unit are in millimetres in practice.
        in_millimetres=stored.unit == "mm" or not isinstance(stored.header, Unplaced),
        device=device,
    )
    labels = None if labels is None else turned(labels[None])[0]
    is_grey_photo = len(refiner.scales) == 1 and output_suffix(case.images[0]).lower() == ".png"
    return OpenCase(
        refiner, labels, kind != "labels" and len(stored.data) == 1, is_grey_photo, _grid(stored), _grid(upright)
    )


def _grid(image: Image) -> Image:
    """The geometry without the voxels' memory."""
    return replace(image, data=np.broadcast_to(np.uint8(0), (1, *image.data.shape[1:])))


def _with_spacing(image: Image, spacing: Sequence[float], case: PredictedCase) -> Image:
    sizes = one_each("spacing", spacing, image.data.ndim - 1, "axis")
    if isinstance(image.header, Unplaced) and image.unit is None:
        return unplaced_image(image.data, image.header, spacing=sizes, unit="mm")
    if not np.allclose(image.spacing or 0, sizes, rtol=0.01):
        raise ValueError(
            f"spacing is {sizes}, but {case.grid_file} states {image.spacing}. Leave it out, or correct the header."
        )
    return image
