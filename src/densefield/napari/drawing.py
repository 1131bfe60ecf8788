"""One image with its strokes, and the mask that follows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image as ImageLayer
from napari.layers import Labels, Layer

from densefield.images.image import Image
from densefield.images.labels import as_label_map
from densefield.images.prediction import Prediction
from densefield.napari.jobs import Jobs
from densefield.napari.layers import GRID, IS_RESULT, MASK_OPACITY, as_image, placement_like
from densefield.propagation.propagate import Propagator
from densefield.propagation.strokes import TooFewLabels


@dataclass
class _Cache:
    """What holds for as long as the image is unchanged. A job keeps the one that it began with."""

    propagator: Propagator | None = None
    strokes: np.ndarray | None = None


class Drawing:
    """It only ever writes to the two layers that it has made, and lets go of the mask once that is edited."""

    def __init__(self, viewer: Viewer, jobs: Jobs, channels: Sequence[ImageLayer], strokes: Labels) -> None:
        self.channels = list(channels)
        self.strokes = strokes
        self.mask: Labels | None = None
        self.doubt: ImageLayer | None = None
        self.is_followed = False
        self.shows_doubt = False
        self._viewer = viewer
        self._jobs = jobs
        self._is_mask_ours = False
        self._is_busy = False
        self._is_asked_again = False
        self._cache = _Cache()
        for layer in channels:
            layer.events.data.connect(self.forget_image)
        for event in ("scale", "translate", "units"):
            channels[0].events[event].connect(self._place_layers)
        self._place_layers()
        strokes.events.paint.connect(self._follow)
        strokes.events.data.connect(self._follow)
        strokes.events.set_data.connect(self._follow_undo)
        # So that the strokes are saved with the scan's geometry, wherever their layer came from.
        if strokes.metadata.get(GRID) is None:
            strokes.metadata[GRID] = channels[0].metadata.get(GRID)

    def image(self) -> Image:
        return as_image(self.channels, self.strokes.ndim)

    def forget_image(self) -> None:
        self._cache = _Cache()

    def free_memory(self) -> None:
        """Drop the features and the lattice, but remember which strokes the mask is from."""
        self._cache = _Cache(strokes=self._cache.strokes)

    def update(self) -> None:
        """Bring the mask up to date. Strokes that arrive meanwhile are taken together afterwards."""
        self._is_asked_again = self._is_busy
        if not self._is_busy:
            self._is_busy = True
            self._jobs.start(partial(self._propagate, self._cache), self._show, self._finish)

    def _place_layers(self) -> None:
        """Voxels are matched by their indices, so the layers must be shown where the image is."""
        self.forget_image()
        image = self.channels[0]
        for layer in (self.strokes, self.mask, self.doubt):
            if layer is not None and layer.ndim <= image.ndim:
                layer.scale = image.scale[-layer.ndim :]
                layer.translate = image.translate[-layer.ndim :]
                layer.units = image.units[-layer.ndim :]

    def _follow(self) -> None:
        if self.is_followed:
            self.update()

    def _follow_undo(self) -> None:
        """napari tells of an undo only by the event that it also sends for each new slice."""
        if self.mask is not None:
            self._follow()

    def _propagate(self, cache: _Cache) -> tuple[np.ndarray, np.ndarray] | None:
        strokes = np.array(self.strokes.data)
        if cache.strokes is not None and np.array_equal(strokes, cache.strokes):
            return None
        cache.strokes = strokes
        if cache.propagator is None:
            self._jobs.message.emit("Measuring the image. The first time after installing, this compiles for a while.")
            cache.propagator = Propagator(self.image())
        try:
            prediction = cache.propagator(strokes)
        except TooFewLabels:
            self._jobs.message.emit("Paint at least two labels, such as 1 on the background and 2 on the structure.")
            return None
        return mask_of(prediction), _doubt(prediction)

    def _show(self, result: tuple[np.ndarray, np.ndarray] | None) -> None:
        layers = self._viewer.layers
        if result is None or self.strokes not in layers:
            return
        mask, doubt = result
        name = self.channels[0].name
        if self.mask is not None and self._is_mask_ours and self.mask in layers:
            self.mask.data = mask
        else:
            self.mask = self._add(Labels, mask, name=f"{name} mask", opacity=MASK_OPACITY)
            self._is_mask_ours = True
            # The second comes during a drag, and the first only at its end.
            for event in ("paint", "labels_update", "name"):
                self.mask.events[event].connect(self._let_go)
        if self.doubt is not None and self.doubt in layers:
            self.doubt.data = doubt
        else:
            options = {"colormap": "yellow", "blending": "additive", "contrast_limits": (0.1, 0.5), "rgb": False}
            self.doubt = self._add(ImageLayer, doubt, name=f"{name} unsure", visible=self.shows_doubt, **options)
        self._jobs.message.emit("The mask is up to date. Paint where it is wrong or unsure.")

    def _add(self, kind: type[Layer], data: np.ndarray, **options: Any) -> Any:
        """Add a layer beneath the strokes, and leave the brush where it is."""
        layers = self._viewer.layers
        layer = kind(data, **placement_like(self.channels[0], data.ndim), **options)
        layer.metadata[IS_RESULT] = True
        selected = list(layers.selection)
        layers.insert(layers.index(self.strokes), layer)
        layers.selection = selected
        return layer

    def _let_go(self, event: Any) -> None:
        if event.source is self.mask:
            self._is_mask_ours = False

    def _finish(self) -> None:
        self._is_busy = False
        if self._is_asked_again:
            self.update()


def mask_of(prediction: Prediction) -> np.ndarray:
    """The labels as one number for each voxel, even if they are colours."""
    return as_label_map(prediction.labels, "the result").data[0]


def _doubt(prediction: Prediction) -> np.ndarray:
    """The probability that a voxel's label is wrong."""
    assert prediction.probabilities is not None
    return 1 - prediction.probabilities.data.max(0)
