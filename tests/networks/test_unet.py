import pytest
import torch

from densefield.networks import UNet, UNetSettings


def unet(kernel_sizes, strides, norm="batch"):
    settings = UNetSettings(
        in_channels=2, num_classes=3, filters=(4, 6, 8), kernel_sizes=kernel_sizes, strides=strides, norm=norm
    )
    return UNet(settings)


@pytest.mark.parametrize("norm", ["batch", "instance", "group"])
@pytest.mark.parametrize(
    ("kernel_sizes", "strides", "shape"),
    [
        (((3, 3),) * 3, ((2, 2),) * 2, (16, 12)),
        (((3, 3),) * 3, ((2, 2),) * 2, (13, 5)),
        (((1, 3, 3), (3, 3, 3), (3, 3, 3)), ((1, 2, 2), (2, 2, 2)), (3, 9, 14)),
    ],
)
def test_logits_have_the_images_size_and_gradients_reach_every_parameter(kernel_sizes, strides, shape, norm):
    torch.manual_seed(0)
    network = unet(kernel_sizes, strides, norm)
    logits = network(torch.randn(2, 2, *shape))
    assert logits.shape == (2, 3, *shape)
    logits.square().mean().backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in network.parameters())


def test_settings_that_mix_2d_and_3d_are_refused():
    with pytest.raises(ValueError, match="two axes, or all three"):
        unet(((3, 3),) * 3, ((2, 2, 2),) * 2)
