"""The parts that networks are built from. The length of a kernel size or stride says whether a part is 2D or 3D."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from densefield.options.base import Options
from densefield.options.network import Activation, Norm, Pooling, Upsampling

Sizes = tuple[int, ...]
"""One number for each axis of space."""

_CONVOLUTIONS: dict[int, Any] = {2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED_CONVOLUTIONS: dict[int, Any] = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
BATCH_NORMS: dict[int, Any] = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
_POOLS: dict[tuple[str, int], Any] = {
    ("max", 2): nn.functional.max_pool2d,
    ("max", 3): nn.functional.max_pool3d,
    ("average", 2): nn.functional.avg_pool2d,
    ("average", 3): nn.functional.avg_pool3d,
}
_LINEAR_MODES = {2: "bilinear", 3: "trilinear"}
_NEGATIVE_SLOPE = 0.01


@dataclass(frozen=True, kw_only=True)
class Style(Options):
    """The normalisation and activation that follow each convolution."""

    norm: Norm = "instance"
    activation: Activation = "relu"
    norm_after_activation: bool = False

    def layers(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes | int = 1, *, activate: bool = True
    ) -> list[nn.Module]:
        """Return a convolution that gives ⌈size / stride⌉ voxels, with its normalisation and activation."""
        axes = len(kernel_size)
        padding = tuple(size // 2 for size in kernel_size)
        layers: list[nn.Module] = []
        if axes == 3 and padding[0] > 1:
            # Left to pad 5 to 7 slices itself, torch's CPU backward pass of a strided 7³ kernel corrupts memory.
            layers.append(nn.ZeroPad3d((0, 0, 0, 0, padding[0], padding[0])))
            padding = (0, *padding[1:])

        activates_first = activate and self.norm_after_activation
        # A normalisation that follows at once has a bias of its own.
        bias = self.norm == "none" or activates_first
        layers.append(_CONVOLUTIONS[axes](in_channels, out_channels, kernel_size, stride, padding, bias=bias))

        if activates_first:
            layers.append(self.nonlinearity())
        if self.norm == "batch":
            layers.append(BATCH_NORMS[axes](out_channels))
        elif self.norm == "instance":
            layers.append(nn.GroupNorm(out_channels, out_channels))
        elif self.norm == "group":
            layers.append(nn.GroupNorm(1, out_channels))
        if activate and not activates_first:
            layers.append(self.nonlinearity())
        return layers

    def nonlinearity(self) -> nn.Module:
        if self.activation == "relu":
            return nn.ReLU(inplace=True)
        return nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True)


DEFAULT_STYLE = Style()


class ConvBlock(nn.Sequential):
    """A level of a U-Net or of VGG: several convolutions, each normalised and activated."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        style: Style = DEFAULT_STYLE,
        *,
        convolutions: int = 2,
    ) -> None:
        super().__init__()
        for _ in range(convolutions):
            self.extend(style.layers(in_channels, out_channels, kernel_size))
            in_channels = out_channels


class ResidualBlock(nn.Module):
    """A block of ResNet-34 or, as a `bottleneck` that gives four times `width` channels, of ResNet-50 and -101."""

    def __init__(
        self,
        in_channels: int,
        width: int,
        kernel_size: Sizes,
        style: Style = DEFAULT_STYLE,
        *,
        stride: Sizes | None = None,
        bottleneck: bool = False,
    ) -> None:
        super().__init__()
        ones = (1,) * len(kernel_size)
        stride = stride or ones
        if bottleneck:
            self.out_channels = 4 * width
            self.branch = nn.Sequential(
                *style.layers(in_channels, width, ones),
                *style.layers(width, width, kernel_size, stride),
                *style.layers(width, self.out_channels, ones, activate=False),
            )
        else:
            self.out_channels = width
            self.branch = nn.Sequential(
                *style.layers(in_channels, width, kernel_size, stride),
                *style.layers(width, width, kernel_size, activate=False),
            )
        self.shortcut = nn.Sequential()
        if in_channels != self.out_channels or stride != ones:
            self.shortcut.extend(style.layers(in_channels, self.out_channels, ones, stride, activate=False))
        self.activation = style.nonlinearity()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.branch(features) + self.shortcut(features))


class Pointwise(nn.Linear):
    """A 1×1 convolution. As a matrix product it is several times faster on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class Pool(nn.Module):
    """Pooling to ⌈size / stride⌉ voxels: the last, partial window of an odd size is kept."""

    def __init__(self, stride: Sizes, kind: Pooling = "max") -> None:
        super().__init__()
        self.stride = stride
        self.kind = kind

    def forward(self, features: Tensor) -> Tensor:
        # Average pooling in 3D refuses a window that is longer than the image.
        window = [min(step, size) for step, size in zip(self.stride, features.shape[2:], strict=True)]
        return _POOLS[self.kind, len(window)](features, window, ceil_mode=True)

    def extra_repr(self) -> str:
        return f"{self.stride}, {self.kind!r}"


class Upsample(nn.Module):
    """Enlarges by `factor`. Interpolation keeps the number of channels if `out_channels` is None."""

    def __init__(self, in_channels: int, out_channels: int | None, factor: Sizes, kind: Upsampling = "nearest") -> None:
        super().__init__()
        self.factor = factor
        self.kind = kind
        self.out_channels = out_channels or in_channels
        self.project: nn.Module = nn.Identity()
        if kind == "transposed":
            convolution_type = TRANSPOSED_CONVOLUTIONS[len(factor)]
            self.project = convolution_type(in_channels, self.out_channels, factor, factor, bias=False)
        elif out_channels is not None:
            # Narrowing first does the work on a quarter or an eighth of the voxels.
            self.project = Pointwise(in_channels, out_channels, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        features = self.project(features)
        if self.kind == "transposed":
            return features
        mode = "nearest"
        if self.kind != "nearest":
            mode = _LINEAR_MODES[len(self.factor)]
        return nn.functional.interpolate(features, scale_factor=self.factor, mode=mode)

    def extra_repr(self) -> str:
        return f"{self.factor}, {self.kind!r}"


def crop(features: Tensor, shape: Sequence[int]) -> Tensor:
    """Drop what upsampling or padding has added at the far end of each axis."""
    if features.shape[2:] == tuple(shape):
        return features
    window = [slice(size) for size in shape]
    return features[:, :, *window].contiguous(memory_format=channels_last(len(shape)))


def pad(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Add zeros at the far end of each axis, up to `shape`."""
    margins = [new_size - size for size, new_size in zip(image.shape[2:], shape, strict=True)]
    if not any(margins):
        return image
    padding = []
    for margin in reversed(margins):  # torch lists the last axis first
        padding += [0, margin]
    return nn.functional.pad(image, padding)


def channels_last(axes: int) -> torch.memory_format:
    if axes == 3:
        return torch.channels_last_3d
    return torch.channels_last
