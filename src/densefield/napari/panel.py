"""The plugin's panel."""

import numpy as np
from napari import Viewer
from napari.layers import Labels
from qtpy.QtCore import QEvent, Qt
from qtpy.QtWidgets import QLabel, QVBoxLayout, QWidget

import densefield
from densefield.images.prediction import as_label_values
from densefield.napari.jobs import Jobs
from densefield.napari.layers import as_image
from densefield.napari.model_box import ModelBox
from densefield.napari.paint_box import PaintBox
from densefield.napari.widgets import Box, LabelsChoice
from densefield.preprocessing.resampling import most_likely


class Panel(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self.jobs = Jobs(self)
        self.paint = PaintBox(napari_viewer, self.jobs)
        self.model = ModelBox(self.paint)
        self.refine = RefineBox(self.paint)
        self.status = QLabel("Open an image, or a sample from the File menu, and press New strokes.")
        self.status.setWordWrap(True)
        self.status.setTextFormat(Qt.TextFormat.PlainText)
        self.jobs.message.connect(self.status.setText)

        layout = QVBoxLayout(self)
        for part in (self.paint, self.model, self.refine, self.status):
            layout.addWidget(part)
        layout.addStretch()

    def event(self, event: QEvent) -> bool:
        """napari closes a panel by taking it out of its dock, and Python may not collect it for a long time."""
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:
            for box in self.findChildren(Box):
                box.shut_down()
        return super().event(event)


class RefineBox(Box):
    """Refines any Labels layer on the chosen image, into a new layer."""

    def __init__(self, paint: PaintBox) -> None:
        super().__init__("Refine with the CRF", paint.viewer, paint.jobs)
        self._paint = paint
        self.labels = LabelsChoice()
        self.form.addRow("Labels", self.labels)
        self.add_buttons({"Refine": self._refine})
        events = self.viewer.layers.events
        for event in (events.inserted, events.removed, events.renamed):
            event.connect(self._refresh)
        self.viewer.layers.selection.events.active.connect(self._follow_selection)
        self._refresh()
        self._follow_selection()

    def shut_down(self) -> None:
        super().shut_down()
        self.viewer.layers.selection.events.active.disconnect(self._follow_selection)

    def _refresh(self) -> None:
        self._offer(self.labels.chosen)

    def _follow_selection(self) -> None:
        active = self.viewer.layers.selection.active
        if isinstance(active, Labels):
            self._offer(active)

    def _offer(self, chosen: Labels | None) -> None:
        self.labels.offer([layer for layer in self.viewer.layers if isinstance(layer, Labels)], chosen)

    def _refine(self) -> None:
        layer = self.labels.chosen
        if layer is None:
            raise ValueError("Choose the Labels layer to refine.")
        channels = self._paint.chosen_channels()

        def refine() -> tuple[np.ndarray, int]:
            labels = np.array(layer.data)
            values = np.unique(labels).tolist()
            if len(values) == 1:
                raise ValueError(f"{layer.name} holds only the label {values[0]}, so there is nothing to refine.")
            image = as_image(channels, labels.ndim)
            probabilities = densefield.refine(
                labels[None], image.data, kind="labels", spacing=image.spacing, label_values=values
            )
            refined = as_label_values(most_likely(probabilities), values)
            return refined, int(np.count_nonzero(refined != labels))

        def show(result: tuple[np.ndarray, int]) -> None:
            refined, changed = result
            self.add_result(refined, f"{layer.name} refined", like=layer)
            layer.visible = False  # or the specks that were removed would show through
            self.jobs.message.emit(
                f"The CRF changed {changed:,} of {refined.size:,} voxels. It does not always help, so compare with "
                f"{layer.name}, which is now hidden."
            )

        self.jobs.message.emit(f"Refining {layer.name}.")
        self.start("Refine", refine, show)
