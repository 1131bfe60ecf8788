"""He initialisation."""

from torch import nn

from densefield.networks.decoders import LearnedInterpolation
from densefield.networks.timm_encoder import TimmEncoder


def he_initialize(module: nn.Module) -> None:
    """Draw each convolution's weights from N(0, 2 / fan-in), and zero its bias.

    A timm encoder, which may be pretrained, and FCN-8's interpolation keep their own starting weights.
    """
    if isinstance(module, TimmEncoder | LearnedInterpolation):
        return
    if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        # A transposed convolution whose windows do not overlap takes one voxel into each output.
        transposed = getattr(module, "transposed", False)
        fan_in = len(module.weight) if transposed else module.weight[0].numel()
        nn.init.normal_(module.weight, std=(2 / fan_in) ** 0.5)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    for child in module.children():
        he_initialize(child)
