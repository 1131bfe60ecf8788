"""Segmentation networks, in 2D and 3D."""

from densefield.networks.unet import UNet, UNetSettings

__all__ = ["UNet", "UNetSettings"]
