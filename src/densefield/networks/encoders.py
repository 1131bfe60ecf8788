"""The papers' encoders: U-Net, VGG-16 and ResNet, without their classifiers."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from torch import Tensor, nn

from densefield.networks.blocks import DEFAULT_STYLE, ConvBlock, Pool, ResidualBlock, Sizes, Style
from densefield.options.network import Pooling

_STEM_SIZE = 7


class Encoder(nn.Module):
    """Runs `stages` in turn and returns the feature map of each, the finest first.

    Map i has `channels[i]` channels and ⌈size / reductions[i]⌉ voxels along each axis. That, and the image's
    `in_channels`, is all that a decoder needs to know.

    >>> stages = [ConvBlock(1, 8, (3, 3)), ResidualBlock(8, 16, (3, 3), stride=(2, 2))]
    >>> encoder = Encoder(1, stages, channels=(8, 16), reductions=[(1, 1), (2, 2)])
    """

    def __init__(
        self, in_channels: int, stages: Iterable[nn.Module], channels: Sequence[int], reductions: Sequence[Sizes]
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.in_channels = in_channels
        self.channels = tuple(channels)
        self.reductions = tuple(reductions)

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = []
        features = image
        for stage in self.stages:
            features = stage(features)
            maps.append(features)
        return maps


class PlainEncoder(Encoder):
    """Blocks of convolutions with pooling between them: a U-Net's or, with `convolutions` (2, 2, 3, 3, 3), VGG-16.

    `filters` and `kernel_sizes` have an entry for each level, and `strides` one between each two.

    >>> PlainEncoder(1, filters=(4, 8), kernel_sizes=[(3, 3)] * 2, strides=[(2, 2)]).reductions
    ((1, 1), (2, 2))
    """

    def __init__(
        self,
        in_channels: int,
        filters: Sequence[int],
        kernel_sizes: Sequence[Sizes],
        strides: Sequence[Sizes],
        style: Style = DEFAULT_STYLE,
        *,
        convolutions: Sequence[int] | None = None,
        pooling: Pooling = "max",
    ) -> None:
        convolutions = convolutions or (2,) * len(filters)
        stages = []
        channels = in_channels
        for level, width in enumerate(filters):
            pool: nn.Module = nn.Identity()
            if level > 0:
                pool = Pool(strides[level - 1], pooling)
            block = ConvBlock(channels, width, kernel_sizes[level], style, convolutions=convolutions[level])
            stages.append(nn.Sequential(pool, block))
            channels = width
        full_size = (1,) * len(kernel_sizes[0])
        reductions = list(accumulate(strides, reduced_further, initial=full_size))
        super().__init__(in_channels, stages, filters, reductions)


class ResNetEncoder(Encoder):
    """A strided stem, then levels of `blocks` residual blocks each.

    `filters` and `strides` have an entry for each level, the stem included. `kernel_sizes` has one more, for the
    image's own scale, where the stem is 7 voxels wide along each axis whose entry is above 1.

    >>> ResNetEncoder(1, filters=(4, 4), kernel_sizes=[(3, 3)] * 3, strides=[(2, 2)] * 2).reductions
    ((2, 2), (4, 4))
    """

    def __init__(
        self,
        in_channels: int,
        filters: Sequence[int],
        kernel_sizes: Sequence[Sizes],
        strides: Sequence[Sizes],
        style: Style = DEFAULT_STYLE,
        *,
        blocks: Sequence[int] = (3, 4, 6, 3),
        bottleneck: bool = False,
    ) -> None:
        stem_size = _along_used_axes(kernel_sizes[0], _STEM_SIZE)
        stages = [nn.Sequential(*style.layers(in_channels, filters[0], stem_size, strides[0]))]
        channels = [filters[0]]
        for level, width in enumerate(filters[1:], start=1):
            stage = nn.Sequential()
            # The level after the stem shrinks by pooling, and each later one by the stride of its first block.
            stride: Sizes | None = strides[level]
            if level == 1:
                stage.append(_overlapping_pool(strides[level]))
                stride = None
            block_channels = channels[-1]
            kernel_size = kernel_sizes[level + 1]
            for _ in range(blocks[level - 1]):
                block = ResidualBlock(block_channels, width, kernel_size, style, stride=stride, bottleneck=bottleneck)
                stage.append(block)
                block_channels = block.out_channels
                stride = None
            stages.append(stage)
            channels.append(block_channels)
        super().__init__(in_channels, stages, channels, list(accumulate(strides, reduced_further)))


def reduced_further(reduction: Sizes, stride: Sizes) -> Sizes:
    """Return the reduction of a map after one more `stride`."""
    return tuple(total * step for total, step in zip(reduction, stride, strict=True))


def _overlapping_pool(stride: Sizes) -> nn.Module:
    window = _along_used_axes(stride, 3)
    padding = tuple(size // 2 for size in window)
    if len(stride) == 2:
        return nn.MaxPool2d(window, stride, padding)
    return nn.MaxPool3d(window, stride, padding)


def _along_used_axes(sizes: Sizes, width: int) -> Sizes:
    """Return a window that is `width` wide along each axis whose size is above 1, and 1 wide along the others."""
    window = [1] * len(sizes)
    for axis, size in enumerate(sizes):
        if size > 1:
            window[axis] = width
    return tuple(window)
