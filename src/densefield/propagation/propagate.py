"""`propagate` and `Propagator`: from a few strokes on an array or an image to a full mask."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from densefield.datasets.loading import as_finite
from densefield.devices import as_numpy
from densefield.engine.softmax import softmax
from densefield.images.guards import require_memory
from densefield.images.image import Image
from densefield.images.label_codes import Label, as_code
from densefield.images.labels import as_label_map
from densefield.images.orientation import align, canonical
from densefield.images.prediction import Prediction, label_image, probability_image
from densefield.images.voxel_size import with_voxel_size
from densefield.preprocessing.resampling import most_likely
from densefield.propagation.features import MAIN_COMPONENTS, Features, response_count
from densefield.propagation.logits import StrokeCRF
from densefield.propagation.strokes import Strokes

# For each voxel, beside the responses. These were measured on noisy volumes, whose lattices are the largest.
_BYTES_PER_COMPONENT = 70
_BYTES_PER_LABEL = 22


def propagate(
    image: ArrayLike | Image,
    scribbles: ArrayLike | Image,
    *,
    spacing: Sequence[float] | None = None,
    unlabelled: Label = 0,
    crf: bool = True,
) -> Prediction:
    """Spread a few strokes over a 2D or 3D image. It needs no training, no GPU and no settings.

    To correct the result stroke by stroke, `Propagator` is faster. Add a stroke where a label runs on into something
    that is joined to it and looks alike, and on both sides of uneven lighting. Ring a structure with background strokes
    to get only that one. The ring decides for every label, so scattered lesions then need a mask of their own.

    Args:
        image: (C, z, y, x) or (C, y, x), with any number of channels, or an `Image`.
        scribbles: Whole numbers, (z, y, x) or (y, x), or an `Image`. They need at least two labels, so the background
            needs strokes too. Slices may be left without any.
        spacing: The size of a voxel along each axis, slowest first. Only the ratios matter.
        unlabelled: The value of the voxels that are not drawn.
        crf: False leaves the CRF out.

    Returns:
        `labels.data` is (1, *S), in the strokes' own values, and equal to them wherever they are drawn.
        `probabilities.data` is (labels, *S), in the order of `probabilities.label_values`. They are too sure on organs
        and too unsure on clean materials, so use them to rank voxels, and not as odds.

    >>> image = np.zeros((1, 32, 32))
    >>> image[:, 8:24, 8:24] = 1
    >>> scribbles = np.zeros((32, 32), int)
    >>> scribbles[2, 4:28] = 1
    >>> scribbles[16, 12:20] = 2
    >>> propagate(image, scribbles).labels.data[0, 12, ::4].tolist()
    [1, 1, 2, 2, 2, 2, 1, 1]
    """
    if not isinstance(scribbles, Image) and not isinstance(image, Image):
        image = _as_array(image, "the image")
        scribbles = _as_array(scribbles, "the strokes")
        has_channel_axis = image.ndim == 4 or (image.ndim == 3 and len(image) == 1)
        if image.shape == scribbles.shape and not has_channel_axis:
            image = image[None]
        _check_shape(scribbles.shape, image.shape)
    return Propagator(image, spacing=spacing)(scribbles, unlabelled=unlabelled, crf=crf)


class Propagator:
    """`propagate` for many sets of strokes on one image. Each call gives what `propagate` would, in less time.

    The first call measures the image's features and builds its lattice, and later ones use them again.
    `image` and `spacing` are as for `propagate`, and so are a call's arguments and its result.

    >>> propagator = Propagator(np.random.default_rng(0).random((1, 32, 32)))
    >>> scribbles = np.zeros((32, 32), int)
    >>> scribbles[[2, 29], 4:28] = [[1], [2]]
    >>> propagator(scribbles).probabilities.label_values
    (1, 2)
    >>> scribbles[16, 4:28] = 7
    >>> propagator(scribbles).probabilities.label_values
    (1, 2, 7)
    """

    def __init__(self, image: ArrayLike | Image, *, spacing: Sequence[float] | None = None) -> None:
        if not isinstance(image, Image):
            image = Image.from_array(_as_array(image, "the image"))
        if spacing is not None:
            image = with_voxel_size(image, spacing, "spacing")
        self._image = image
        self._check_memory(labels=2)
        self._crf: StrokeCRF | None = None

    def __call__(self, scribbles: ArrayLike | Image, *, unlabelled: Label = 0, crf: bool = True) -> Prediction:
        # The sweeps and the samples depend a little on the order of the voxels, so scans are all turned one way.
        drawn = canonical(self._label_map(scribbles))
        strokes = Strokes.find(drawn.data[0], as_code(unlabelled))
        self._check_memory(strokes.class_count)
        if self._crf is None:
            self._crf = StrokeCRF(self._features())
        logits = self._crf.logits(strokes, crf=crf)

        labels = label_image(drawn, most_likely(logits), strokes.values)
        probabilities = probability_image(drawn, softmax(logits), strokes.values)
        return Prediction(align(labels, like=self._image), align(probabilities, like=self._image))

    def _features(self) -> Features:
        if self._image.data.dtype.kind == "f":  # only to refuse NaN and infinity
            as_finite(self._image.data, np.float32, "the image")
        upright = canonical(self._image)
        return Features(upright.data, upright.spacing)

    def _label_map(self, scribbles: ArrayLike | Image) -> Image:
        """The strokes as codes, on the image's grid."""
        if isinstance(scribbles, Image):
            labels = as_label_map(scribbles, "the strokes' image")
            try:
                return align(labels, like=self._image)
            except ValueError as error:
                raise ValueError(f"the strokes do not lie on the image's grid: {error}") from error
        values = _as_array(scribbles, "the strokes")
        _check_shape(values.shape, self._image.data.shape)
        labels = Image.from_array(values.reshape(1, *self._image.data.shape[1:]))
        return as_label_map(labels, "the strokes' array", fractions=False).on_grid_of(self._image)

    def _check_memory(self, labels: int) -> None:
        channels, *shape = self._image.data.shape
        bytes_per_voxel = 4 * response_count(channels) + _BYTES_PER_LABEL * labels
        bytes_per_voxel += _BYTES_PER_COMPONENT * min(channels, MAIN_COMPONENTS)
        task = f"Propagating {labels} labels over {'×'.join(map(str, shape))} voxels"
        require_memory([shape], bytes_per_voxel, task, "Crop the image, or train on a part of it and predict the rest.")


def _as_array(values: object, name: str) -> np.ndarray:
    if isinstance(values, str | Path):
        raise ValueError(f"{name} must be an array or an Image. For files, use densefield.propagate_files.")
    return as_numpy(values)


def _check_shape(strokes: tuple[int, ...], image: tuple[int, ...]) -> None:
    if strokes in (image[1:], (1, *image[1:])):
        return
    advice = "Draw them on the image's own grid."
    if strokes == image[:-1]:
        advice = "If the channels are last, pass np.moveaxis(image, -1, 0)."
    elif strokes == image:
        advice = "image[None] adds a channel axis."
    raise ValueError(
        f"the strokes have shape {strokes}, but the image has shape {image}, with its channels first. "
        f"Expected strokes of shape {image[1:]}. {advice}"
    )
