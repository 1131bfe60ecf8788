"""The part of the panel that trains, saves, opens and applies networks. torch is imported only by its jobs."""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from qtpy.QtWidgets import QCheckBox, QComboBox, QDoubleSpinBox, QFileDialog, QProgressBar

import densefield
from densefield.images.guards import first_few
from densefield.napari.drawing import mask_of
from densefield.napari.layers import as_image, shape_of
from densefield.napari.paint_box import PaintBox
from densefield.napari.widgets import Box

if TYPE_CHECKING:
    from densefield.model.model import Model
    from densefield.training.loop import StepProgress

ON_MASKS = "the masks"
ON_STROKES = "the strokes alone"
ON_FULL_LABELS = "the strokes layers, as full masks"
_DEFAULT_MINUTES = 2.0
_MINUTES_RANGE = (0.1, 24 * 60)


class ModelBox(Box):
    """It keeps every model that is trained or opened, so that none is lost to the next."""

    def __init__(self, paint: PaintBox) -> None:
        super().__init__("Network", paint.viewer, paint.jobs)
        _isolate_triton()
        self._paint = paint
        self._models: list[Model] = []
        self._stop = threading.Event()

        self.source = QComboBox()
        self.source.addItems([ON_MASKS, ON_STROKES, ON_FULL_LABELS])
        self.source.setToolTip("Those of every image that has a strokes layer. In a full mask, 0 is the background.")
        self.minutes = QDoubleSpinBox()
        self.minutes.setDecimals(1)
        self.minutes.setRange(*_MINUTES_RANGE)
        self.minutes.setValue(_DEFAULT_MINUTES)
        self.progress = QProgressBar()
        self.models = QComboBox()
        self.models.setPlaceholderText("none")
        self.allow_unusual = QCheckBox("Allow an unusual image")
        self.allow_unusual.setToolTip("Segment it even if it is far from all that the model was trained on.")
        for choice in (self.source, self.models):
            choice.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)

        self.form.addRow("Train on", self.source)
        self.form.addRow("Minutes", self.minutes)
        self.add_buttons({"Train": self._train, "Stop": self._stop_training})
        self.form.addRow(self.progress)
        self.form.addRow("Model", self.models)
        self.add_buttons({"Open…": self._open, "Save…": self._save, "Apply": self._apply})
        self.form.addRow(self.allow_unusual)
        self._show_training(False)

    def shut_down(self) -> None:
        self._stop.set()

    def _train(self) -> None:
        source = self.source.currentText()
        sources = []
        for drawing in self._paint.drawings:
            if not np.any(drawing.strokes.data):
                continue
            labels = drawing.mask if source == ON_MASKS else drawing.strokes
            if labels is None or labels not in self.viewer.layers:
                name = drawing.channels[0].name
                raise ValueError(f"{name} has strokes but no mask. Choose it, and press Update mask.")
            sources.append((drawing.channels, labels))
        if not sources:
            raise ValueError("There is nothing to train on yet. Press New strokes, and paint at least two labels.")
        minutes = self.minutes.value()
        unlabelled = 0 if source == ON_STROKES else None

        def fit() -> "Model":
            # The labels are copied, as the user may go on painting.
            pairs = [(as_image(channels, labels.ndim), np.array(labels.data)) for channels, labels in sources]
            return densefield.fit(pairs, minutes=minutes, ignore_label=unlabelled, on_step=self._on_step)

        self._stop.clear()
        self._show_training(True)
        self.jobs.message.emit(
            f"Training on {first_few([labels.name for _, labels in sources])}. You can go on painting."
        )
        self.jobs.start(fit, self._on_trained, partial(self._show_training, False))

    def _on_step(self, progress: "StepProgress") -> bool:
        self.jobs.in_window(partial(self._show_step, progress))
        return threading.main_thread().is_alive() and not self._stop.is_set()

    def _show_step(self, progress: "StepProgress") -> None:
        self.progress.setValue(round(100 * progress.done))
        self.progress.setFormat(f"step {progress.step:,}, {progress.seconds_left:,.0f} s left")

    def _show_training(self, is_training: bool) -> None:
        self.buttons["Train"].setEnabled(not is_training)
        self.buttons["Stop"].setEnabled(is_training)
        self.progress.setVisible(is_training)
        self.progress.reset()

    def _stop_training(self) -> None:
        self._stop.set()
        self.jobs.message.emit("Stopping. The best model so far is kept.")

    def _on_trained(self, model: "Model") -> None:
        self._add(f"trained {len(self._models) + 1}, not saved", model)
        self.jobs.message.emit(
            "Trained. Only another image can show how good the model is: apply it to one, and save it."
        )

    def _add(self, name: str, model: "Model") -> None:
        self._models.append(model)
        self.models.addItem(name)
        self.models.setCurrentIndex(len(self._models) - 1)

    def _chosen_model(self) -> "Model":
        if self.models.currentIndex() < 0:
            raise ValueError("There is no model yet. Train one, or open a saved one.")
        return self._models[self.models.currentIndex()]

    def _open(self) -> None:
        folder = QFileDialog.getExistingDirectory(self, "Open a model's folder")
        if not folder:
            return

        def add(model: "Model") -> None:
            self._add(Path(folder).name, model)
            self.jobs.message.emit(f"Opened {folder}.")

        self.jobs.message.emit(f"Opening {folder}.")
        self.start("Open…", lambda: densefield.load(folder, device=None), add)

    def _save(self) -> None:
        model = self._chosen_model()
        index = self.models.currentIndex()
        folder, _ = QFileDialog.getSaveFileName(self, "Name a new folder for the model", "model")
        if not folder:
            return

        def rename(_: None) -> None:
            self.models.setItemText(index, Path(folder).name)
            self.jobs.message.emit(f"Saved the model to {folder}.")

        self.start("Save…", partial(model.save, folder), rename)

    def _apply(self) -> None:
        model = self._chosen_model()
        channels = self._paint.chosen_channels()
        first = channels[0]
        allow_unusual = self.allow_unusual.isChecked()
        axes = min(first.ndim, 3)
        # To a model of pictures with several channels, those may be the first axis of one layer.
        is_lone_layer = len(channels) == 1 and not first.rgb
        model_channels = len(model.description.channel_names)
        if is_lone_layer and first.ndim == 3 and model_channels > 1 and shape_of(first)[0] == model_channels:
            axes = 2

        def predict() -> np.ndarray:
            return mask_of(model.predict(as_image(channels, axes), allow_unusual=allow_unusual))

        def show(labels: np.ndarray) -> None:
            self.add_result(labels, f"{first.name} prediction", like=first)
            self.jobs.message.emit(f"Segmented {first.name}.")

        self.jobs.message.emit(f"Segmenting {first.name}.")
        self.start("Apply", predict, show)


def _isolate_triton() -> None:
    """Load Triton's library so that it uses its own LLVM. torch imports it for any training, even on a CPU.

    Mesa's OpenGL drivers have put another LLVM into the viewer's process, and Triton would crash on that one.
    """
    package = find_spec("triton")
    if sys.platform == "linux" and package is not None and package.origin is not None:
        with suppress(OSError):  # another layout, which is left to torch
            ctypes.CDLL(str(Path(package.origin).parent / "_C" / "libtriton.so"), os.RTLD_DEEPBIND)
