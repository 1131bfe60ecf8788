"""What a format has no field for, kept as one line of text inside the file, where other programs pass it over.

That is the label of each channel of probabilities and, in a format that states no directions, the place in the world
of a result from a scan. Each format decides where the line goes. The voxels stay in the scan's order, so other programs
overlay the two index by index, and one that drops the line leaves an ordinary file.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from densefield.images.guards import decoding
from densefield.images.image import Image, checked_spacing, is_placed, unoriented_affine
from densefield.images.label_codes import as_code, as_label
from densefield.images.stated_grid import EmbeddedGrid, check_affine, stated_grid

KEY = "densefield"
# Some formats offer only a place that any program may write to, so the line says whose it is.
PREFIX = f"{KEY}:"


def text_to_embed(image: Image, *, with_placement: bool) -> str:
    """Return a line of ASCII with no spaces, or "" if there is nothing to keep.

    Args:
        with_placement: Whether the format needs that too, since it cannot place an image itself.
    """
    fields: dict[str, Any] = {}
    if _are_probabilities_of(image, len(image.label_values)):
        fields["label_values"] = [as_label(code) for code in image.label_values]
    if with_placement and is_placed(image):
        fields["placement"] = {
            "shape": image.data.shape[1:],
            "affine": image.affine[:3].tolist(),
            "spacing": image.spacing,
            "unit": image.unit,
            "slice_step": stated_grid(image).slice_step,
        }
    if not fields:
        return ""
    return PREFIX + json.dumps(fields, separators=(",", ":"), default=float)


def with_embedded(image: Image, text: object, path: Path) -> Image:
    """Give an image what its file's `text` says, if that is ours.

    Programs copy a header onto other voxels, so whatever no longer fits the voxels is left out.
    """
    if not isinstance(text, str) or not text.startswith(PREFIX):
        return image
    with decoding(path):
        fields = json.loads(text.removeprefix(PREFIX))
        label_values = tuple(as_code(label) for label in fields.get("label_values", ()))
        if _are_probabilities_of(image, len(label_values)):
            image = replace(image, label_values=label_values)
        placement = fields.get("placement")
        if placement and tuple(placement["shape"]) == image.data.shape[1:]:
            image = _placed(image, placement, path)
    return image


def _are_probabilities_of(image: Image, classes: int) -> bool:
    is_foreground_of_two = len(image.data) == 1 and classes == 2
    return image.data.dtype.kind == "f" and (len(image.data) == classes or is_foreground_of_two)


def _placed(image: Image, placement: dict[str, Any], path: Path) -> Image:
    affine = unoriented_affine(image.data.ndim - 1)
    affine[:3] = placement["affine"]
    check_affine(affine, path, "Write it again.")
    spacing = None
    if placement["spacing"]:
        spacing = checked_spacing(placement["spacing"], image.data.shape)
    slice_step = None
    if placement["slice_step"]:
        slice_step = tuple(placement["slice_step"])
    header = EmbeddedGrid(slice_step=slice_step)
    return replace(image, spacing=spacing, unit=placement["unit"] or image.unit, affine=affine, header=header)
