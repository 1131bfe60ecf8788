"""The papers' encoders: U-Net, VGG-16 and ResNet, without their classifiers."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul

from torch import Tensor, nn

from densefield.networks.blocks import DEFAULT_STYLE, ConvBlock, Pool, ResidualBlock, Sizes, Style
from densefield.options.network import Pooling

_STEM_SIZE = 7


class Encoder(nn.Module):
    """Runs `stages` in turn and returns the feature map of each, the finest first.

    Map i has `channels[i]` channels and ⌈size / reductions[i]⌉ voxels along each axis. That, and the image's
    `in_channels`, is all that a decoder needs to know.
    """

    def __init__(
        self, in_channels: int, stages: Iterable[nn.Module], channels: Sequence[int], reductions: Sequence[Sizes]
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.in_channels, self.channels, self.reductions = in_channels, tuple(channels), tuple(reductions)

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [image]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class PlainEncoder(Encoder):
    """Blocks of convolutions with pooling between them: a U-Net's or, with `convolutions` (2, 2, 3, 3, 3), VGG-16.

    `filters` and `kernel_sizes` have an entry for each level, and `strides` one between each two.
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
        stages = []
        for level, (given, made) in enumerate(zip((in_channels, *filters), filters, strict=False)):
            count = convolutions[level] if convolutions else 2
            block = ConvBlock(given, made, kernel_sizes[level], style, convolutions=count)
            stages.append(nn.Sequential(Pool(strides[level - 1], pooling) if level else nn.Identity(), block))
        super().__init__(in_channels, stages, filters, _accumulated([(1,) * len(kernel_sizes[0]), *strides]))


class ResNetEncoder(Encoder):
    """A strided stem, then levels of `blocks` residual blocks each.

    `filters` and `strides` have an entry for each level, the stem included. `kernel_sizes` has one more, for the
    image's own scale, where the stem is 7 voxels wide along each axis whose entry is above 1.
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
        stem_size = tuple(_STEM_SIZE if size > 1 else 1 for size in kernel_sizes[0])
        stages = [nn.Sequential(*style.layers(in_channels, filters[0], stem_size, strides[0]))]
        channels = [filters[0]]
        for level, width in enumerate(filters[1:], start=1):
            stage, given = nn.Sequential(), channels[-1]
            stride: Sizes | None = strides[level]
            if level == 1:
                stage.append(_overlapping_pool(strides[level]))
                stride = None
            for _ in range(blocks[level - 1]):
                block = ResidualBlock(
                    given, width, kernel_sizes[level + 1], style, stride=stride, bottleneck=bottleneck
                )
                stage.append(block)
                given, stride = block.out_channels, None
            stages.append(stage)
            channels.append(given)
        super().__init__(in_channels, stages, channels, _accumulated(strides))


def _overlapping_pool(stride: Sizes) -> nn.Module:
    window, padding = (tuple(wide if step > 1 else flat for step in stride) for wide, flat in ((3, 1), (1, 0)))
    return (nn.MaxPool2d if len(stride) == 2 else nn.MaxPool3d)(window, stride, padding)


def _accumulated(strides: Sequence[Sizes]) -> list[Sizes]:
    return list(accumulate(strides, lambda total, stride: tuple(map(mul, total, stride))))
