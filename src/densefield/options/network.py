"""The options of a network, the same in Python, on the command line and in a saved model."""

from dataclasses import dataclass
from typing import Literal

from densefield.options.base import Options

Norm = Literal["instance", "batch", "group", "none"]
Activation = Literal["relu", "leaky-relu"]
Pooling = Literal["max", "average"]
Upsampling = Literal["nearest", "linear", "transposed"]
FeatureLevel = Literal["e1", "e2", "e3", "e4", "e5", "d1", "d2", "d3", "d4"]

ENCODERS = ("unet", "vgg16", "resnet34", "resnet50", "resnet101")
TIMM = "timm:"
PUBLISHED_LEVELS = 5


@dataclass(frozen=True, kw_only=True)
class Architecture(Options):
    """Whatever is None is chosen for you.

    Parameters
    ----------
    encoder
        The network's encoder: unet, vgg16, resnet34, resnet50, resnet101 or, in 2D, timm:NAME for any of timm's.
    decoder
        The network's decoder: that of the U-Net, which fits any encoder, or FCN-8.
    levels
        How many levels the encoder has. By default a U-Net's depth suits the patch, and the others keep their own.
    filters
        The number of filters at the encoder's first level, from which the deeper ones follow, or one for each level.
        By default a U-Net's width suits the time, and the others keep their own.
    cell_size
        The voxels along each axis that the network takes as one, such as 1 2 2. It is faster, and still labels each.
        By default 2 along the finely sampled axes of large scans with no thin labels, and otherwise 1.
    decoder_filters
        The number of filters at the U-Net decoder's finest level, which doubles at each coarser one.
        By default it mirrors a U-Net or VGG encoder, and is 16 with the others.
    norm
        Normalisation after each convolution. 'group' is one group of all the filters.
        By default batch, but instance for small structures in 3D.
    norm_after_activation
        Normalise after each activation, and not before it.
    activation
        The activation function. By default leaky-relu with the U-Net encoder, and relu with the others.
    pooling
        Pooling between the levels of the U-Net and VGG encoders.
    upsampling
        How the decoder enlarges its maps. By default nearest, or transposed convolution in FCN-8.
    wide_upsampling
        Upsample every channel, as the papers do. Otherwise a 1×1 convolution narrows them first, which is faster.
    normalize_logits
        Batch-normalise the logits, before the CRF.
    initialization
        The starting weights: torch's own, or He's normal distribution.
    """

    encoder: str = "unet"
    decoder: Literal["unet", "fcn8"] = "unet"
    levels: int | None = None
    filters: tuple[int, ...] | None = None
    cell_size: tuple[int, ...] | None = None
    decoder_filters: int | None = None
    norm: Norm | None = None
    norm_after_activation: bool = False
    activation: Activation | None = None
    pooling: Pooling = "max"
    upsampling: Upsampling | None = None
    wide_upsampling: bool = False
    normalize_logits: bool = False
    initialization: Literal["torch", "he"] = "torch"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder not in ENCODERS and not self.timm_name:
            raise ValueError(f"encoder is {self.encoder!r}; expected one of {', '.join(ENCODERS)}, or timm:NAME.")
        if self.timm_name and self.filters:
            raise ValueError(f"{self.encoder} has its own filters. Leave that option out, or set decoder_filters.")
        if self.pooling != "max" and not self.is_plain:
            raise ValueError(f"{self.encoder} has its own way to shrink the image. Leave the option pooling out.")
        if self.decoder == "fcn8" and self.decoder_filters:
            raise ValueError("FCN-8 has one filter for each class. Leave the option decoder_filters out.")
        if self.filters and len(self.filters) > 1:
            if self.levels not in (None, len(self.filters)):
                raise ValueError(
                    f"filters has {len(self.filters)} numbers, but levels is {self.levels}. "
                    "Give one number, or one for each level."
                )
            object.__setattr__(self, "levels", len(self.filters))
        has_published_depth = self.encoder in ENCODERS and self.encoder != "unet"
        if has_published_depth and self.levels and self.levels > PUBLISHED_LEVELS:
            raise ValueError(f"levels is {self.levels}, but {self.encoder} has {PUBLISHED_LEVELS}.")

    def check_pretrained(self, pretrained: object) -> None:
        if pretrained and not self.timm_name:
            raise ValueError(
                f"Only timm's encoders have pretrained weights, and the encoder is {self.encoder}. "
                "In 2D, choose one such as timm:resnet34."
            )

    @property
    def timm_name(self) -> str | None:
        if self.encoder.startswith(TIMM):
            return self.encoder.removeprefix(TIMM)
        return None

    @property
    def is_plain(self) -> bool:
        """Whether the encoder is a stack of convolutions and pooling whose first level has the image's size."""
        return self.encoder in ("unet", "vgg16")
