"""Any 2D feature extractor of timm, held to the same rule on sizes as our own encoders."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from densefield.extras import import_extra
from densefield.networks.blocks import crop, pad
from densefield.networks.encoders import Encoder

# Networks with unpadded convolutions, such as Inception, have nothing left of a smaller image.
_SMALLEST_UNPADDED_SIDE = 128


class TimmEncoder(Encoder):
    """The first `levels` feature maps of timm's 2D model `name`, or all that it offers. It needs the extra `timm`.

    `pretrained` is True for the published weights, which timm downloads once, or a file of them. Scale the images as
    those weights expect. timm adapts the first layer to any number of channels.

        encoder = TimmEncoder("resnet18", in_channels=1, levels=3)
        maps = encoder(torch.randn(2, 1, 45, 70))  # the first is (2, 64, 23, 35)

    A model with one fixed input size, such as a ViT, gets each image resized to it. A `Network`'s `norm`, `activation`
    and `initialization` leave this encoder as it is. Some models, such as ResNeSt and ReXNet, cannot train on a batch
    of one image. CrossViT and CSATv2 do not fit the decoders.
    """

    def __init__(
        self, name: str, in_channels: int, *, levels: int | None = None, pretrained: bool | str | Path = False
    ) -> None:
        config = published_config(name)  # this comes first because it checks the name
        model = _create_model(name, in_channels, levels, pretrained)
        reductions = [(step, step) for step in model.feature_info.reduction()]
        super().__init__(in_channels, [model], model.feature_info.channels(), reductions)
        self._channels_last = getattr(model, "output_fmt", None) == "NHWC"
        self._smallest_side = 2 * reductions[-1][0]
        self._fixed_size: tuple[int, ...] | None = None
        if config.fixed_input_size:
            self._fixed_size = tuple(config.input_size[1:])
        elif not _keeps_two_voxels(model, in_channels, self._smallest_side):
            self._smallest_side = _SMALLEST_UNPADDED_SIDE
            if config.min_input_size:
                self._smallest_side = max(self._smallest_side, *config.min_input_size[1:])

    def forward(self, image: Tensor) -> list[Tensor]:
        shape = image.shape[2:]
        deepest_reduction = self.reductions[-1][0]
        padded_shape = []
        for size in shape:
            side = max(size, self._smallest_side)
            padded_shape.append(_divide_up(side, deepest_reduction) * deepest_reduction)
        image = pad(image, padded_shape)
        if self._fixed_size is not None:
            image = _resize(image, self._fixed_size)

        maps = []
        for features, (reduction, _) in zip(self.stages[0](image), self.reductions, strict=True):
            if self._channels_last:
                features = features.movedim(-1, 1)
            features = _resize(features, tuple(size // reduction for size in padded_shape))
            maps.append(crop(features, [_divide_up(size, reduction) for size in shape]))
        return maps


def published_config(name: str) -> Any:
    """Return timm's record of how the model was trained: its input size, and the `mean` and `std` of 0–1 pixels."""
    timm = _import_timm()
    # Only names in timm's own registry pass: with a prefix such as hf-hub:, opening a saved model would go online.
    if not timm.is_model(name):
        similar_names = get_close_matches(name.partition(".")[0].lower(), timm.list_models())
        advice = "timm.list_models() gives the names."
        if similar_names:
            advice = f"Did you mean {' or '.join(similar_names)}?"
        raise ValueError(f"timm has no model {name!r}. {advice}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        available = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*")) or "none"
        raise ValueError(f"timm has no weights named {name!r}. It has {available}.") from error


def _create_model(name: str, in_channels: int, levels: int | None, pretrained: bool | str | Path) -> Any:
    create = partial(_import_timm().create_model, name, features_only=True, in_chans=in_channels)
    try:
        if levels is not None:
            level_indices = create().feature_info.out_indices
            if levels > len(level_indices):
                raise ValueError(f"levels is {levels}, but timm's {name} has {len(level_indices)}.")
            create = partial(create, out_indices=tuple(level_indices[:levels]))
        if pretrained:
            return _create_pretrained(create, name, pretrained)
        return create()
    except (RuntimeError, AssertionError, TypeError, AttributeError) as error:
        raise ValueError(f"timm's {name} cannot be an encoder of {in_channels} channel(s): {error}") from error


def _create_pretrained(create: Callable[..., Any], name: str, source: bool | str | Path) -> Any:
    # This is imported here because `WithCRF` loads this module, and must run without safetensors.
    from safetensors import SafetensorError

    overlay = None
    if isinstance(source, str | Path):
        if not Path(source).is_file():
            raise FileNotFoundError(f"{source} is not a file. Give the model's weights, such as model.safetensors.")
        overlay = {"file": str(source)}
    elif not published_config(name).has_weights:
        raise ValueError(f"timm has no pretrained weights for {name}. timm.list_pretrained() names those with some.")
    with torch.random.fork_rng(devices=[]):
        untrained = create()
    try:
        model = create(pretrained=True, pretrained_cfg_overlay=overlay)
        # For some models timm skips weights that do not fit. Both models start from the same random numbers, so a
        # skipped weight is equal in both.
        for (key, loaded), initial in zip(model.named_parameters(), untrained.parameters(), strict=True):
            if loaded.ndim > 1 and loaded.min() < loaded.max() and torch.equal(loaded, initial):
                raise RuntimeError(f"they lack {key}, so they are another model's.")
    except (OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
        advice = "Without access to Hugging Face, fetch" if overlay is None else "Fetch"
        raise ValueError(
            f"Cannot load the pretrained weights of {name}: {str(error).strip()[:300]}\n"
            f"{advice} that model's model.safetensors, and give the file."
        ) from error
    return model


@torch.no_grad()
def _keeps_two_voxels(model: nn.Module, in_channels: int, side: int) -> bool:
    """Tell whether the deepest map of a square image is at least two voxels wide, as normalisation needs."""
    model.eval()
    try:
        maps = model(torch.zeros(1, in_channels, side, side))
        return min(maps[-1].shape[1:]) >= 2
    except RuntimeError:
        return False
    finally:
        model.train()


def _import_timm() -> ModuleType:
    return import_extra("timm", "A timm encoder")


def _resize(features: Tensor, shape: tuple[int, ...]) -> Tensor:
    if features.shape[2:] == shape:
        return features
    return nn.functional.interpolate(features, shape, mode="bilinear")


def _divide_up(size: int, step: int) -> int:
    return (size + step - 1) // step
