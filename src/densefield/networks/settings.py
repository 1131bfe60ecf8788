"""A network's options with every default filled in, so that a saved model does not depend on the defaults."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from densefield.networks.blocks import Sizes
from densefield.options.network import PUBLISHED_LEVELS, Architecture, FeatureLevel

_UNET_FILTERS = 32
_PUBLISHED_FILTERS = 64
# The width of each level, as a multiple of the first.
_VGG_WIDENING = (1, 2, 4, 8, 8)
_RESNET_WIDENING = (1, 1, 2, 4, 8)
# Mirroring a ResNet's 2,048 channels would make the decoder several times dearer than the encoder.
_NARROW_DECODER_FILTERS = 16


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Architecture):
    """All the arguments of a `Network`.

    `kernel_sizes` has an entry for each scale from that of the cells down, and `strides` one between each two.
    """

    in_channels: int
    num_classes: int
    axes: Literal[2, 3]
    feature_level: FeatureLevel | None = None
    kernel_sizes: tuple[Sizes, ...] | None = None
    strides: tuple[Sizes, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        norm = "batch" if self.axes == 2 else "instance"
        activation = "leaky-relu" if self.encoder == "unet" else "relu"
        upsampling = "nearest" if self.decoder == "unet" else "transposed"
        self._set_default("norm", norm)
        self._set_default("activation", activation)
        self._set_default("upsampling", upsampling)
        self._set_default("cell_size", (1,) * self.axes)
        if len(self.cell) != self.axes:
            raise ValueError(
                f"cell_size is {self.cell_size}, but the network is {self.axes}D: give {self.axes} numbers."
            )
        if self.decoder == "unet" and not self.is_plain:
            self._set_default("decoder_filters", _NARROW_DECODER_FILTERS)

        if not self.timm_name:
            levels = self.levels or PUBLISHED_LEVELS
            self._set_default("levels", levels)
            self._fill_in_filters(levels)
            self._fill_in_kernels_and_strides(levels)
        elif self.axes != 2:
            raise ValueError(
                f"{self.encoder} is 2D, and the images are 3D. Work slice by slice (--slices), "
                "or choose one of the built-in encoders, which have a 3D form."
            )
        elif self.kernel_sizes or self.strides:
            raise ValueError(f"{self.encoder} has its own kernel sizes and strides. Leave those options out.")

    @property
    def cell(self) -> Sizes:
        assert self.cell_size is not None
        return self.cell_size

    @property
    def cell_voxels(self) -> int:
        return math.prod(self.cell)

    def _fill_in_filters(self, levels: int) -> None:
        if self.filters and len(self.filters) > 1:
            return
        if self.encoder == "unet":
            first_width = _UNET_FILTERS
            widening = tuple(2**level for level in range(levels))
        else:
            first_width = _PUBLISHED_FILTERS
            widening = _VGG_WIDENING if self.encoder == "vgg16" else _RESNET_WIDENING
        if self.filters:
            first_width = self.filters[0]
        object.__setattr__(self, "filters", tuple(first_width * factor for factor in widening[:levels]))

    def _fill_in_kernels_and_strides(self, levels: int) -> None:
        scales = levels
        if not self.is_plain:  # a ResNet's first level is already smaller than the image
            scales += 1
        kernel_sizes = self._checked_sizes("kernel_sizes", count=scales, default=3)
        strides = self._checked_sizes("strides", count=scales - 1, default=2)
        for kernel_size in kernel_sizes:
            if any(length % 2 == 0 for length in kernel_size):
                raise ValueError(f"kernel_sizes is {kernel_sizes}; expected odd numbers.")
        object.__setattr__(self, "kernel_sizes", kernel_sizes)
        object.__setattr__(self, "strides", strides)

    def _checked_sizes(self, name: str, *, count: int, default: int) -> tuple[Sizes, ...]:
        """Return the option `name` as `count` tuples, each with a number for each axis."""
        value = getattr(self, name)
        if value is None:
            return ((default,) * self.axes,) * count
        try:
            entries = tuple(tuple(entry) for entry in value)
            is_valid = len(entries) == count and all(len(entry) == self.axes and min(entry) > 0 for entry in entries)
        except TypeError:
            is_valid = False
        if not is_valid:
            raise ValueError(
                f"{name} is {value}; {self.encoder} with {self.levels} levels needs {count} entries "
                f"of {self.axes} positive numbers each."
            )
        return entries

    def _set_default(self, name: str, value: Any) -> None:
        if getattr(self, name) is None:
            object.__setattr__(self, name, value)
