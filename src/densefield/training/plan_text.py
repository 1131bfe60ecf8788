"""A model's plan in a few lines, for people."""

from collections.abc import Mapping, Sequence

import numpy as np

from densefield.images.label_codes import as_label
from densefield.model.config import ModelConfig
from densefield.training.checkpoint import TrainingState
from densefield.training.sparse import SparseRecipe


def plan_lines(config: ModelConfig) -> dict[str, str]:
    """The plan for people: a line of text under each heading."""
    preprocessing = config.preprocessing
    network = config.network

    channels = []
    for name, normalization in zip(config.channel_names, preprocessing.normalization, strict=True):
        channels.append(f"{name} ({normalization.kind})")

    labels = []
    for value, name in zip(config.label_values, config.label_names, strict=True):
        if name == str(as_label(value)):
            labels.append(name)
        else:
            labels.append(f"{as_label(value)} {name}")

    patch = f"{_as_size(config.patch_size)} voxels"
    if preprocessing.spacing:
        patch += f" of {_as_size(preprocessing.spacing)}"
        if preprocessing.unit:
            patch += f" {preprocessing.unit}"
    if preprocessing.slices:
        patch += ", slice by slice"

    encoder = f"{network.encoder} encoder"
    if network.filters:
        encoder += f" of {', '.join(map(str, network.filters))} filters"
    if network.cell_voxels > 1:
        encoder += f" on cells of {_as_size(network.cell)} voxels"

    lines = {
        "channels": ", ".join(channels),
        "labels": ", ".join(labels),
        "patch": patch,
        "network": f"{encoder}, {network.decoder} decoder",
        "CRF": _crf_line(config),
    }
    if config.mirror_axes:
        lines["mirror"] = ", ".join("zyx"[axis - network.axes] for axis in config.mirror_axes)
    return lines


def run_lines(run: TrainingState) -> dict[str, str]:
    """The model's plan and, for sparse labels, what they are and how they are learned from."""
    lines = plan_lines(run.description)
    recipe = SparseRecipe.of(run)
    if run.coverage.is_sparse or recipe.covers_scan:
        lines["cases"] = run.coverage.describe()
        lines["recipe"] = recipe.describe()
    return lines


def aligned(lines: Mapping[str, str]) -> str:
    """Lines under their headings, for a terminal."""
    return "\n".join(f"  {heading:<10}{line}" for heading, line in lines.items())


def _crf_line(config: ModelConfig) -> str:
    if config.crf is None:
        return "none"
    names = {None: "smoothness", "features": f"level {config.network.feature_level}"}
    kernels = []
    for kernel in config.crf.kernels:
        name = names.get(kernel.reference, kernel.reference)
        kernels.append(f"{name} over {_as_size(kernel.position_sigma)}")
    return f"{', '.join(kernels)} {config.crf.position_unit}"


def _as_size(sizes: Sequence[float] | float) -> str:
    """Such as "40×56×40" or "3×0.7×0.7"."""
    array = np.ravel(sizes)
    form = ".3g" if array.dtype.kind == "f" else "d"
    return "×".join(format(size, form) for size in array.tolist())
