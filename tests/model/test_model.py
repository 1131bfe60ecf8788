import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from untrained import untrained

import densefield
from densefield.images.image import Image
from densefield.preprocessing.intensities import Raw


def image_of(data):
    return Image(data[None].astype(np.float32), (1.0, 1.0, 1.0), "mm", np.eye(4)[:, [2, 1, 0, 3]])


def test_windows_leave_no_seams(trained_run):
    """With a network that has no context to lose, many windows must equal one pass over the whole scan."""
    model = densefield.load(trained_run)
    model.description = replace(model.description, largest_component=())
    torch.manual_seed(0)
    pointwise = torch.nn.Conv3d(1, 4, 1)
    model.network.forward = pointwise.forward
    image = image_of(np.random.default_rng(0).random((21, 50, 61)))
    prepared = torch.from_numpy(model.description.preprocessing(image.data, image.spacing))[None]
    whole = model(prepared).softmax(1)[0].detach().numpy()
    np.testing.assert_allclose(model.predict(image, probabilities=True).probabilities.data, whole, atol=2e-3)
    without = model.predict(image, probabilities=True, crf=False).probabilities.data
    assert np.abs(without - whole).max() > 0.05


def test_a_windows_edge_counts_for_little(trained_run):
    model = densefield.load(trained_run)
    model.description = replace(model.description, patch_size=(16, 16, 16))

    def wrong_at_the_edges(windows):
        logits = torch.zeros(len(windows), 4, 16, 16, 16)
        logits[:, 1, :, :, [0, -1]] = 1
        return logits

    model.network.forward = wrong_at_the_edges
    found = model.predict(image_of(np.zeros((16, 16, 48))), probabilities=True, crf=False).probabilities.data
    assert np.abs(found[:, 8, 8, 1:-1] - 0.25).max() < 0.005


def test_a_scan_smaller_than_the_patch_keeps_its_size(trained_run):
    image = image_of(np.random.default_rng(0).random((3, 5, 7)))
    assert densefield.load(trained_run).predict(image).labels.data.shape == (1, 3, 5, 7)


def test_a_model_needs_only_its_description_and_weights(trained_run, phantom, tmp_path):
    for name in ("model.json", "weights.safetensors"):
        shutil.copy(trained_run / name, tmp_path)
    scan = next((phantom / "imagesTs").iterdir())
    np.testing.assert_array_equal(*(densefield.load(run).predict(scan).labels.data for run in (tmp_path, trained_run)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content | {"format_version": 99}, "format version 99.*Upgrade"),
        (lambda content: content | {"patch_size": "large"}, "damaged at patch_size"),
        (lambda content: content | {"label_values": [0, 1]}, "number of labels"),
        (lambda content: content | {"crf": None}, "weights.safetensors"),
        (lambda content: {}, "lacks 'format_version'"),
        (lambda content: [], "model.json"),
    ],
)
def test_a_damaged_or_newer_description_is_explained(trained_run, tmp_path, damage, message):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "model.json").write_text(json.dumps(damage(json.loads((run / "model.json").read_text()))))
    with pytest.raises(ValueError, match=message):
        densefield.load(run)


def test_cut_or_missing_weights_are_explained(trained_run, tmp_path):
    weights = shutil.copytree(trained_run, tmp_path / "run") / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"Cannot open .*weights\.safetensors"):
        densefield.load(weights.parent)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="holds no trained model"):
        densefield.load(weights.parent)


@pytest.mark.parametrize("shape", [(3, 12, 17), (2, 1, 9)])
@pytest.mark.parametrize("order", [[2, 1, 0, 3], [2, 0, 1, 3]])
@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_a_2d_model_takes_each_slice_of_a_turned_stack_as_it_would_alone(tmp_path, shape, order, signs):
    model = densefield.load(untrained(tmp_path / "run", (8, 8), spacing=(1.0, 1.0), normalization=(Raw(),)))
    data = np.random.default_rng(0).random((1, *shape), np.float32)
    stack = Image(data, (3.0, 1.5, 0.8), "mm", np.eye(4)[:, order] * [3, 1.5 * signs[0], 0.8 * signs[1], 1])
    each = [model.predict(stack.picture(index), probabilities=True).probabilities.data for index in range(shape[0])]
    np.testing.assert_array_equal(model.predict(stack, probabilities=True).probabilities.data, np.stack(each, 1))
