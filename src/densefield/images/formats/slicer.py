"""3D Slicer's segmentations: NRRD files whose `Segment<n>_` keys give each segment's layer, value, name and colour."""

import colorsys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from densefield.images.guards import damaged, decoding
from densefield.images.image import Colour, Image

# Slicer renamed this key, and each version must find its own.
_REPRESENTATION_KEYS = ("Segmentation_SourceRepresentation", "Segmentation_MasterRepresentation")
_BINARY = "Binary labelmap"
_GOLDEN_RATIO = 0.618034


@dataclass(frozen=True)
class _Segment:
    name: str
    colour: Colour | None
    layer: int
    value: int | None  # None in old files, which give each segment a whole layer


def as_label_map(image: Image, keys: Mapping[str, str], path: Path) -> Image:
    """Merge the layers, which are the channels of `image`, and name the labels. Other NRRD files pass unchanged."""
    if any(keys.get(key) == "Fractional labelmap" for key in _REPRESENTATION_KEYS):
        raise ValueError(
            f"{path} is a fractional label map, but labels are whole numbers. "
            "In Slicer, export the segmentation to a binary label map."
        )
    with decoding(path):
        segments = _segments(keys)
    if not segments:
        return image
    values = _distinct_values(segments)
    return replace(
        image,
        data=image.data if len(image.data) == 1 else _merged(image.data, segments, values, path)[None],
        label_names={value: segment.name for value, segment in zip(values, segments, strict=True)},
        palette={value: segment.colour for value, segment in zip(values, segments, strict=True) if segment.colour},
    )


def segment_keys(image: Image) -> dict[str, str]:
    """A segment for each label that is named or present. Empty if `image` is not a label map."""
    if len(image.data) > 1:
        return {}
    present = np.unique(image.data)
    if present.dtype.kind == "f" and not (np.isfinite(present).all() and (present == np.rint(present)).all()):
        return {}
    extent = " ".join(f"0 {size - 1}" for size in (*image.data.shape[:0:-1], 1)[:3])
    keys = dict.fromkeys(_REPRESENTATION_KEYS, _BINARY)
    keys["Segmentation_ContainedRepresentationNames"] = f"{_BINARY}|"
    keys["Segmentation_ReferenceImageExtentOffset"] = "0 0 0"
    for index, value in enumerate(sorted({*map(int, present), *image.label_names} - {0})):
        colour = image.palette.get(value) or _colour_for(value)
        fields = {
            "ID": f"Segment_{value}",
            "Name": image.label_names.get(value, f"Segment_{value}"),
            "Color": " ".join(f"{part / 255:.6g}" for part in colour),
            "LabelValue": str(value),
            "Layer": "0",
            "Extent": extent,
        }
        keys |= {f"Segment{index}_{name}": text for name, text in fields.items()}
    return keys


def _segments(keys: Mapping[str, str]) -> list[_Segment]:
    segments = []
    for index in takewhile(lambda n: f"Segment{n}_ID" in keys or f"Segment{n}_Name" in keys, count()):
        prefix = f"Segment{index}_"
        colour = None
        if text := keys.get(prefix + "Color"):
            red, green, blue = (round(255 * min(max(float(part), 0), 1)) for part in text.split()[:3])
            colour = red, green, blue
        value = keys.get(prefix + "LabelValue")
        name = keys.get(prefix + "Name") or keys.get(prefix + "ID", "")
        segments.append(_Segment(name, colour, int(keys.get(prefix + "Layer", index)), int(value) if value else None))
    return segments


def _distinct_values(segments: list[_Segment]) -> list[int]:
    """Each layer counts from 1. The first segment with a value keeps it, and the others follow the highest."""
    unused = count(max(0, *(segment.value or 0 for segment in segments)) + 1)
    values: list[int] = []
    for segment in segments:
        values.append(segment.value if segment.value and segment.value not in values else next(unused))
    return values


def _merged(layers: np.ndarray, segments: list[_Segment], values: list[int], path: Path) -> np.ndarray:
    merged = np.zeros(layers.shape[1:], np.result_type(*map(np.min_scalar_type, values)))
    names = {value: segment.name for value, segment in zip(values, segments, strict=True)}
    overlaps = []
    for value, segment in zip(values, segments, strict=True):
        if not 0 <= segment.layer < len(layers):
            raise damaged(path, f"{segment.name!r} is in layer {segment.layer}, but there are {len(layers)} layers")
        layer = layers[segment.layer]
        inside = layer != 0 if segment.value is None else layer == segment.value
        if others := [repr(names[other]) for other in np.unique(merged[inside]).tolist() if other]:
            overlaps.append(f"{segment.name!r} overlaps {', '.join(others)}")
        merged[inside] = value
    if overlaps:
        raise ValueError(
            f"{path} has overlapping segments ({'; '.join(overlaps)}), but a label map has one label a voxel. "
            "In Slicer, remove the overlap with Logical operators, or export the segmentation to a label map."
        )
    if np.count_nonzero(merged) != np.count_nonzero(layers):
        raise damaged(path, "its layers hold values that belong to no segment")
    return merged


def _colour_for(value: int) -> Colour:
    """Hues that stay far apart, however many labels there are."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(value * _GOLDEN_RATIO % 1, 0.65, 0.9))
    return red, green, blue
