"""Segmentation networks in 2D and 3D, and the blocks that they are built from.

The length of a kernel size or stride makes a block 2D or 3D. To build a network of your own:

>>> import torch
>>> stages = [ConvBlock(1, 8, (3, 3)), ResidualBlock(8, 16, (3, 3), stride=(2, 2))]
>>> encoder = Encoder(1, stages, channels=(8, 16), reductions=[(1, 1), (2, 2)])
>>> decoder = UNetDecoder(encoder)
>>> head = Pointwise(8, 3)
>>> images = torch.randn(1, 1, 9, 10)
>>> head(decoder(images, encoder(images))[0]).shape
torch.Size([1, 3, 9, 10])
"""

from densefield.networks.blocks import ConvBlock, Pointwise, Pool, ResidualBlock, Style, Upsample
from densefield.networks.decoders import FCN8Decoder, UNetDecoder
from densefield.networks.encoders import Encoder, PlainEncoder, ResNetEncoder
from densefield.networks.loss import segmentation_loss
from densefield.networks.network import Network, he_initialize
from densefield.networks.timm_encoder import TimmEncoder
from densefield.networks.with_crf import WithCRF

__all__ = [
    "ConvBlock",
    "Encoder",
    "FCN8Decoder",
    "Network",
    "PlainEncoder",
    "Pointwise",
    "Pool",
    "ResNetEncoder",
    "ResidualBlock",
    "Style",
    "TimmEncoder",
    "UNetDecoder",
    "Upsample",
    "WithCRF",
    "he_initialize",
    "segmentation_loss",
]
