"""A network's options with every default filled in, so that a saved model does not depend on the defaults."""

from dataclasses import dataclass
from typing import Any, Literal

from densefield.networks.blocks import Sizes
from densefield.options.network import PUBLISHED_LEVELS, Architecture, FeatureLevel

_UNET_FILTERS = 32
_PUBLISHED_FILTERS = 64
_VGG_WIDENING = (1, 2, 4, 8, 8)
_RESNET_WIDENING = (1, 1, 2, 4, 8)
# Mirroring a ResNet's 2,048 channels would make the decoder several times dearer than the encoder.
_NARROW_DECODER_FILTERS = 16


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Architecture):
    """`kernel_sizes` has an entry for each scale from the image's own down, and `strides` one between each two."""

    in_channels: int
    num_classes: int
    axes: Literal[2, 3]
    feature_level: FeatureLevel | None = None
    kernel_sizes: tuple[Sizes, ...] | None = None
    strides: tuple[Sizes, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._default("norm", "batch" if self.axes == 2 else "instance")
        self._default("activation", "leaky-relu" if self.encoder == "unet" else "relu")
        self._default("upsampling", "nearest" if self.decoder == "unet" else "transposed")
        if self.decoder == "unet" and not self.is_plain:
            self._default("decoder_filters", _NARROW_DECODER_FILTERS)
        if not self.timm_name:
            self._lay_out()
        elif self.axes != 2:
            raise ValueError(
                f"{self.encoder} is 2D, and the images are 3D. Work slice by slice (--slices), "
                "or choose one of the built-in encoders, which have a 3D form."
            )
        elif self.kernel_sizes or self.strides:
            raise ValueError(f"{self.encoder} has its own kernel sizes and strides. Leave those options out.")

    def _lay_out(self) -> None:
        levels = self.levels or PUBLISHED_LEVELS
        self._default("levels", levels)
        filters = self.filters or (_UNET_FILTERS if self.encoder == "unet" else _PUBLISHED_FILTERS,)
        if len(filters) == 1:
            doubling = tuple(2**level for level in range(levels))
            widening = {"unet": doubling, "vgg16": _VGG_WIDENING}.get(self.encoder, _RESNET_WIDENING)
            object.__setattr__(self, "filters", tuple(filters[0] * factor for factor in widening[:levels]))
        scales = levels + (not self.is_plain)
        for name, count, usual in (("kernel_sizes", scales, 3), ("strides", scales - 1, 2)):
            given = getattr(self, name)
            try:
                sizes = tuple(map(tuple, ((usual,) * self.axes,) * count if given is None else given))
                valid = [len(size) for size in sizes] == [self.axes] * count and all(min(size) > 0 for size in sizes)
            except TypeError:
                valid = False
            if not valid:
                raise ValueError(
                    f"{name} is {given}; {self.encoder} with {levels} levels needs {count} entries "
                    f"of {self.axes} positive numbers each."
                )
            object.__setattr__(self, name, sizes)
        if any(length % 2 == 0 for size in self.kernel_sizes or () for length in size):
            raise ValueError(f"kernel_sizes is {self.kernel_sizes}; expected odd numbers.")

    def _default(self, name: str, value: Any) -> None:
        if getattr(self, name) is None:
            object.__setattr__(self, name, value)
