"""The part of the panel that pairs images with their strokes, and has the mask follow those."""

from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image as ImageLayer
from napari.layers import Labels, Layer
from qtpy.QtWidgets import QCheckBox

from densefield.datasets.pairing import match_predictions
from densefield.datasets.roles import without_stroke_words
from densefield.napari.drawing import Drawing
from densefield.napari.jobs import Jobs
from densefield.napari.layers import IS_RESULT, placement_like, scans_in, shape_of
from densefield.napari.widgets import Box, ImageList, LabelsChoice

_BRUSH_SIZE = 3


class PaintBox(Box):
    """An image is a set of layers. It has at most one strokes layer, and a strokes layer has one image."""

    def __init__(self, viewer: Viewer, jobs: Jobs) -> None:
        super().__init__("Paint", viewer, jobs)
        self.drawings: list[Drawing] = []
        self.images = ImageList(viewer)
        self.strokes = LabelsChoice()
        self.follow = QCheckBox("Follow each stroke")
        self.follow.setChecked(True)
        self.show_doubt = QCheckBox("Show where it is unsure")
        self.form.addRow("Image", self.images)
        self.form.addRow("Strokes", self.strokes)
        self.add_buttons({"New strokes": self._new_strokes, "Update mask": self._update_mask})
        self.form.addRow(self.follow)
        self.form.addRow(self.show_doubt)

        self.images.changed.connect(self._show_choice)
        self.strokes.currentIndexChanged.connect(self._on_strokes_chosen)
        self.follow.toggled.connect(self._show_choice)
        self.show_doubt.toggled.connect(self._on_doubt_toggled)
        viewer.layers.events.inserted.connect(self._on_inserted)
        viewer.layers.events.removed.connect(self._refresh)
        viewer.layers.events.renamed.connect(self._refresh)
        self._refresh()
        for layer in viewer.layers:
            self._adopt(layer)

    @property
    def current(self) -> Drawing | None:
        return self._drawing_on(self.images.chosen)

    def chosen_channels(self) -> list[ImageLayer]:
        if not self.images.chosen:
            raise ValueError("No image is chosen. Open one, or pick one from the list at the top of the panel.")
        return self.images.chosen

    def shut_down(self) -> None:
        super().shut_down()
        for drawing in list(self.drawings):
            self._drop(drawing)

    def _new_strokes(self) -> None:
        image = self.chosen_channels()[0]
        shape = shape_of(image)[-3:]
        placement = placement_like(image, len(shape))
        strokes = self.viewer.add_labels(np.zeros(shape, np.uint8), name=f"{image.name} strokes", **placement)
        strokes.opacity = 1
        strokes.brush_size = _BRUSH_SIZE
        strokes.mode = "paint"
        self._pair(self.images.chosen, strokes)
        self.jobs.message.emit("Paint label 1 on the background, and 2, 3 and so on in the structures.")

    def _update_mask(self) -> None:
        self.chosen_channels()  # which refuses if no image is chosen
        drawing = self.current
        if drawing is None:
            raise ValueError("This image has no strokes. Press New strokes, or choose a Labels layer.")
        drawing.forget_image()  # whose voxels may have been edited in place
        drawing.update()

    def _drawing_on(self, channels: list[ImageLayer]) -> Drawing | None:
        for drawing in self.drawings:
            if drawing.channels == channels:
                return drawing
        return None

    def _pair(self, channels: list[ImageLayer], strokes: Labels) -> None:
        """Make these the image's strokes. The layers of the pairs that this ends stay as they are."""
        for drawing in list(self.drawings):
            if drawing.channels == channels or drawing.strokes is strokes:
                self._drop(drawing)
        self.drawings.append(Drawing(self.viewer, self.jobs, channels, strokes))
        self._show_choice()

    def _drop(self, drawing: Drawing) -> None:
        drawing.is_followed = False
        self.drawings.remove(drawing)

    def _on_strokes_chosen(self) -> None:
        strokes = self.strokes.chosen
        if strokes is not None:
            self.jobs.attempt(lambda: self._pair(self.chosen_channels(), strokes))

    def _on_inserted(self, event: Any) -> None:
        self._refresh()
        self._adopt(event.value)

    def _adopt(self, layer: Layer) -> None:
        """Give a Labels layer to the image of its name, or to the only one of its shape, if that has no strokes."""
        if not isinstance(layer, Labels) or IS_RESULT in layer.metadata:
            return
        scans = [scan for scan in scans_in(self.viewer.layers) if shape_of(scan)[-layer.ndim :] == shape_of(layer)]
        partners = match_predictions([layer.name], [scan.name for scan in scans], without_stroke_words)
        if partners:
            scans = [self.viewer.layers[partners[layer.name]]]
        if scans and set(scans) <= set(self.images.chosen):
            scans = self.images.chosen
        elif len(scans) != 1:
            return
        if self._drawing_on(scans) is None:
            self._pair(scans, layer)

    def _refresh(self) -> None:
        for drawing in list(self.drawings):
            if not all(layer in self.viewer.layers for layer in (drawing.strokes, *drawing.channels)):
                self._drop(drawing)
        self.images.refresh()

    def _show_choice(self) -> None:
        current = self.current
        for drawing in self.drawings:
            drawing.is_followed = self.follow.isChecked()
            drawing.shows_doubt = self.show_doubt.isChecked()
            if drawing is not current:
                drawing.free_memory()
        labels = [layer for layer in self.viewer.layers if isinstance(layer, Labels)]
        self.strokes.offer(labels, None if current is None else current.strokes)

    def _on_doubt_toggled(self, is_shown: bool) -> None:
        self._show_choice()
        drawing = self.current
        if drawing is not None and drawing.doubt is not None:
            drawing.doubt.visible = is_shown
