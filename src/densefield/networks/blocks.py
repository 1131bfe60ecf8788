"""The parts that networks are built from. The length of a kernel size says whether a part is 2D or 3D."""

from typing import Any, Literal

from torch import Tensor, nn

Norm = Literal["batch", "instance", "group"]

_CONVOLUTIONS: dict[int, Any] = {2: nn.Conv2d, 3: nn.Conv3d}
_BATCH_NORMS: dict[int, Any] = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
_POOLS: dict[int, Any] = {2: nn.MaxPool2d, 3: nn.MaxPool3d}
_LEAK = 0.01


class ConvBlock(nn.Sequential):
    """Twice over: convolution, normalisation, leaky ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: tuple[int, ...], norm: Norm) -> None:
        super().__init__()
        axes = len(kernel_size)
        padding = tuple(size // 2 for size in kernel_size)
        for channels in (in_channels, out_channels):
            convolution = _CONVOLUTIONS[axes](channels, out_channels, kernel_size, padding=padding, bias=False)
            self.append(convolution)
            if norm == "batch":
                self.append(_BATCH_NORMS[axes](out_channels))
            else:
                self.append(nn.GroupNorm(out_channels if norm == "instance" else 1, out_channels))
            self.append(nn.LeakyReLU(_LEAK, inplace=True))


class Pointwise(nn.Linear):
    """A 1×1 convolution. As a matrix product it is several times faster on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


def pool(stride: tuple[int, ...]) -> nn.Module:
    """Max pooling that keeps the last, partial window of an odd size."""
    return _POOLS[len(stride)](stride, ceil_mode=True)
