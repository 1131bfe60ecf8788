"""Decoders, which read an encoder's channels and reductions and fit themselves to them."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from densefield.networks.blocks import (
    DEFAULT_STYLE,
    TRANSPOSED_CONVOLUTIONS,
    ConvBlock,
    Pointwise,
    Pool,
    Sizes,
    Style,
    Upsample,
    crop,
)
from densefield.networks.encoders import Encoder, reduced_further
from densefield.options.network import Activation, Upsampling

_FUSED_LEVELS = 3
_DROPOUT = 0.5


class UNetDecoder(nn.Module):
    """Climbs from the deepest map to the image's size. Each step upsamples, joins the encoder's map, and convolves.

    At a scale finer than the encoder's first level, the image itself is joined. The result is the map of each
    scale, the finest first, with `channels` and `reductions` as an encoder has.

    Args:
        filters: The width at the finest scale, doubling from there. By default each scale mirrors the encoder's.
        kernel_sizes: A size for each scale, the finest first. By default 3 along every axis.
        wide: Interpolate every channel, without narrowing them first.

    >>> from densefield.networks import PlainEncoder
    >>> encoder = PlainEncoder(1, filters=(2, 4, 8), kernel_sizes=[(3, 3)] * 3, strides=[(2, 2)] * 2)
    >>> image = torch.randn(1, 1, 9, 10)
    >>> [tuple(features.shape) for features in UNetDecoder(encoder)(image, encoder(image))]
    [(1, 2, 9, 10), (1, 4, 5, 5)]
    """

    def __init__(
        self,
        encoder: Encoder,
        filters: int | None = None,
        style: Style = DEFAULT_STYLE,
        *,
        kernel_sizes: Sequence[Sizes] | None = None,
        upsampling: Upsampling = "nearest",
        wide: bool = False,
    ) -> None:
        super().__init__()
        reductions = list(encoder.reductions)
        skip_channels = list(encoder.channels)
        widths = list(encoder.channels)
        # Add the scales that are finer than the encoder's first level. `pools` bring the image to each of them.
        self.pools = nn.ModuleList()
        while max(reductions[0]) > 1:
            reduction = _next_finer(reductions[0])
            reductions.insert(0, reduction)
            skip_channels.insert(0, encoder.in_channels)
            widths.insert(0, encoder.channels[0])
            if max(reduction) > 1:
                self.pools.insert(0, Pool(reduction, "average"))
            else:
                self.pools.insert(0, nn.Identity())
        if filters:
            # The last width is that of the encoder's deepest map, which is the decoder's input.
            widths[:-1] = [filters * 2**scale for scale in range(len(widths) - 1)]

        keeps_channels = wide and upsampling != "transposed"
        self.upsamplers = nn.ModuleList()
        self.blocks = nn.ModuleList()
        for scale, (width, coarser_width) in enumerate(pairwise(widths)):
            factor = _ratio(reductions[scale + 1], reductions[scale])
            narrowed_width = None if keeps_channels else width
            upsampler = Upsample(coarser_width, narrowed_width, factor, upsampling)
            kernel_size = (3,) * len(factor)
            if kernel_sizes:
                kernel_size = kernel_sizes[scale]
            self.upsamplers.append(upsampler)
            self.blocks.append(ConvBlock(skip_channels[scale] + upsampler.out_channels, width, kernel_size, style))

        # An encoder of one level leaves nothing to decode, and its one map is passed on.
        map_count = max(len(self.blocks), 1)
        self.channels = tuple(widths[:map_count])
        self.reductions = tuple(reductions[:map_count])

    def forward(self, image: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        skips = [pool(image) for pool in self.pools] + list(maps)
        features = skips.pop()
        if not skips:
            return [features]
        decoded = []
        for scale in reversed(range(len(skips))):
            skip = skips[scale]
            upsampled = crop(self.upsamplers[scale](features), skip.shape[2:])
            features = self.blocks[scale](torch.cat([skip, upsampled], dim=1))
            decoded.append(features)
        return decoded[::-1]


class FCN8Decoder(nn.Module):
    """Long et al.'s FCN-8s: class scores of the three deepest maps, summed from coarse to fine, then enlarged.

    The result is a list of one map: the scores, at the image's size and without a bias.

    Args:
        pooled: Score each map after pooling it, as VGG's pool3, pool4 and pool5.
        dense: Put VGG's two dense layers, as convolutions with dropout, before the deepest score. With VGG-16 in 2D
            they have over 100 million weights.

    >>> from densefield.networks import PlainEncoder
    >>> encoder = PlainEncoder(1, filters=(2, 4, 8), kernel_sizes=[(3, 3)] * 3, strides=[(2, 2)] * 2)
    >>> image = torch.randn(1, 1, 9, 10)
    >>> [tuple(scores.shape) for scores in FCN8Decoder(encoder, num_classes=3)(image, encoder(image))]
    [(1, 3, 9, 10)]
    """

    def __init__(
        self,
        encoder: Encoder,
        num_classes: int,
        style: Style = DEFAULT_STYLE,
        *,
        upsampling: Upsampling = "transposed",
        pooled: bool = False,
        dense: bool = False,
    ) -> None:
        super().__init__()
        if len(encoder.channels) < _FUSED_LEVELS:
            raise ValueError(f"FCN-8 fuses {_FUSED_LEVELS} levels, but the encoder has {len(encoder.channels)}.")
        channels = list(encoder.channels[-_FUSED_LEVELS:])
        reductions = list(encoder.reductions[-_FUSED_LEVELS:])
        axes = len(reductions[0])
        scorers = [nn.Sequential() for _ in channels]
        self.scorers = nn.ModuleList(scorers)
        if pooled:
            # Each map is pooled to the scale of the next, and the deepest by the same stride as the one before it.
            strides = [_ratio(coarse, fine) for fine, coarse in pairwise(reductions)]
            strides.append(strides[-1])
            for level, stride in enumerate(strides):
                scorers[level].append(Pool(stride))
                reductions[level] = reduced_further(reductions[level], stride)
        if dense:
            width = 8 * channels[-1]
            scorers[-1].extend(_dense_layers(channels[-1], width, axes, style.activation))
            channels[-1] = width

        self.upsamplers = nn.ModuleList()
        finer_reduction = (1,) * axes
        for scorer, in_channels, reduction in zip(scorers, channels, reductions, strict=True):
            scorer.append(Pointwise(in_channels, num_classes, bias=False))
            factor = _ratio(reduction, finer_reduction)
            if upsampling == "transposed":
                self.upsamplers.append(LearnedInterpolation(num_classes, factor))
            else:
                self.upsamplers.append(Upsample(num_classes, None, factor, upsampling))
            finer_reduction = reduction

    def forward(self, image: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        scores = [scorer(features) for scorer, features in zip(self.scorers, maps[-_FUSED_LEVELS:], strict=True)]
        fused = scores.pop()
        for level in reversed(range(1, _FUSED_LEVELS)):
            finer = scores[level - 1]
            fused = finer + crop(self.upsamplers[level](fused), finer.shape[2:])
        return [crop(self.upsamplers[0](fused), image.shape[2:])]


class LearnedInterpolation(nn.Module):
    """A transposed convolution that starts as linear interpolation of each channel."""

    def __init__(self, channels: int, factor: Sizes) -> None:
        super().__init__()
        kernel_size = [2 * step - step % 2 for step in factor]
        padding = [step // 2 for step in factor]
        convolution_type = TRANSPOSED_CONVOLUTIONS[len(factor)]
        self.convolution = convolution_type(channels, channels, kernel_size, factor, padding, bias=False)

        # The weights are the outer product of an identity over channels and a triangle along each axis.
        weight = torch.eye(channels)
        for size, step in zip(kernel_size, factor, strict=True):
            distance_from_centre = (torch.arange(size) - (size - 1) / 2).abs()
            weight = weight.unsqueeze(-1) * (1 - distance_from_centre / step)
        with torch.no_grad():
            self.convolution.weight.copy_(weight)

    def forward(self, scores: Tensor) -> Tensor:
        return self.convolution(scores)


def _dense_layers(in_channels: int, width: int, axes: int, activation: Activation) -> list[nn.Module]:
    """Return VGG's two dense layers, as convolutions with dropout."""
    # In 3D, a first layer 7 voxels wide would have 719 million weights.
    kernel_size = (7, 7) if axes == 2 else (3, 3, 3)
    style = Style(norm="none", activation=activation)
    return [
        *style.layers(in_channels, width, kernel_size),
        nn.Dropout(_DROPOUT),
        *style.layers(width, width, (1,) * axes),
        nn.Dropout(_DROPOUT),
    ]


def _next_finer(reduction: Sizes) -> Sizes:
    """Halve the reduction along each axis. An odd one cannot be halved, and goes straight to 1."""
    finer = []
    for step in reduction:
        if step % 2 == 0:
            finer.append(step // 2)
        else:
            finer.append(1)
    return tuple(finer)


def _ratio(coarse: Sizes, fine: Sizes) -> Sizes:
    if any(total % part for total, part in zip(coarse, fine, strict=True)):
        raise ValueError(f"The encoder reduces by {fine} and then by {coarse}, which is not a whole multiple.")
    return tuple(total // part for total, part in zip(coarse, fine, strict=True))
