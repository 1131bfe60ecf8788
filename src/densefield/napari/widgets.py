"""The parts that the panel's boxes are made of."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image as ImageLayer
from napari.layers import Labels, Layer
from napari.utils.events import disconnect_events
from qtpy.QtCore import QSignalBlocker, Signal
from qtpy.QtWidgets import QAbstractItemView, QComboBox, QFormLayout, QGroupBox, QHBoxLayout, QListWidget, QPushButton

from densefield.napari.jobs import Jobs
from densefield.napari.layers import IS_RESULT, MASK_OPACITY, placement_like, scans_in, shape_of

_LIST_HEIGHT = 72


class Box(QGroupBox):
    """A titled form, whose buttons turn an error into a message."""

    def __init__(self, title: str, viewer: Viewer, jobs: Jobs) -> None:
        super().__init__(title)
        self.viewer = viewer
        self.jobs = jobs
        self.form = QFormLayout(self)
        self.buttons: dict[str, QPushButton] = {}

    def shut_down(self) -> None:
        """Stop listening to the viewer, as the panel has been closed."""
        disconnect_events(self.viewer.layers.events, self)

    def add_buttons(self, actions: dict[str, Callable[[], None]]) -> None:
        row = QHBoxLayout()
        for title, action in actions.items():
            button = QPushButton(title)
            self.buttons[title] = button
            button.clicked.connect(lambda *_, action=action: self.jobs.attempt(action))
            row.addWidget(button)
        self.form.addRow(row)

    def start(self, title: str, work: Callable[[], Any], on_result: Callable[[Any], None]) -> None:
        """Start the job of the button with this title, which cannot be pressed again until that ends."""
        button = self.buttons[title]
        button.setEnabled(False)
        self.jobs.start(work, on_result, lambda: button.setEnabled(True))

    def add_result(self, labels: np.ndarray, name: str, like: Layer) -> None:
        placement = placement_like(like, labels.ndim)
        placement["metadata"][IS_RESULT] = True
        self.viewer.add_labels(labels, name=name, opacity=MASK_OPACITY, **placement)


class ImageList(QListWidget):
    """The viewer's images, of which several can be chosen as the channels of one."""

    changed = Signal()

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.setMaximumHeight(_LIST_HEIGHT)
        self.setToolTip("Hold Ctrl to choose several layers as the channels of one image.")
        self._viewer = viewer
        self._layers: list[ImageLayer] = []
        self.itemSelectionChanged.connect(self.changed)

    @property
    def chosen(self) -> list[ImageLayer]:
        return [self._layers[row] for row in sorted(index.row() for index in self.selectedIndexes())]

    def choose(self, layers: Sequence[ImageLayer]) -> None:
        with QSignalBlocker(self):
            for row, layer in enumerate(self._layers):
                self.item(row).setSelected(layer in layers)
        self.changed.emit()

    def refresh(self) -> None:
        """List the viewer's images, and choose any new one. Channels keep their order when their layers are moved."""
        scans = scans_in(self._viewer.layers)
        chosen = [layer for layer in self.chosen if layer in scans]
        new_layers = [layer for layer in scans if layer not in self._layers]
        for layer in new_layers:
            # napari blends all but the first of the layers that it has split from one image.
            is_channel = chosen and layer.blending == "additive" and shape_of(layer) == shape_of(chosen[0])
            if is_channel:
                chosen.append(layer)
            else:
                chosen = [layer]
        self._layers = [layer for layer in self._layers if layer in scans] + new_layers
        with QSignalBlocker(self):
            self.clear()
            self.addItems([layer.name for layer in self._layers])
        self.choose(chosen)


class LabelsChoice(QComboBox):
    """One of some Labels layers, or none."""

    def __init__(self) -> None:
        super().__init__()
        self.setPlaceholderText("none")
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self._layers: list[Labels] = []

    @property
    def chosen(self) -> Labels | None:
        if self.currentIndex() < 0:
            return None
        return self._layers[self.currentIndex()]

    def offer(self, layers: Sequence[Labels], chosen: Labels | None) -> None:
        self._layers = list(layers)
        with QSignalBlocker(self):
            self.clear()
            self.addItems([layer.name for layer in layers])
            self.setCurrentIndex(self._layers.index(chosen) if chosen in self._layers else -1)
