"""A U-Net whose pooling and kernels can differ from axis to axis."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from densefield.networks.blocks import ConvBlock, Norm, Pointwise, pool

_BACKGROUND_LOG_ODDS = 3.0


@dataclass(frozen=True, kw_only=True)
class UNetSettings:
    """`filters` and `kernel_sizes` have an entry for each level, and `strides` one between each two."""

    in_channels: int
    num_classes: int
    filters: tuple[int, ...]
    kernel_sizes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]
    norm: Norm = "instance"

    def __post_init__(self) -> None:
        if not len(self.filters) == len(self.kernel_sizes) == len(self.strides) + 1:
            raise ValueError("A U-Net needs filters and a kernel size for each level, and one stride fewer.")
        if {len(sizes) for sizes in (*self.kernel_sizes, *self.strides)} not in ({2}, {3}):
            raise ValueError("A U-Net's kernel sizes and strides must all have two axes, or all three.")


class UNet(nn.Module):
    """Maps images (B, in_channels, *S) of any size to logits (B, num_classes, *S)."""

    def __init__(self, settings: UNetSettings) -> None:
        super().__init__()
        self.settings = settings
        filters, norm = settings.filters, settings.norm
        levels = list(zip((settings.in_channels, *filters), filters, settings.kernel_sizes, strict=False))
        self.encoder = nn.ModuleList(ConvBlock(given, made, size, norm) for given, made, size in levels)
        self.pools = nn.ModuleList(map(pool, settings.strides))
        # Narrowing before upsampling does the work on an eighth of the voxels.
        self.narrowers = nn.ModuleList(Pointwise(made, given, bias=False) for given, made, _ in levels[1:])
        self.decoder = nn.ModuleList(ConvBlock(2 * made, made, size, norm) for _, made, size in levels[:-1])
        self.head = Pointwise(filters[0], settings.num_classes)
        # From even odds, the first steps all go to finding the background, and a rare class can be
        # pushed so low that it never recovers.
        with torch.no_grad():
            self.head.bias[0] += _BACKGROUND_LOG_ODDS
        self._layout = torch.channels_last_3d if len(settings.kernel_sizes[0]) == 3 else torch.channels_last

    def forward(self, image: Tensor) -> Tensor:
        # Unlike `contiguous`, `clone` also restrides one channel, which is how convolutions tell the layout.
        features = self.encoder[0](image.clone(memory_format=self._layout))
        skips = []
        for shrink, block in zip(self.pools, self.encoder[1:], strict=True):
            skips.append(features)
            features = block(shrink(features))
        for level, skip in reversed(list(enumerate(skips))):
            coarse = self.narrowers[level](features)
            fine = nn.functional.interpolate(coarse, scale_factor=self.settings.strides[level])
            if fine.shape != skip.shape:
                fine = fine[tuple(map(slice, skip.shape))].contiguous(memory_format=self._layout)
            features = self.decoder[level](torch.cat([skip, fine], dim=1))
        return self.head(features).contiguous()
