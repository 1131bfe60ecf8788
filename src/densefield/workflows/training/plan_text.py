"""A model's description in a few lines, for the terminal and the pages."""

from collections.abc import Mapping, Sequence

import numpy as np

from densefield.images.label_codes import as_label
from densefield.saved.description import ModelConfig


def aligned(lines: Mapping[str, str]) -> str:
    return "\n".join(f"  {heading:<10}{line}" for heading, line in lines.items())


def plan_lines(description: ModelConfig) -> dict[str, str]:
    def by(sizes: Sequence[float] | float) -> str:
        return "×".join(f"{size:.3g}" if isinstance(size, float) else str(size) for size in np.ravel(sizes).tolist())

    preprocessing, network, crf = description.preprocessing, description.network, description.crf
    channels = zip(description.channel_names, preprocessing.normalization, strict=True)
    labels = zip(map(as_label, description.label_values), description.label_names, strict=True)
    names = {None: "smoothness", "features": f"level {network.feature_level}"}
    kernels = [
        f"{names.get(kernel.reference, kernel.reference)} over {by(kernel.position_sigma)}"
        for kernel in (crf.kernels if crf else ())
    ]
    voxel = f" of {by(preprocessing.spacing)} {preprocessing.unit or ''}" if preprocessing.spacing else ""
    filters = f" of {', '.join(map(str, network.filters))} filters" if network.filters else ""
    return {
        "channels": ", ".join(f"{name} ({normalization.kind})" for name, normalization in channels),
        "labels": ", ".join(name if name == str(value) else f"{value} {name}" for value, name in labels),
        "patch": f"{by(description.patch_size)} voxels{voxel.rstrip()}{', slice by slice' * preprocessing.slices}",
        "network": f"{network.encoder} encoder{filters}, {network.decoder} decoder",
        "CRF": f"{', '.join(kernels)} {crf.position_unit}" if crf else "none",
    }
