"""Segmentation networks in 2D and 3D, and the blocks that they are built from."""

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
