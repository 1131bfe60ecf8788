"""Brings what an earlier format version stored up to the current one, in memory. The files are left as they are."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from densefield.saved.description import FORMAT_VERSION

_Value = TypeVar("_Value")

_VERSION_1_NAMES = (
    (r"network\.encoder\.(\d+)\.", r"network.encoder.stages.\1.1."),
    (r"network\.decoder\.(\d+)\.", r"network.decoder.blocks.\1."),
    (r"network\.narrowers\.(\d+)\.", r"network.decoder.upsamplers.\1.project."),
    (r"network\.head\.", "network.head.0."),
)


def stored_version(content: Mapping[str, Any]) -> int:
    version: int = content["format_version"]
    if version < 1:
        raise ValueError(f"it is damaged, as no format has the version {version}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this densefield reads up to {FORMAT_VERSION}. Upgrade densefield"
        )
    return version


def current_description(content: dict[str, Any]) -> dict[str, Any]:
    if stored_version(content) == FORMAT_VERSION:
        return content
    # Version 1 had one network, and these were its only ways.
    network = content["network"] | {
        "axes": len(content["patch_size"]),
        "levels": len(content["network"]["filters"]),
        "encoder": "unet",
        "decoder": "unet",
        "activation": "leaky-relu",
        "pooling": "max",
        "upsampling": "nearest",
    }
    return content | {"format_version": FORMAT_VERSION, "network": network}


def current_names(named: Mapping[str, _Value], version: int) -> dict[str, _Value]:
    """Rename whatever is keyed by a parameter's name."""
    for old, new in _VERSION_1_NAMES if version == 1 else ():
        named = {re.sub(old, new, name): value for name, value in named.items()}
    return dict(named)
