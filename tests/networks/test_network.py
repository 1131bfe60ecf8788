import sys
from itertools import product
from typing import get_args

import monai
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from safetensors.torch import save_file

import densefield
from densefield import DenseCRF, Network, WithCRF, segmentation_loss
from densefield.networks.blocks import InstanceNorm, depth_to_space, space_to_depth
from densefield.options.base import Loss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: monai.networks.nets.UNet(3, 2, 4, channels=(4, 8), strides=(2,)), (8, 12, 12)),
        (lambda: smp.Unet("resnet18", encoder_weights=None, in_channels=2, classes=4), (32, 64)),
    ],
    ids=["MONAI", "segmentation_models_pytorch"],
)
@pytest.mark.parametrize("reference", ["posterior", "image"])
def test_a_users_own_network_takes_a_crf(make, shape, reference):
    model, image = WithCRF(make(), DenseCRF(4, reference=reference)), torch.randn(2, 2, *shape)
    refined = model(image)
    torch.testing.assert_close(refined, model.crf(model.network(image), image))
    refined.square().mean().backward()
    assert all(value.grad is not None for value in model.parameters())


def test_spacing_and_mask_reach_the_crf():
    network, crf, image = Network(1, 2, axes=2, filters=2), DenseCRF(2), torch.randn(1, 1, 20, 20)
    mask = image[:, 0] > 0
    expected = crf(network(image), spacing=(5.0, 1.0), mask=mask)
    assert torch.equal(WithCRF(network, crf, spacing=(5.0, 1.0))(image, mask=mask), expected)
    assert torch.equal(WithCRF(network, crf, spacing=(9.0, 9.0))(image, spacing=(5.0, 1.0), mask=mask), expected)


@pytest.mark.parametrize(("level", "step"), [("e1", 1), ("e3", 4), ("e5", 16), ("d4", 8), ("d2", 2), ("d1", 1)])
def test_an_fl_crf_compares_its_levels_softmax_enlarged_by_nearest_neighbour(level, step):
    network = Network(1, 3, axes=2, filters=4, feature_level=level)
    model, image = WithCRF(network, DenseCRF(3, reference="features")), torch.randn(1, 1, 32, 32)
    refined, auxiliary = model.with_auxiliary(image)
    coarse = auxiliary[..., ::step, ::step]
    assert torch.equal(auxiliary, coarse.repeat_interleave(step, 2).repeat_interleave(step, 3))
    assert not torch.equal(coarse[..., 0, 0], coarse[..., 0, 1])
    assert torch.equal(refined, model.crf(network(image), features=auxiliary.softmax(1)))
    auxiliary.sum().backward()
    assert any(value.grad is not None for value in network.decoder.parameters()) == level.startswith("d")


@pytest.mark.parametrize("flows", [False, True])
def test_the_crf_trains_the_feature_head_only_when_asked(flows):
    network = Network(1, 3, axes=2, filters=4, feature_level="e2")
    model = WithCRF(network, DenseCRF(3, reference="features", reference_gradient=flows))
    model(torch.randn(1, 1, 32, 32)).square().mean().backward()
    assert (network.feature_head.weight.grad is not None) == flows


def test_a_feature_level_and_a_features_kernel_need_each_other():
    with pytest.raises(ValueError, match="with a feature_level"):
        WithCRF(Network(1, 2, axes=2, filters=2), DenseCRF(2, reference="features"))
    with pytest.raises(ValueError, match="no kernel uses"):
        WithCRF(Network(1, 2, axes=2, filters=2, feature_level="e1"), DenseCRF(2))


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_pretrained_weights_are_loaded_for_any_channel_count_and_survive_he_initialisation(tmp_path, channels):
    source = timm.create_model("resnet18")
    save_file(source.state_dict(), file := tmp_path / "model.safetensors")
    network = Network(channels, 2, axes=2, encoder="timm:resnet18", pretrained=file, initialization="he")
    loaded = network.encoder.stages[0]
    assert torch.equal(loaded.layer3[0].conv1.weight, source.layer3[0].conv1.weight)
    first = source.conv1.weight.sum(1) if channels == 1 else source.conv1.weight[:, 0] * 3 / channels
    torch.testing.assert_close(loaded.conv1.weight[:, 0], first)
    assert network(torch.randn(2, channels, 40, 40)).shape == (2, 2, 40, 40)


def test_weights_of_another_model_or_of_none_are_refused(tmp_path):
    save_file({"conv1.weight": torch.zeros(1, 3, 1, 1)}, tmp_path / "other.safetensors")
    for name in ("text.safetensors", "text.pth"):
        (tmp_path / name).write_text("no weights")
    for file, encoder in product(tmp_path.iterdir(), ("timm:test_resnet", "timm:test_efficientnet")):
        with pytest.raises(ValueError, match="Cannot load the pretrained weights"):
            Network(3, 2, axes=2, encoder=encoder, pretrained=file)


def test_a_missing_timm_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ValueError, match=r'pip install "densefield\[timm\]"'):
        Network(3, 2, axes=2, encoder="timm:resnet18")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "resnet18"}, "expected one of unet, vgg16"),
        ({"encoder": "timm:resnet81"}, "Did you mean"),
        ({"encoder": "timm:resnet18.nothing"}, "no weights named.*a1_in1k"),
        ({"encoder": "timm:local-dir:somewhere"}, "timm has no model"),
        ({"encoder": "timm:resnet18", "axes": 3}, "is 2D.*--slices"),
        ({"encoder": "timm:resnet18", "filters": 8}, "its own filters"),
        ({"encoder": "resnet34", "pretrained": True}, "Only timm's"),
        ({"encoder": "resnet34", "levels": 6}, "resnet34 has 5"),
        ({"encoder": "resnet34", "pooling": "average"}, "its own way"),
        ({"decoder": "fcn8", "feature_level": "d1"}, "FCN-8 has no level d1"),
        ({"decoder": "fcn8", "levels": 2}, "fuses 3 levels"),
        ({"levels": 3, "feature_level": "e4"}, "ends at e3"),
        ({"levels": 3, "feature_level": "d3"}, "ends at d2"),
        ({"levels": 1, "feature_level": "d1"}, "needs a deeper network"),
        ({"levels": 3, "filters": (4, 8)}, "one for each level"),
        ({"levels": 2, "strides": [(2, 2, 2)]}, "1 entries of 2"),
        ({"levels": 3, "strides": (2, 2)}, "2 entries of 2"),
        ({"encoder": "timm:resnet18", "levels": 9}, "has 5"),
        ({"levels": 2.5}, "levels is 2.5"),
        ({"norm": "layer"}, "norm is 'layer'"),
        ({"filters": 0}, "filters is 0"),
        ({"axes": 4}, "axes is 4"),
        ({"depth": 4}, "no option 'depth'.*levels"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Network(1, 2, **{"axes": 2} | options)


def test_an_image_of_the_wrong_shape_is_explained():
    with pytest.raises(ValueError, match=r"expects \(batch, 1, depth, height, width\)"):
        Network(1, 2, axes=3, filters=2)(torch.zeros(1, 1, 8, 8))


# Both classes have probability ½ at two voxels of class 0 and one of class 1. The fourth voxel is ignored.
CROSS_ENTROPY, DICE, FOREGROUND_DICE = 0.693147, (2 / 3.5 + 1 / 2.5) / 2, (1 + 1) / (2.5 + 1)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ce", CROSS_ENTROPY),
        ("dice", 1 - DICE),
        ("dice+ce", CROSS_ENTROPY + 1 - DICE),
        ("foreground-dice+ce", CROSS_ENTROPY + 1 - FOREGROUND_DICE),
    ],
)
def test_each_loss_matches_a_hand_worked_value_and_ignored_voxels_get_no_gradient(kind, expected):
    logits = torch.tensor([[[0.0, 0.0, 0.0, 5.0], [0.0, 0.0, 0.0, -1.0]]], requires_grad=True)
    classes = torch.tensor([[0, 0, 1, 255]], dtype=torch.uint8)
    loss = segmentation_loss(logits, classes, kind, ignore_label=255)
    assert loss.item() == pytest.approx(expected)
    assert segmentation_loss(logits[:, 1:], classes[:, None], kind, ignore_label=255).item() == loss.item()
    loss.backward()
    assert logits.grad[0, 0].ne(0).tolist() == [True, True, True, False]
    assert segmentation_loss(logits, torch.full((1, 4), 255), kind, ignore_label=255).isfinite()


@pytest.mark.parametrize("kind", get_args(Loss))
def test_every_loss_that_can_be_chosen_is_lower_for_the_truth_and_skips_ignored_voxels(kind):
    classes = torch.tensor([[0, 1, 2, 255]])
    right = torch.eye(3, 4).unsqueeze(0).requires_grad_()
    loss = segmentation_loss(right, classes, kind, ignore_label=255)
    assert loss < segmentation_loss(-right, classes, kind, ignore_label=255)
    loss.backward()
    assert right.grad[0].any(0).tolist() == [True, True, True, False]


def test_a_label_beyond_the_classes_is_an_error():
    with pytest.raises(ValueError, match="classes holds 255"):
        segmentation_loss(torch.zeros(1, 2, 2), torch.tensor([[0, 255]]))


@pytest.mark.parametrize("slices", range(1, 11))
def test_a_thin_volume_gets_the_gradients_that_double_precision_gives(slices):
    """Single precision runs in oneDNN, which has failed on some thin shapes. Double precision does not."""
    options = {"levels": 3, "filters": 4, "norm": "none", "initialization": "he"}
    network = Network(2, 3, axes=3, encoder="resnet34", decoder="fcn8", **options)
    image, gradients = torch.randn(2, 2, slices, 20, 18), []
    for dtype in (torch.float32, torch.float64):
        loss = network.to(dtype)(image.to(dtype)).square().mean()
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    assert all((single - double).norm() <= 1e-2 * double.norm() for single, double in zip(*gradients, strict=True))


@pytest.mark.parametrize("shape", [(1, 4, 5, 6, 7), (3, 4, 9, 8), (2, 4, 1, 1)])
def test_instance_normalisation_is_torchs_in_value_and_gradient(shape):
    ours, theirs = InstanceNorm(4), torch.nn.GroupNorm(4, 4)
    torch.nn.init.normal_(ours.weight)
    theirs.load_state_dict(ours.state_dict())
    features = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    cotangent, results = torch.randn(shape), []
    for norm in (ours, theirs):
        output = norm.eval()(features)
        results.append([output, *torch.autograd.grad(output, [features, *norm.parameters()], cotangent)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_cells_are_torchs_pixel_unshuffle_and_can_be_undone():
    image, volume = torch.randn(2, 3, 4, 6), torch.randn(1, 2, 3, 5, 7)
    torch.testing.assert_close(space_to_depth(image, (2, 2)), torch.nn.functional.pixel_unshuffle(image, 2))
    torch.testing.assert_close(depth_to_space(space_to_depth(volume, (1, 2, 3)), (1, 2, 3))[..., :5, :7], volume)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 13, 10)])
@pytest.mark.parametrize("options", [{"feature_level": "d2"}, {"decoder": "fcn8"}, {"encoder": "resnet34"}], ids=str)
def test_a_network_on_cells_labels_every_voxel(shape, options):
    network = densefield.Network(2, 3, axes=3, filters=2, levels=3, cell_size=(1, 2, 2), **options)
    image = torch.randn(2, 2, *shape)
    before = network(image)
    network.favour_first_class(2.0)
    logits, auxiliary = network.with_auxiliary(image)
    torch.testing.assert_close(logits - before, torch.tensor([2.0, 0, 0]).view(3, 1, 1, 1).expand(2, 3, *shape))
    assert auxiliary is None or auxiliary.shape == logits.shape
