"""The part of the panel that pairs images with their strokes, and has the mask follow those."""

from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image as ImageLayer
from napari.layers import Labels
from qtpy.QtWidgets import QCheckBox

from densefield.napari.drawing import Drawing
from densefield.napari.jobs import Jobs
from densefield.napari.layers import IS_RESULT, placement_like, shape_of
from densefield.napari.widgets import Box, ImageList, LabelsChoice

_BRUSH_SIZE = 3


class PaintBox(Box):
    """An image has at most one strokes layer, and a strokes layer one image. Only the chosen image's are followed."""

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

    @property
    def current(self) -> Drawing | None:
        """The drawing on the chosen image."""
        for drawing in self.drawings:
            if any(layer in drawing.channels for layer in self.images.chosen):
                return drawing
        return None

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
        self._pair(strokes)
        self.jobs.message.emit("Paint label 1 on the background, and 2, 3 and so on in the structures.")

    def _update_mask(self) -> None:
        self.chosen_channels()
        drawing = self.current
        if drawing is None:
            raise ValueError("This image has no strokes. Press New strokes, or choose a Labels layer.")
        drawing.forget_image()  # whose voxels may have been edited in place
        drawing.update()

    def _pair(self, strokes: Labels) -> None:
        """Make these the chosen image's strokes. The layers of the pairs that this ends stay as they are."""
        current = self.current
        if current is not None and current.strokes is strokes:
            return
        for drawing in list(self.drawings):
            if drawing is current or drawing.strokes is strokes:
                self._drop(drawing)
        self.drawings.append(Drawing(self.viewer, self.jobs, self.chosen_channels(), strokes))
        self._show_choice()

    def _drop(self, drawing: Drawing) -> None:
        drawing.is_followed = False
        self.drawings.remove(drawing)

    def _on_strokes_chosen(self) -> None:
        strokes = self.strokes.chosen
        if strokes is not None:
            self.jobs.attempt(lambda: self._pair(strokes))

    def _on_inserted(self, event: Any) -> None:
        """A new Labels layer that fits the chosen image becomes its strokes, if it has none."""
        layer = event.value
        self._refresh()
        channels = self.images.chosen
        is_users = isinstance(layer, Labels) and IS_RESULT not in layer.metadata
        if is_users and channels and self.current is None and shape_of(channels[0])[-layer.ndim :] == shape_of(layer):
            self._pair(layer)

    def _refresh(self) -> None:
        layers = self.viewer.layers
        for drawing in list(self.drawings):
            drawing.set_channels([layer for layer in drawing.channels if layer in layers])
            if not drawing.channels or drawing.strokes not in layers:
                self._drop(drawing)
        self.images.refresh()

    def _show_choice(self) -> None:
        current = self.current
        labels = [layer for layer in self.viewer.layers if isinstance(layer, Labels)]
        for drawing in self.drawings:
            drawing.is_followed = drawing is current and self.follow.isChecked()
            drawing.shows_doubt = self.show_doubt.isChecked()
            if drawing is not current:
                drawing.forget_image()
        if current is None:
            self.strokes.offer(labels, None)
        else:
            current.set_channels(self.images.chosen)
            self.strokes.offer(labels, current.strokes)

    def _on_doubt_toggled(self, is_shown: bool) -> None:
        self._show_choice()
        drawing = self.current
        if drawing is not None and drawing.doubt is not None:
            drawing.doubt.visible = is_shown
