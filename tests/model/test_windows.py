"""The network's windows: their blending, their precision, their flips, and those that are skipped."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from spies import spying
from untrained import blobs, untrained

import densefield
from densefield.model import inference
from densefield.model.inference import PredictOptions
from densefield.model.windows import blended_logits, window_count
from densefield.networks.precision import without_tf32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return densefield.load(untrained(tmp_path_factory.mktemp("model") / "run", (5, 12, 9)))


def monai_logits(model, image):
    with torch.no_grad():
        return sliding_window_inference(image[None], model.description.patch_size, 1, model.network, 0.5, "gaussian")[0]


@pytest.mark.parametrize("shape", [(5, 12, 9), (2, 7, 30), (9, 25, 13), (1, 24, 10)])
def test_the_blend_is_monais(model, shape):
    image, windows = torch.randn(1, *shape), []
    with spying(model.network, "forward", lambda result, _: windows.append(len(result))):
        expected = monai_logits(model, image)
    torch.testing.assert_close(blended_logits(model, image, "float32"), expected, atol=1e-4, rtol=1e-4)
    assert window_count(shape, model.description.patch_size) == sum(windows)


def test_windows_of_one_value_run_once_and_change_nothing(model):
    image, windows = torch.full((1, 5, 12, 200), -2.0), []
    image[..., :10] = torch.randn(1, 5, 12, 10)
    image[..., 150:] = 1
    with spying(model.network, "forward", lambda result, _: windows.append(len(result))):
        logits = blended_logits(model, image, "float32")
    assert sum(windows) <= 8 < window_count(image.shape[1:], model.description.patch_size) / 4
    torch.testing.assert_close(logits, monai_logits(model, image), atol=1e-4, rtol=1e-4)


def test_mirroring_makes_the_result_follow_a_flip_of_the_trained_axes_alone(tmp_path):
    model, picture = densefield.load(untrained(tmp_path / "run", (16, 16))), blobs((1, 16, 16))
    with pytest.raises(ValueError, match="train with --mirror"):
        model.predict(picture, mirror=True)
    model.description = replace(model.description, mirror_axes=(1,))

    def gap(axis, mirror):
        options = {"probabilities": True, "crf": False, "mirror": mirror}
        flipped = model.predict(np.flip(picture, axis), **options).probabilities.data
        return np.abs(np.flip(flipped, axis) - model.predict(picture, **options).probabilities.data).max()

    assert gap(2, mirror=True) < 1e-4
    assert min(gap(2, mirror=False), gap(1, mirror=True)) > 0.05


@pytest.mark.parametrize(
    ("asked", "side", "is_native", "chosen"),
    [
        (None, 64, True, "float32"),
        (None, 65, True, "bf16"),
        (None, 65, False, "float32"),
        ("float32", 65, True, "float32"),
    ],
)
def test_only_a_large_scan_on_a_device_with_bf16_is_rounded_unasked(monkeypatch, asked, side, is_native, chosen):
    monkeypatch.setattr(inference, "has_bf16", lambda _: is_native)
    assert PredictOptions(precision=asked).precision_for((side,) * 3, torch.device("cpu")) == chosen


def test_bf16_changes_few_labels(trained_run, phantom):
    model, scan = densefield.load(trained_run), min((phantom / "imagesTs").iterdir())
    exact, rounded = (model.predict(scan, probabilities=True, precision=name) for name in ("float32", "bf16"))
    assert 0 < np.abs(exact.probabilities.data - rounded.probabilities.data).mean() < 2e-3
    assert np.mean(exact.labels.data != rounded.labels.data) < 2e-3


def test_tf32_is_off_while_the_network_runs_and_is_then_put_back(model):
    convolutions, seen = torch.backends.cudnn.conv, set()
    assert convolutions.fp32_precision == "tf32"
    with spying(model.network, "forward", lambda *_: seen.add(convolutions.fp32_precision)):
        model.predict(blobs((1, 5, 12, 9)))
    assert (seen, convolutions.fp32_precision) == ({"ieee"}, "tf32")

    first, second = without_tf32(), without_tf32()  # as in two threads, of which the first ends first
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert convolutions.fp32_precision == "ieee"
    second.__exit__(None, None, None)
    assert convolutions.fp32_precision == "tf32"
