"""The parts that networks are built from. The length of a kernel size or stride says whether a part is 2D or 3D."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from densefield.options.base import Options
from densefield.options.network import Activation, Norm, Pooling, Upsampling

Sizes = tuple[int, ...]
"""One number for each axis of space."""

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


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return _convolve(self, input)


class Conv3d(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        return _convolve(self, input)


_CONVOLUTIONS: dict[int, Any] = {2: Conv2d, 3: Conv3d}


def _convolve(layer: nn.Conv2d | nn.Conv3d, features: Tensor) -> Tensor:
    """On a CPU, torch's bfloat16 gradients are wrong for some maps that are smaller than the kernel or the stride."""
    if features.is_cpu and torch.is_autocast_enabled("cpu"):
        axes = zip(features.shape[2:], layer.kernel_size, layer.stride, strict=True)
        if any(size < width or (stride > 1 and size <= stride) for size, width, stride in axes):
            with torch.autocast("cpu", enabled=False):
                result = layer._conv_forward(features.float(), layer.weight, layer.bias)
            return result.to(torch.get_autocast_dtype("cpu"))
    return layer._conv_forward(features, layer.weight, layer.bias)


class InstanceNorm(nn.GroupNorm):
    """Normalises each channel of each image.

    With the channels last, torch's own backward pass on a CPU takes longer than all the convolutions. A batch
    normalisation of one image is the same function, and over ten times faster.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or torch.compiler.is_compiling() or input.shape[2:].numel() == 1:
            return super().forward(input)
        if len(input) == 1:
            return self._normalize(input)
        return torch.cat([self._normalize(image) for image in input.split(1)])

    def _normalize(self, image: Tensor) -> Tensor:
        return nn.functional.batch_norm(image, None, None, self.weight, self.bias, training=True, eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class Style(Options):
    """The normalisation and activation that follow each convolution. The values are those of `Network`'s options.

    >>> [type(layer).__name__ for layer in Style(norm="batch").layers(1, 8, (3, 3))]
    ['Conv2d', 'BatchNorm2d', 'ReLU']
    """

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
            layers.append(InstanceNorm(out_channels))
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
    """A level of a U-Net or of VGG: several convolutions, each normalised and activated. It keeps the size.

    >>> ConvBlock(1, 8, (3, 3))(torch.randn(1, 1, 9, 10)).shape
    torch.Size([1, 8, 9, 10])
    """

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
    """A block of ResNet-34 or, as a `bottleneck` that gives four times `width` channels, of ResNet-50 and -101.

    It gives ⌈size / stride⌉ voxels. As in torchvision, a bottleneck strides in its middle convolution.

    >>> ResidualBlock(1, 8, (3, 3), stride=(2, 2))(torch.randn(1, 1, 9, 10)).shape
    torch.Size([1, 8, 5, 5])
    """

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
    """A 1×1 convolution of (B, channels, *S) maps. As a matrix product it is several times faster on a CPU.

    >>> Pointwise(8, 3)(torch.randn(1, 8, 9, 10)).shape
    torch.Size([1, 3, 9, 10])
    """

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class Pool(nn.Module):
    """Pooling to ⌈size / stride⌉ voxels: the last, partial window of an odd size is kept.

    >>> Pool((2, 2))(torch.randn(1, 8, 9, 10)).shape
    torch.Size([1, 8, 5, 5])
    """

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
    """Enlarges each axis by its `factor`. It keeps the number of channels if `out_channels` is None.

    >>> Upsample(8, 4, (2, 2))(torch.randn(1, 8, 5, 5)).shape
    torch.Size([1, 4, 10, 10])
    """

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


def space_to_depth(image: Tensor, cell_size: Sizes) -> Tensor:
    """Make each cell of voxels one voxel, with the channels last. Channel c becomes channels c·n to c·n + n − 1.

    The image is padded to a whole number of cells.
    """
    axes = len(cell_size)
    cells = [math.ceil(size / side) for size, side in zip(image.shape[2:], cell_size, strict=True)]
    image = pad(image, [count * side for count, side in zip(cells, cell_size, strict=True)])
    for axis in reversed(range(axes)):
        image = image.unflatten(2 + axis, (cells[axis], cell_size[axis]))
    between_cells = range(2, image.ndim, 2)
    within_cell = range(3, image.ndim, 2)
    grouped = image.permute(0, *between_cells, 1, *within_cell).flatten(1 + axes).movedim(-1, 1)
    # Convolutions tell the layout from the strides, which `contiguous` leaves alone if there is only one channel.
    return grouped.clone(memory_format=channels_last(axes))


def depth_to_space(scores: Tensor, cell_size: Sizes) -> Tensor:
    """Undo `space_to_depth`, apart from its padding."""
    axes = len(cell_size)
    shape = [count * side for count, side in zip(scores.shape[2:], cell_size, strict=True)]
    order = [0, 1]
    for axis in range(axes):
        order += [2 + axes + axis, 2 + axis]
    by_voxel = scores.unflatten(1, (-1, *cell_size)).permute(order)
    return by_voxel.reshape(*by_voxel.shape[:2], *shape)


def channels_last(axes: int) -> torch.memory_format:
    if axes == 3:
        return torch.channels_last_3d
    return torch.channels_last
