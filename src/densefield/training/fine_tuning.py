"""Starts a run from a trained model, whose channels and labels may differ from those of the new data.

The network is kept. The patch, the CRF and the intensity window are planned anew, since they must suit the new labels.
"""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from densefield.model.config import ModelConfig
from densefield.model.model import Model
from densefield.model.storage import read_config
from densefield.networks.network import Network
from densefield.options.network import Architecture
from densefield.preprocessing.intensities import EightBit
from densefield.preprocessing.pipeline import Preprocessing
from densefield.training.patches import IGNORED, Batch
from densefield.training.settings import TrainingSettings

# Within this factor, resampling to the scale that the network knows costs less than teaching it another.
_NEAR_SPACING = 1.5


def check_apart(source: Path, out: Path) -> None:
    """Refuse an output folder in which a run could change the model that it starts from."""
    source = source.resolve()
    out = out.resolve()
    is_fold_of_out = source.parent == out and source.name.startswith("fold-")
    if out.is_relative_to(source) or is_fold_of_out:
        raise ValueError(f"--init only reads {source}, and a run in {out} would write there. Choose another --out.")


def source_config(settings: TrainingSettings, axes: int) -> ModelConfig:
    """The description of the model to start from, which must suit data of this many axes and the user's options."""
    assert settings.init is not None
    config, _ = read_config(Path(settings.init))
    network = config.network
    if network.axes != axes:
        advice = "Start from a 2D model, or leave --slices out if the images are volumes."
        if network.axes == 2:
            advice = "Pass --slices, or start from a 3D model."
        raise ValueError(f"The model in {settings.init} is {network.axes}D, but this one would be {axes}D. {advice}")
    for field in fields(Architecture):
        given = getattr(settings, field.name)
        own = getattr(network, field.name)
        if field.name == "filters" and given and own:
            own = own[: len(given)]
        if given not in (field.default, own):
            raise ValueError(
                f"{field.name} is {given!r}, but the network in {settings.init} has {own!r}, and --init keeps its "
                "network. Leave one of them out."
            )
    return config


def with_photo_scale_of(source: ModelConfig, preprocessing: Preprocessing) -> Preprocessing:
    """The preprocessing with the source's scale for bytes, if both have one. A pretrained encoder has its own."""
    known = source.preprocessing.normalization
    own = preprocessing.normalization
    if len(known) == len(own) and all(isinstance(kind, EightBit) for kind in (*known, *own)):
        return replace(preprocessing, normalization=known)
    return preprocessing


def with_spacing_of(source: ModelConfig, preprocessing: Preprocessing) -> Preprocessing:
    """The preprocessing with the source's voxel size, if that is near the data's own."""
    known = source.preprocessing
    if not (known.spacing and preprocessing.spacing) or known.unit != preprocessing.unit:
        return preprocessing
    ratios = np.divide(known.spacing, preprocessing.spacing)
    if ratios.max() > _NEAR_SPACING or ratios.min() < 1 / _NEAR_SPACING:
        return preprocessing
    return replace(preprocessing, spacing=known.spacing)


@torch.no_grad()
def start_from(source: Model, model: Model, batches: Iterable[Batch]) -> None:
    """Give `model` the weights of the source's network, so that it begins by predicting what that one does.

    Label values and names say little across data sets. So each class starts from the source's class that covers most
    of it in these batches, which for a new structure is the background.
    """
    old = source.members[0].network
    new = model.network
    mixing = _channel_mixing(source.description.channel_names, model.description.channel_names).to(model.device)
    weights = {name: value for name, value in old.state_dict().items() if not name.startswith("feature_head.")}

    first = next(name for name, value in weights.items() if value.ndim == old.settings.axes + 2)
    by_channel = weights[first].unflatten(1, (len(mixing), -1))
    weights[first] = torch.einsum("fo...,on->fn...", by_channel, mixing).flatten(1, 2)

    overlaps = _overlaps(old, mixing, new.settings.num_classes, batches) + 1
    sizes, matches = overlaps.max(1)
    for name, value in old.head.state_dict().items():
        if value.ndim > 0:
            by_class = value.unflatten(0, (old.settings.num_classes, -1))
            weights[f"head.{name}"] = by_class[matches].flatten(0, 1)
    # Classes that start from the same one share its probability, as they share its voxels.
    shares = sizes / overlaps.sum(0)[matches]
    bias = f"head.{len(old.head) - 1}.bias"
    weights[bias] = weights[bias] + shares.log().repeat_interleave(old.settings.cell_voxels)

    if old.settings.decoder == "fcn8" and matches.tolist() != list(range(old.settings.num_classes)):
        # All of that decoder works on the old classes' scores.
        weights = {name: value for name, value in weights.items() if not name.startswith("decoder.")}
    # Any other layer that reads the image, as a ResNet's decoder does, starts anew if its channels are more or fewer.
    shapes = {name: value.shape for name, value in new.state_dict().items()}
    new.load_state_dict({name: value for name, value in weights.items() if value.shape == shapes[name]}, strict=False)


def _channel_mixing(old_names: Sequence[str], new_names: Sequence[str]) -> Tensor:
    """The (old, new) matrix that makes the source's channels from the new ones.

    Channels go by name. The rest go in order if as many are left on both sides, and otherwise get the mean.
    """
    old = [name.casefold() for name in old_names]
    new = [name.casefold() for name in new_names]
    mixing = torch.zeros(len(old), len(new))
    unmatched = []
    unused = list(range(len(new)))
    for row, name in enumerate(old):
        columns = [column for column in unused if new[column] == name]
        if columns:
            mixing[row, columns[0]] = 1
            unused.remove(columns[0])
        else:
            unmatched.append(row)
    for place, row in enumerate(unmatched):
        columns = unused or list(range(len(new)))
        if len(unused) == len(unmatched):
            columns = [unused[place]]
        mixing[row, columns] = 1 / len(columns)
    return mixing


def _overlaps(old: Network, mixing: Tensor, classes: int, batches: Iterable[Batch]) -> Tensor:
    """The (new, old) counts of the voxels of each new class that the source's network gives each of its own."""
    old_classes = old.settings.num_classes
    counts = torch.zeros(classes * old_classes, dtype=torch.long, device=mixing.device)
    for batch in batches:
        images, truth, _ = batch.on(mixing.device)
        predicted = old(torch.einsum("on,bn...->bo...", mixing, images)).max(1).indices
        pairs = (truth * old_classes + predicted)[truth != IGNORED]
        counts += torch.bincount(pairs, minlength=len(counts))
    return counts.view(classes, old_classes)
