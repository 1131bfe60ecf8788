"""Mixed precision, which the CPU can imitate."""

import json

import pytest
import torch
from small_scans import BRIEFLY, pictures
from spies import spying

import densefield
from densefield.networks import Style
from densefield.training import crf_history, objective, records
from densefield.training.checkpoint import read_checkpoint
from densefield.training.distributed.group import Ranks

OPTIONS = BRIEFLY | {"crf": "intensity", "warm_up": 0, "batch_size": 2}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr(records, "plot_curves", lambda *_: None)
    monkeypatch.setattr(crf_history, "plot_crf_curves", lambda *_: None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_only_the_network_computes_in_half_precision(tmp_path, device, precision, dtype):
    network, rest = [], set()

    def note(*tensors):
        rest.update((tensor.dtype, torch.is_autocast_enabled(device)) for tensor in tensors)

    with (
        spying(densefield.Network, "outputs", lambda result, *_: network.append(result[0].dtype)),
        spying(densefield.DenseCRF, "forward", lambda result, _, logits, image, **__: note(result, logits, image)),
        spying(objective, "segmentation_loss", lambda result, logits, *_, **__: note(result, logits)),
    ):
        options = OPTIONS | {"steps": 8, "precision": precision, "device": device}
        model = densefield.train(pictures(tmp_path / "data"), tmp_path / "run", **options)
    assert (network[:9], network[-1]) == ([dtype] * 9, torch.float32)  # a small whole case is predicted in float32
    assert rest == {(torch.float32, False)}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert not torch.equal(model.crf.compatibility.cpu(), torch.eye(3))


def test_the_precision_and_its_scaler_survive_resuming(tmp_path):
    data, options = pictures(tmp_path / "data"), OPTIONS | {"optimizer": "adam"}
    densefield.train(data, tmp_path / "whole", steps=8, precision="fp16", **options)
    densefield.train(data, tmp_path / "parts", steps=6, precision="fp16", **options)
    densefield.train(data, tmp_path / "parts", steps=8, resume=True, **options)
    whole, parts = (read_checkpoint(tmp_path / name)[1] for name in ("whole", "parts"))
    assert whole["scaler"]["_growth_tracker"] > 2
    for group in ("scaler", "model"):
        torch.testing.assert_close(parts[group], whole[group], rtol=0, atol=0)
    assert json.loads((tmp_path / "parts/training.json").read_text())["precision"] == "fp16"


@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [((2, 5, 5), 3, 1), ((3, 5, 5), 3, 1), ((4, 1, 3), 3, 2), ((3, 1), 3, 2), ((4, 2), 1, 2), ((5, 9, 9), 7, 2)],
)
def test_a_small_map_has_the_same_gradients_in_bf16(shape, kernel, stride):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*Style(norm="none").layers(8, 16, (kernel,) * len(shape), stride, activate=False))
    features = torch.randn(2, *shape, 8).movedim(-1, 1).requires_grad_()
    gradients = []
    for is_rounded in (False, True):
        with torch.autocast("cpu", enabled=is_rounded):
            total = layers(features).float().sum()
        gradients.append(torch.autograd.grad(total, [features, *layers.parameters()]))
    for exact, rounded in zip(*gradients, strict=True):
        assert (rounded - exact).abs().max() < 0.03 * exact.abs().max()


@pytest.mark.parametrize(("is_native", "precision"), [(True, "bf16"), (False, "float32")])
def test_a_cpu_trains_in_bf16_only_if_it_has_the_instructions(monkeypatch, is_native, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    assert objective.choose_precision(None, torch.device("cpu"), Ranks()) == precision
    assert objective.choose_precision("fp16", torch.device("cpu"), Ranks()) == "fp16"
