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
    """The first `levels` feature maps of timm's model `name`, or all that it offers.

    `pretrained` is True for the published weights, which timm downloads, or a file of them.
    """

    def __init__(
        self, name: str, in_channels: int, *, levels: int | None = None, pretrained: bool | str | Path = False
    ) -> None:
        config = published_config(name)  # first, as it checks the name
        model = _create(name, in_channels, levels, pretrained)
        reductions = [(step, step) for step in model.feature_info.reduction()]
        super().__init__(in_channels, [model], model.feature_info.channels(), reductions)
        self._fixed_size = tuple(config.input_size[1:]) if config.fixed_input_size else None
        self._smallest_side = 2 * reductions[-1][0]
        if self._fixed_size is None and not _keeps_two_voxels(model, in_channels, self._smallest_side):
            self._smallest_side = max((*(config.min_input_size or ())[1:], _SMALLEST_UNPADDED_SIDE))
        self._channels_last = getattr(model, "output_fmt", None) == "NHWC"

    def forward(self, image: Tensor) -> list[Tensor]:
        shape, step = image.shape[2:], self.reductions[-1][0]
        padded = [-(-max(size, self._smallest_side) // step) * step for size in shape]
        given = pad(image, padded)
        maps = self.stages[0](given if self._fixed_size is None else _resized(given, self._fixed_size))
        fitted = []
        for features, (reduction, _) in zip(maps, self.reductions, strict=True):
            features = features.movedim(-1, 1) if self._channels_last else features
            features = _resized(features, tuple(size // reduction for size in padded))
            fitted.append(crop(features, [-(-size // reduction) for size in shape]))
        return fitted


def published_config(name: str) -> Any:
    """timm's record of how the model was trained: its input size, and the `mean` and `std` of its 0–1 pixels."""
    timm = _import_timm()
    # Only names in timm's own registry: with a prefix such as hf-hub:, opening a saved model would go online.
    if not timm.is_model(name):
        close = get_close_matches(name.partition(".")[0].lower(), timm.list_models())
        advice = f"Did you mean {' or '.join(close)}?" if close else "timm.list_models() gives the names."
        raise ValueError(f"timm has no model {name!r}. {advice}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        known = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise ValueError(f"timm has no weights named {name!r}. It has {', '.join(known) or 'none'}.") from error


def _create(name: str, in_channels: int, levels: int | None, pretrained: bool | str | Path) -> Any:
    create = partial(_import_timm().create_model, name, features_only=True, in_chans=in_channels)
    try:
        if levels is not None:
            offered = create().feature_info.out_indices
            if levels > len(offered):
                raise ValueError(f"levels is {levels}, but timm's {name} has {len(offered)}.")
            create = partial(create, out_indices=tuple(offered[:levels]))
        return _with_weights(create, name, pretrained) if pretrained else create()
    except (RuntimeError, AssertionError, TypeError, AttributeError) as error:
        raise ValueError(f"timm's {name} cannot be an encoder of {in_channels} channel(s): {error}") from error


def _with_weights(create: Callable[..., Any], name: str, source: bool | str | Path) -> Any:
    from safetensors import SafetensorError  # here, as `WithCRF` loads this module and must run without it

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
        # For some models timm skips weights that do not fit. Those are left as the same random numbers made them.
        for (key, loaded), random in zip(model.named_parameters(), untrained.parameters(), strict=True):
            if loaded.ndim > 1 and loaded.min() < loaded.max() and torch.equal(loaded, random):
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
    try:
        return min(model.eval()(torch.zeros(1, in_channels, side, side))[-1].shape[1:]) >= 2
    except RuntimeError:
        return False
    finally:
        model.train()


def _import_timm() -> ModuleType:
    return import_extra("timm", "A timm encoder")


def _resized(features: Tensor, shape: tuple[int, ...]) -> Tensor:
    return features if features.shape[2:] == shape else nn.functional.interpolate(features, shape, mode="bilinear")
