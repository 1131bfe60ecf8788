"""Works the napari plugin as a user does, with the mouse. The viewer's benchmark uses it too."""

import time

import napari
import numpy as np
from napari.utils.notifications import notification_manager
from qtpy.QtCore import QEvent, QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtWidgets import QApplication


class User:
    def __init__(self):
        self.viewer = napari.Viewer()
        self.viewer.window.resize(1400, 1000)

    def open_panel(self):
        self._dock, self.panel = self.viewer.window.add_plugin_dock_widget("densefield", "Segment from strokes")
        self.wait()

    def close_panel(self):
        self._dock.destroyOnClose()
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)

    def clear_layers(self):
        for layer in self.viewer.layers:
            layer.mode = "pan_zoom"  # napari can crash on a software display if a layer goes while it has a brush
        self.viewer.layers.clear()

    def take_errors(self):
        """The errors that napari has shown since the last call."""
        errors = [record.message for record in notification_manager.records if record.severity == "error"]
        notification_manager.records.clear()
        return errors

    def press(self, title, wait=True):
        buttons = self.panel.paint.buttons | self.panel.model.buttons | self.panel.refine.buttons
        assert buttons[title].isEnabled()
        buttons[title].click()
        if wait:
            self.wait()

    def paint(self, label, *points, wait=True):
        """Drag the mouse through points of the active layer's displayed plane, as (y, x)."""
        self.viewer.layers.selection.active.selected_label = label
        self.mouse(QEvent.Type.MouseButtonPress, points[0])
        for point in points[1:]:
            self.mouse(QEvent.Type.MouseMove, point)
        self.mouse(QEvent.Type.MouseButtonRelease, points[-1])
        if wait:
            self.wait()

    def mouse(self, kind, point):
        layer = self.viewer.layers.selection.active
        canvas = self.viewer.window._qt_viewer.canvas
        world = np.multiply(point, layer.scale[-2:]) + layer.translate[-2:]
        x, y = canvas.view.scene.node_transform(canvas.view.canvas.scene).map(world[::-1])[:2]
        left, none = Qt.MouseButton.LeftButton, Qt.MouseButton.NoButton
        changed = none if kind == QEvent.Type.MouseMove else left
        held = none if kind == QEvent.Type.MouseButtonRelease else left
        event = QMouseEvent(kind, QPointF(x, y), QPointF(x, y), changed, held, Qt.KeyboardModifier.NoModifier)
        QApplication.sendEvent(canvas.native, event)
        if kind != QEvent.Type.MouseButtonRelease:
            self.pause(0.03)  # vispy and napari drop moves that come faster

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() > end)

    def wait(self, condition=None):
        """Run the window until `condition` holds, or else until no job is left."""
        deadline = time.monotonic() + 300
        while True:
            QApplication.processEvents()
            if condition() if condition else not self.panel.jobs.running:
                return
            assert time.monotonic() < deadline, self.panel.status.text()
            time.sleep(0.002)
