import re
import threading

import numpy as np
import pytest
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QFileDialog
from stroked_scenes import dice, material, organ

import densefield
from densefield.napari import drawing, model_box
from densefield.napari.samples import draw_cells


def open_organ(user, **options):
    image, strokes, _ = organ()
    user.viewer.add_image(image[0], name="scan", **options)
    user.press("New strokes")
    user.viewer.layers["scan strokes"].data = strokes
    user.wait()
    return user.viewer.layers


def paint_cells(user):
    """Strokes on the background, and on the cytoplasm and the nucleus of one cell."""
    user.viewer.open_sample("densefield", "cells")
    user.press("New strokes")
    _, truth = draw_cells((240, 288), seed=0)
    user.paint(1, (48, 10), (48, 140))
    y, x = np.argwhere(truth[:48, :48] == 2).mean(0)
    above = np.flatnonzero(truth[:48, round(x)] == 1)[0] + 4
    user.paint(2, (above, x - 4), (above, x + 4))
    user.paint(3, (y, x - 2), (y, x + 2))
    return truth + 1


def choose_folder(monkeypatch, folder):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(folder), ""))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(folder))


def test_the_mask_follows_strokes_and_their_undoing(user):
    layers = open_organ(user)
    strokes = layers["scan strokes"]
    assert layers["scan mask"].data[24, 74] == 1
    before = user.viewer.screenshot(flash=False)
    user.paint(2, (30, 68), (30, 80))
    assert layers["scan mask"].data[24, 74] == 2
    assert (user.viewer.screenshot(flash=False) != before).any(-1).mean() > 0.03
    expected = densefield.propagate(layers["scan"].data[None], strokes.data)
    np.testing.assert_array_equal(layers["scan mask"].data, expected.labels.data[0])
    np.testing.assert_array_equal(layers["scan unsure"].data, 1 - expected.probabilities.data.max(0))

    strokes.undo()
    user.wait()
    assert layers["scan mask"].data[24, 74] == 1
    np.testing.assert_array_equal(strokes.data, organ()[1])
    assert [layer.name for layer in layers] == ["scan", "scan mask", "scan unsure", "scan strokes"]


def test_one_label_is_a_hint_and_no_error(user):
    user.viewer.open_sample("densefield", "cells")
    user.press("New strokes")
    user.paint(1, (48, 10), (48, 140))
    assert "at least two labels" in user.panel.status.text()
    assert len(user.viewer.layers) == 2


def test_painting_goes_on_while_a_mask_is_made_and_while_it_appears(user, monkeypatch):
    may_finish = threading.Event()
    doubt = drawing._doubt
    monkeypatch.setattr(drawing, "_doubt", lambda prediction: may_finish.wait(60) and doubt(prediction))
    user.viewer.add_image(organ()[0][0], name="scan")
    user.press("New strokes")
    user.paint(1, (4, 10), (4, 50))
    user.paint(2, (36, 20), (36, 36), wait=False)
    user.mouse(QEvent.Type.MouseButtonPress, (30, 68))
    may_finish.set()
    user.wait()
    user.mouse(QEvent.Type.MouseMove, (30, 80))
    user.mouse(QEvent.Type.MouseButtonRelease, (30, 80))
    user.wait()
    layers = user.viewer.layers
    assert (layers["scan strokes"].data[30, 68:80] == 2).all()
    expected = densefield.propagate(layers["scan"].data[None], layers["scan strokes"].data)
    np.testing.assert_array_equal(layers["scan mask"].data, expected.labels.data[0])


def test_following_can_be_turned_off_and_doubt_on(user):
    layers = open_organ(user)
    user.panel.paint.follow.setChecked(False)
    user.paint(2, (30, 68), (30, 80))
    assert layers["scan mask"].data[24, 74] == 1
    user.press("Update mask")
    assert layers["scan mask"].data[24, 74] == 2
    assert not layers["scan unsure"].visible
    user.panel.paint.show_doubt.setChecked(True)
    assert layers["scan unsure"].visible


def test_a_mask_that_was_painted_on_is_not_written_again(user):
    layers = open_organ(user)
    edited = layers["scan mask"]
    edited.paint((60, 60), 9)
    user.paint(2, (30, 68), (30, 80))
    assert edited.data[60, 60] == 9
    assert layers["scan mask [1]"].data[24, 74] == 2


def test_a_mask_is_not_written_during_a_drag_on_it(user):
    layers = open_organ(user)
    mask = layers["scan mask"]
    layers.selection = [mask]
    mask.mode = "paint"
    mask.selected_label = 9
    user.mouse(QEvent.Type.MouseButtonPress, (60, 60))
    user.press("Update mask")
    user.mouse(QEvent.Type.MouseButtonRelease, (60, 60))
    assert mask.data[60, 60] == 9


def test_deleted_results_come_back_and_deleted_images_are_forgotten(user):
    layers = open_organ(user)
    layers.remove("scan mask")
    user.paint(2, (30, 68), (30, 80))
    assert "scan mask" in layers
    layers.remove("scan")
    user.press("Update mask")
    assert "No image is chosen" in user.take_errors()[0]


def test_scale_is_the_spacing_and_results_lie_on_the_image(user):
    layers = open_organ(user, scale=(3, 1), translate=(50, -20))
    image, strokes, _ = organ()
    expected = densefield.propagate(image, strokes, spacing=(3, 1)).probabilities.data
    np.testing.assert_array_equal(layers["scan unsure"].data, 1 - expected.max(0))
    for layer in layers:
        np.testing.assert_array_equal(layer.extent.world, layers["scan"].extent.world)


@pytest.mark.parametrize("form", ["rgb", "rgba", "split", "one layer", "multiscale"])
def test_every_channel_is_used(user, form):
    image, strokes, truth = material()
    channels = np.concatenate([np.zeros_like(image), np.zeros_like(image), (image / 4).clip(0, 1)])
    if form.startswith("rgb"):
        user.viewer.add_image(np.stack([*channels, np.ones_like(image[0])][: len(form)], -1), rgb=True)
    elif form == "split":
        user.viewer.add_image(channels, channel_axis=0)
    elif form == "one layer":
        user.viewer.add_image(channels)
    else:
        user.viewer.add_image([channels, channels[:, ::2, ::2]], multiscale=True)
    user.viewer.add_labels(strokes)
    user.press("Update mask")
    assert (user.panel.paint.current.mask.data == truth).mean() > 0.93


def test_strokes_on_one_slice_fill_a_volume(user):
    user.viewer.open_sample("densefield", "cells_3d")
    user.press("New strokes")
    _, truth = draw_cells((48, 144, 144), seed=2)
    z, y, x = np.argwhere(truth[:, :48, :48] == 2).mean(0).round().astype(int)
    user.viewer.dims.set_point(0, z)
    user.paint(1, (48, 5), (48, 100))
    user.paint(2, (y, x - 12), (y, x + 12))
    assert dice(user.viewer.layers["cells in 3D mask"].data == 2, truth > 0) > 0.85


def test_each_image_keeps_its_own_strokes(user):
    image, strokes, _ = organ()
    a, b = (user.viewer.add_image(image[0], name=name) for name in "ab")
    of_a, of_b, _ = (user.viewer.add_labels(strokes.copy(), name=name) for name in ("a_strokes", "b_strokes", "c"))
    for _ in range(2):
        paint = user.panel.paint
        for channels, expected in (([a], of_a), ([a, b], None), ([b], of_b), ([a], of_a)):
            paint.images.choose(channels)
            assert paint.strokes.chosen is expected
        user.close_panel()
        user.open_panel()
    user.viewer.layers.selection = [of_a]
    of_a.paint((30, 74), 2)  # while the other image is chosen
    user.wait()
    assert "a mask" in user.viewer.layers


def test_layers_follow_a_change_of_the_scale(user):
    layers = open_organ(user)
    layers["scan"].scale = (2, 1)
    assert {tuple(layer.scale) for layer in layers} == {(2, 1)}


def test_a_deleted_mask_is_not_trained_on(user):
    open_organ(user).remove("scan mask")
    user.press("Train")
    assert "scan has strokes but no mask" in user.take_errors()[0]


def test_paint_train_save_start_again_and_apply(user, tmp_path, monkeypatch):
    truth = paint_cells(user)
    assert (user.viewer.layers["cells mask"].data == truth).mean() > 0.93
    progress = user.panel.model.progress
    user.press("Train", wait=False)
    user.wait(lambda: re.match(r"step ([6-9]\d|\d{3})", progress.text()))
    user.press("Stop")
    choose_folder(monkeypatch, tmp_path / "model")
    user.press("Save…")
    user.press("Save…")
    assert "already holds a model" in user.take_errors()[0]

    user.close_panel()
    user.clear_layers()
    user.open_panel()
    user.viewer.open_sample("densefield", "other_cells")
    user.press("Open…")
    user.press("Apply")
    _, truth = draw_cells((240, 288), seed=1)
    assert (user.viewer.layers["other cells prediction"].data == truth + 1).mean() > 0.9


@pytest.mark.parametrize(
    ("source", "labels"),
    [(model_box.ON_MASKS, (1, 2)), (model_box.ON_STROKES, (1, 2)), (model_box.ON_FULL_LABELS, (0, 1))],
)
def test_a_network_learns_from_what_is_chosen(user, source, labels):
    layers = open_organ(user, scale=(2, 1))
    if source == model_box.ON_FULL_LABELS:
        layers["scan strokes"].data = organ()[2] - 1
    user.panel.model.source.setCurrentText(source)
    user.press("Train", wait=False)
    user.press("Stop")
    description = user.panel.model._chosen_model().description
    assert description.label_values == labels
    assert description.preprocessing.spacing == (2, 1)


def test_closing_the_panel_stops_its_training(user):
    open_organ(user)
    user.panel.model.minutes.setValue(60)
    user.press("Train", wait=False)
    [training] = [thread for thread in threading.enumerate() if thread.name == "densefield-viewer"]
    user.close_panel()
    training.join(120)
    user.open_panel()
    assert not training.is_alive()


def test_refining_makes_a_new_layer_in_the_same_values(user):
    image, _, truth = material()
    speckled = np.where(np.random.default_rng(0).random(truth.shape) < 0.1, 3 - truth, truth) * 300
    user.viewer.add_image(image[0])
    rough = user.viewer.add_labels(speckled.copy(), name="rough")
    user.press("Refine")
    assert (user.viewer.layers["rough refined"].data == truth * 300).mean() > 0.95
    np.testing.assert_array_equal(rough.data, speckled)
    assert not rough.visible


@pytest.mark.parametrize(
    ("button", "message"),
    [
        ("New strokes", "No image is chosen"),
        ("Train", "nothing to train on"),
        ("Apply", "no model yet"),
        ("Save…", "no model yet"),
        ("Open…", "holds no trained model"),
        ("Refine", "Choose the Labels layer"),
    ],
)
def test_a_mistake_is_a_message(user, button, message, tmp_path, monkeypatch):
    choose_folder(monkeypatch, tmp_path)
    user.press(button)
    [error] = user.take_errors()
    assert message in error
    assert user.panel.status.text() == error


def test_strokes_of_another_shape_are_a_message(user):
    user.viewer.add_image(organ()[0][0])
    user.viewer.add_labels(material()[1])
    user.panel.paint.strokes.setCurrentIndex(0)
    user.press("Update mask")
    assert "(96, 96)" in user.take_errors()[0]
