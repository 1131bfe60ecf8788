"""The networks are the published ones."""

import pytest
import torch
import torchvision

from densefield import Network
from densefield.networks import Style
from densefield.networks.decoders import LearnedInterpolation


def copy_in_order(source, target):
    for ours, theirs in zip(target.state_dict().values(), source.state_dict().values(), strict=True):
        ours.copy_(theirs)


@pytest.mark.parametrize("name", ["resnet34", "resnet50", "resnet101"])
def test_a_resnet_encoder_computes_what_torchvisions_does(name):
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(*list(getattr(torchvision.models, name)().children())[:-2]).eval()
    ours = Network(3, 2, axes=2, encoder=name, norm="batch").encoder.eval()
    copy_in_order(theirs, ours)
    image = torch.randn(1, 3, 65, 70)
    torch.testing.assert_close(ours(image)[-1], theirs(image))


def test_the_vgg_encoder_computes_what_torchvisions_does():
    torch.manual_seed(0)
    theirs = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])[:-1]
    ours = Network(3, 2, axes=2, encoder="vgg16", norm="none").encoder
    copy_in_order(theirs, ours)
    image = torch.randn(1, 3, 32, 48)
    torch.testing.assert_close(ours(image)[-1], theirs(image), rtol=1e-4, atol=1e-7)


def test_vgg_fcn8_has_vggs_dense_layers_and_enlarges_by_eight():
    with torch.device("meta"):
        decoder = Network(3, 21, axes=2, encoder="vgg16", decoder="fcn8").decoder
    shapes = [tuple(value.shape) for value in decoder.parameters() if value.ndim > 1]
    scores, dense = [(21, 256), (21, 512)], [(4096, 512, 7, 7), (4096, 4096, 1, 1), (21, 4096)]
    assert shapes == [*scores, *dense, (21, 21, 16, 16), (21, 21, 4, 4), (21, 21, 4, 4)]


def test_ronnebergers_unet_has_its_31_million_weights():
    with torch.device("meta"):
        network = Network(1, 2, axes=2, filters=64, norm="none", upsampling="transposed")
    assert sum(value.numel() for value in network.parameters()) == pytest.approx(31.03e6, rel=1e-3)


@pytest.mark.parametrize("factor", [(2, 2), (8, 3), (1, 2, 4)])
def test_fcn_upsampling_starts_as_linear_interpolation(factor):
    scores = torch.randn(1, 3, *[5] * len(factor), generator=torch.Generator().manual_seed(0))
    mode = "bilinear" if len(factor) == 2 else "trilinear"
    inner = (..., *(slice(step, -step) for step in factor))
    expected = torch.nn.functional.interpolate(scores, scale_factor=factor, mode=mode)
    torch.testing.assert_close(LearnedInterpolation(3, factor)(scores)[inner], expected[inner])


@pytest.mark.parametrize(("after", "order"), [(False, ["BatchNorm2d", "ReLU"]), (True, ["ReLU", "BatchNorm2d"])])
def test_normalisation_goes_before_or_after_the_activation(after, order):
    layers = Style(norm="batch", norm_after_activation=after).layers(1, 2, (3, 3))
    assert [type(layer).__name__ for layer in layers] == ["Conv2d", *order]


def test_he_initialisation_has_a_variance_of_two_over_the_fan_in():
    torch.manual_seed(0)
    network = Network(1, 2, axes=3, levels=2, norm="none", upsampling="transposed", initialization="he")
    convolution, transposed = network.encoder.stages[1][1][0], network.decoder.upsamplers[0].project
    assert convolution.weight.var().item() == pytest.approx(2 / (32 * 27), rel=0.05)
    assert transposed.weight.var().item() == pytest.approx(2 / 64, rel=0.05)
    assert not convolution.bias.any()


def test_normalised_logits_have_zero_mean_and_unit_variance():
    torch.manual_seed(0)
    logits = Network(1, 3, axes=2, filters=4, normalize_logits=True)(torch.randn(2, 1, 40, 40))
    variance, mean = torch.var_mean(logits, (0, 2, 3))
    assert (*mean.tolist(), *variance.tolist()) == pytest.approx((0, 0, 0, 1, 1, 1), abs=0.01)
