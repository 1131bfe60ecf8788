"""Decoders, which read an encoder's channels and reductions and fit themselves to them."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor, nn

from densefield.networks.blocks import (
    DEFAULT_STYLE,
    TRANSPOSED,
    ConvBlock,
    Pointwise,
    Pool,
    Sizes,
    Style,
    Upsample,
    crop,
)
from densefield.networks.encoders import Encoder
from densefield.options.network import Upsampling

_FUSED_LEVELS = 3
_DROPOUT = 0.5


class UNetDecoder(nn.Module):
    """From the deepest map up to the image's size: upsample, join the encoder's map of that scale, and convolve.

    At a scale finer than the encoder's first level, the image itself is joined. The result is the map of each
    scale, the finest first, with `channels` and `reductions` as an encoder has.

    Args:
        filters: At the finest scale, doubling from there. By default each scale mirrors the encoder's.
        kernel_sizes: For each scale, the finest first. By default 3 along every axis.
        wide: Interpolate every channel, without narrowing them first.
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
        reductions, skips = list(encoder.reductions), list(encoder.channels)
        self.pools = nn.ModuleList()
        while max(reductions[0]) > 1:
            reductions.insert(0, tuple(1 if step % 2 else step // 2 for step in reductions[0]))
            skips.insert(0, encoder.in_channels)
            self.pools.insert(0, Pool(reductions[0], "average") if max(reductions[0]) > 1 else nn.Identity())
        mirrored = [encoder.channels[0]] * len(self.pools) + list(encoder.channels)
        widths = [filters << scale if filters else width for scale, width in enumerate(mirrored[:-1])]
        widths.append(skips[-1])

        self.upsamplers, self.blocks = nn.ModuleList(), nn.ModuleList()
        for scale, (width, coarser) in enumerate(pairwise(widths)):
            keeps_all = wide and upsampling != "transposed"
            factor = _ratio(reductions[scale + 1], reductions[scale])
            upsampler = Upsample(coarser, None if keeps_all else width, factor, upsampling)
            size = kernel_sizes[scale] if kernel_sizes else (3,) * len(factor)
            self.upsamplers.append(upsampler)
            self.blocks.append(ConvBlock(skips[scale] + upsampler.out_channels, width, size, style))
        # An encoder of one level leaves nothing to decode.
        self.channels, self.reductions = tuple(widths[:-1] or widths), tuple(reductions[:-1] or reductions)

    def forward(self, image: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        *skips, features = [pool(image) for pool in self.pools] + list(maps)
        decoded = []
        for scale, skip in reversed(list(enumerate(skips))):
            fine = crop(self.upsamplers[scale](features), skip.shape[2:])
            features = self.blocks[scale](torch.cat([skip, fine], dim=1))
            decoded.append(features)
        return decoded[::-1] or [features]


class FCN8Decoder(nn.Module):
    """Long et al.'s FCN-8s: class scores of the three deepest maps, summed from coarse to fine, then enlarged.

    The result is a list of one map: the scores, at the image's size and without a bias.

    Args:
        pooled: Score each map after pooling it, as VGG's pool3, pool4 and pool5.
        dense: Put VGG's two dense layers, as convolutions with dropout, before the deepest score.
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
        channels, reductions = encoder.channels[-_FUSED_LEVELS:], encoder.reductions[-_FUSED_LEVELS:]
        one = (1,) * len(reductions[0])
        scorers = [nn.Sequential() for _ in channels]
        self.scorers = nn.ModuleList(scorers)
        if pooled:
            strides = [_ratio(coarse, fine) for fine, coarse in pairwise(reductions)]
            for scorer, stride in zip(scorers, (*strides, strides[-1]), strict=True):
                scorer.append(Pool(stride))
            last = tuple(total * step for total, step in zip(reductions[-1], strides[-1], strict=True))
            reductions = (*reductions[1:], last)
        if dense:
            # In 3D, a first layer 7 voxels wide would have 719 million weights.
            size, width = (7, 7) if len(one) == 2 else (3, 3, 3), 8 * channels[-1]
            bare = Style(norm="none", activation=style.activation)
            scorers[-1].extend([*bare.layers(channels[-1], width, size), nn.Dropout(_DROPOUT)])
            scorers[-1].extend([*bare.layers(width, width, one), nn.Dropout(_DROPOUT)])
            channels = (*channels[:-1], width)
        self.upsamplers = nn.ModuleList()
        for scorer, given, (fine, coarse) in zip(scorers, channels, pairwise((one, *reductions)), strict=True):
            scorer.append(Pointwise(given, num_classes, bias=False))
            factor = _ratio(coarse, fine)
            self.upsamplers.append(
                LearnedInterpolation(num_classes, factor)
                if upsampling == "transposed"
                else Upsample(num_classes, None, factor, upsampling)
            )

    def forward(self, image: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        scores = [scorer(features) for scorer, features in zip(self.scorers, maps[-_FUSED_LEVELS:], strict=True)]
        fused = scores.pop()
        for level, finer in reversed(list(enumerate(scores, start=1))):
            fused = finer + crop(self.upsamplers[level](fused), finer.shape[2:])
        return [crop(self.upsamplers[0](fused), image.shape[2:])]


class LearnedInterpolation(nn.Module):
    """A transposed convolution that starts as linear interpolation of each channel."""

    def __init__(self, channels: int, factor: Sizes) -> None:
        super().__init__()
        size, padding = [2 * step - step % 2 for step in factor], [step // 2 for step in factor]
        self.convolution = TRANSPOSED[len(factor)](channels, channels, size, factor, padding, bias=False)
        tents = [1 - (torch.arange(n) - (n - 1) / 2).abs() / step for n, step in zip(size, factor, strict=True)]
        with torch.no_grad():
            self.convolution.weight.copy_(reduce(lambda a, b: a.unsqueeze(-1) * b, tents, torch.eye(channels)))

    def forward(self, scores: Tensor) -> Tensor:
        return self.convolution(scores)


def _ratio(coarse: Sizes, fine: Sizes) -> Sizes:
    if any(total % part for total, part in zip(coarse, fine, strict=True)):
        raise ValueError(f"The encoder reduces by {fine} and then by {coarse}, which is not a whole multiple.")
    return tuple(total // part for total, part in zip(coarse, fine, strict=True))
