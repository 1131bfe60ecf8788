"""An encoder and a decoder, put together from their options and initialised."""

from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from densefield.networks.blocks import BATCH_NORMS, Pointwise, Style, crop, depth_to_space, pad, space_to_depth
from densefield.networks.decoders import FCN8Decoder, LearnedInterpolation, UNetDecoder
from densefield.networks.encoders import Encoder, PlainEncoder, ResNetEncoder, reduced_further
from densefield.networks.settings import NetworkSettings
from densefield.networks.timm_encoder import TimmEncoder
from densefield.options.network import FeatureLevel

_VGG16_CONVOLUTIONS = (2, 2, 3, 3, 3)
_RESNET_BLOCKS = {"resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}


class Outputs(NamedTuple):
    logits: Tensor
    auxiliary: Tensor | None  # the logits of a feature level, at the image's size
    decoded: list[Tensor]  # the decoder's maps, the finest first


class Network(nn.Module):
    """Maps images (B, in_channels, *S) of any size to logits (B, num_classes, *S).

    All but the first two arguments are keywords. `train` builds the same networks from options of the same names, but
    chooses their size and `norm` from the data.

    Args:
        axes: 2 or 3, the length of S.
        encoder: "unet" (the default), "vgg16", "resnet34", "resnet50", "resnet101" or, in 2D, "timm:NAME". The
            original VGG has `norm="none"`, and the ResNets "batch". For timm's, see `TimmEncoder`.
        pretrained: For a timm encoder, True to download its weights, or a file of them.
        decoder: "unet" (the default) or "fcn8". See `UNetDecoder` and `FCN8Decoder`.
        levels: The encoder's depth: by default 5, or all of timm's. Only the U-Net can have more than its own.
        filters: The first level's width, to which the others scale, or a number for each level. By default 32 and
            doubling in the U-Net, 64, 128, 256, 512, 512 in VGG, and 64, 64, 128, 256, 512 in a ResNet.
        decoder_filters: The U-Net decoder's finest width, doubling from there. By default it mirrors a U-Net or VGG
            encoder, and is 16 with the others.
        cell_size: The voxels along each axis that the network takes as one, with their values as channels, such as
            (1, 2, 2). It still gives logits for each of them.
        norm: "batch" (the default in 2D), "instance" (in 3D), "group", which is one group of all filters, or "none".
        norm_after_activation: Normalise after each activation. A residual branch still ends with its normalisation.
        activation: "leaky-relu" (the default with the U-Net encoder) or "relu" (with the others).
        pooling: "max" (the default) or "average", for the U-Net and VGG encoders.
        upsampling: "nearest" (the default), "linear" or "transposed" (the default in FCN-8).
        wide_upsampling: In the U-Net decoder, interpolate every channel, as the papers do. Otherwise a 1×1 convolution
            narrows them first, which is faster.
        normalize_logits: Batch-normalise the logits.
        initialization: "torch" (the default) or "he". See `he_initialize`.
        kernel_sizes, strides: For thick slices: a tuple for each scale, the finest first, and one for each step between
            two. By default 3 and 2 along every axis. A ResNet has one more scale than levels.
        feature_level: For an FL-CRF, "e1"…"e5" down the encoder or "d4"…"d1" up the U-Net decoder. A 1×1 convolution
            turns that level into the logits of `with_auxiliary`. By default the CRF sends them no gradient, so give
            them a loss of their own.

    >>> Network(3, 2, axes=2, encoder="resnet34")(torch.randn(1, 3, 37, 50)).shape
    torch.Size([1, 2, 37, 50])
    """

    def __init__(
        self, in_channels: int, num_classes: int, *, axes: int, pretrained: bool | str | Path = False, **options: Any
    ) -> None:
        super().__init__()
        option_names = [field.name for field in fields(NetworkSettings)]
        unknown = sorted(options.keys() - option_names)
        if unknown:
            raise ValueError(f"A network has no option {unknown[0]!r}. The options are {', '.join(option_names)}.")
        options |= {"in_channels": in_channels, "num_classes": num_classes, "axes": axes}
        settings = NetworkSettings(**options)
        style = Style(**{field.name: getattr(settings, field.name) for field in fields(Style)})
        self.settings = settings
        self.encoder = _build_encoder(settings, style, pretrained)
        self.decoder = _build_decoder(settings, style, self.encoder)
        self.head = _build_head(settings, self.decoder)
        if settings.initialization == "he":
            he_initialize(self)

        # This is built last, so that a seed gives the other layers the same weights with it as without.
        self.feature_head: Pointwise | None = None
        if settings.feature_level:
            self._add_feature_head(settings.feature_level)

    def _add_feature_head(self, level: FeatureLevel) -> None:
        index = int(level[1]) - 1
        part: Encoder | UNetDecoder
        if level.startswith("e"):
            part = self.encoder
            count = len(part.channels)
        elif isinstance(self.decoder, UNetDecoder):
            part = self.decoder
            count = len(part.blocks)
        else:
            raise ValueError(f"FCN-8 has no level {level} for an FL-CRF. Choose an encoder level, e1 to e5.")
        if index >= count:
            raise ValueError(
                f"An FL-CRF at {level} needs a deeper network: this one ends at {level[0]}{count}. "
                "Raise levels, or choose another FL-CRF level."
            )
        self.feature_head = Pointwise(part.channels[index], self.settings.num_classes)
        self._feature_index = index
        self._feature_reduction = reduced_further(part.reductions[index], self.settings.cell)
        if self.settings.initialization == "he":
            he_initialize(self.feature_head)

    def forward(self, image: Tensor) -> Tensor:
        return self.outputs(image).logits

    def with_auxiliary(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits and, with a `feature_level`, that level's own logits at the image's size."""
        logits, auxiliary, _ = self.outputs(image)
        return logits, auxiliary

    def outputs(self, image: Tensor) -> Outputs:
        settings = self.settings
        shape = image.shape[2:]
        if image.ndim != settings.axes + 2 or image.shape[1] != settings.in_channels:
            space = "height, width" if settings.axes == 2 else "depth, height, width"
            raise ValueError(
                f"The image has shape {tuple(image.shape)}; "
                f"this network expects (batch, {settings.in_channels}, {space})."
            )
        deepest = reduced_further(self.encoder.reductions[-1], settings.cell)
        if all(size <= step for size, step in zip(shape, deepest, strict=True)):
            # One voxel would be left at the deepest level, and normalisation needs several.
            image = pad(image, (*shape[:-2], 2 * deepest[-2], 2 * deepest[-1]))
        image = space_to_depth(image, settings.cell)
        encoded = self.encoder(image)
        decoded = self.decoder(image, encoded)
        logits = crop(depth_to_space(self.head(decoded[0]), settings.cell), shape).contiguous()
        if self.feature_head is None:
            return Outputs(logits, None, decoded)
        maps = encoded if str(settings.feature_level).startswith("e") else decoded
        coarse_logits = self.feature_head(maps[self._feature_index])
        auxiliary = nn.functional.interpolate(coarse_logits, scale_factor=self._feature_reduction)
        return Outputs(logits, crop(auxiliary, shape).contiguous(), decoded)

    @torch.no_grad()
    def favour_first_class(self, log_odds: float) -> None:
        """Add `log_odds` to the bias of class 0, in the logits and in those of a feature level."""
        for layer in (self.head[-1], self.feature_head):
            if layer is not None:
                layer.get_parameter("bias").view(self.settings.num_classes, -1)[0] += log_odds


def he_initialize(module: nn.Module) -> None:
    """Draw each convolution's weights from N(0, 2 / fan-in), and zero its bias.

    A timm encoder, which may be pretrained, and FCN-8's interpolation keep their own starting weights.

    >>> layer = Pointwise(8, 2)
    >>> he_initialize(layer)
    >>> layer.bias.tolist()
    [0.0, 0.0]
    """
    if isinstance(module, TimmEncoder | LearnedInterpolation):
        return
    if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        fan_in = module.weight[0].numel()
        if isinstance(module, nn.ConvTranspose2d | nn.ConvTranspose3d):
            # Its windows do not overlap, so each output takes one voxel of each input channel.
            fan_in = module.in_channels
        nn.init.normal_(module.weight, std=(2 / fan_in) ** 0.5)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    for child in module.children():
        he_initialize(child)


class _Bias(nn.Module):
    """Adds a learned number to each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, scores: Tensor) -> Tensor:
        return (scores.movedim(1, -1) + self.bias).movedim(-1, 1)


def _build_encoder(settings: NetworkSettings, style: Style, pretrained: bool | str | Path) -> Encoder:
    in_channels = settings.in_channels * settings.cell_voxels
    if settings.timm_name:
        return TimmEncoder(settings.timm_name, in_channels, levels=settings.levels, pretrained=pretrained)
    settings.check_pretrained(pretrained)
    layout = (in_channels, settings.filters or (), settings.kernel_sizes or (), settings.strides or ())
    if settings.is_plain:
        convolutions = _VGG16_CONVOLUTIONS if settings.encoder == "vgg16" else None
        return PlainEncoder(*layout, style, convolutions=convolutions, pooling=settings.pooling)
    blocks = _RESNET_BLOCKS[settings.encoder]
    return ResNetEncoder(*layout, style, blocks=blocks, bottleneck=settings.encoder != "resnet34")


def _build_decoder(settings: NetworkSettings, style: Style, encoder: Encoder) -> UNetDecoder | FCN8Decoder:
    assert settings.upsampling is not None  # the settings fill it in
    if settings.decoder == "fcn8":
        return FCN8Decoder(
            encoder,
            settings.num_classes * settings.cell_voxels,
            style,
            upsampling=settings.upsampling,
            pooled=settings.is_plain,
            dense=settings.encoder == "vgg16",
        )
    return UNetDecoder(
        encoder,
        settings.decoder_filters,
        style,
        kernel_sizes=settings.kernel_sizes,
        upsampling=settings.upsampling,
        wide=settings.wide_upsampling,
    )


def _build_head(settings: NetworkSettings, decoder: UNetDecoder | FCN8Decoder) -> nn.Sequential:
    """Return the layers that turn the decoder's finest map into logits. The last of them holds the bias."""
    head = nn.Sequential()
    width = settings.num_classes * settings.cell_voxels
    if isinstance(decoder, UNetDecoder):
        head.append(Pointwise(decoder.channels[0], width, bias=not settings.normalize_logits))
    elif not settings.normalize_logits:
        head.append(_Bias(width))
    if settings.normalize_logits:
        head.append(BATCH_NORMS[settings.axes](width))
    return head
