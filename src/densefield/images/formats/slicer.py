"""3D Slicer's segmentations: NRRD files whose `Segment<n>_` keys give each segment's layer, value, name and colour."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from densefield.images.guards import damaged, decoding
from densefield.images.image import Colour, Image
from densefield.images.label_codes import default_colour
from densefield.images.stated_grid import stored_sizes

# Slicer renamed this key, and each version must find its own.
_REPRESENTATION_KEYS = ("Segmentation_SourceRepresentation", "Segmentation_MasterRepresentation")
_BINARY = "Binary labelmap"


@dataclass(frozen=True)
class _SlicerSegment:
    name: str
    colour: Colour | None
    layer: int
    value: int | None  # its value in its layer; None in old files, which give each segment a whole layer


def as_label_map(image: Image, keys: Mapping[str, str], path: Path) -> Image:
    """Merge the layers, which are the channels of `image`, and name the labels. Other NRRD files pass unchanged."""
    if any(keys.get(key) == "Fractional labelmap" for key in _REPRESENTATION_KEYS):
        raise ValueError(
            f"{path} is a fractional label map, but labels are whole numbers. "
            "In Slicer, export the segmentation to a binary label map."
        )
    with decoding(path):
        segments = _assign_labels(_parse_segments(keys))
    if not segments:
        return image
    data = image.data
    if len(data) > 1:
        data = _merge_layers(data, segments, path)[None]
    names = {label: segment.name for label, segment in segments.items()}
    palette = {label: segment.colour for label, segment in segments.items() if segment.colour}
    return replace(image, data=data, label_names=names, palette=palette)


def segment_keys(image: Image) -> dict[str, str]:
    """Return the keys for a segment of each label that is named or present, or none if `image` is not a label map."""
    if len(image.data) > 1:
        return {}
    values = np.unique(image.data)
    if values.dtype.kind == "f" and not (np.isfinite(values).all() and (values == np.rint(values)).all()):
        return {}
    labels = {int(value) for value in values} | set(image.label_names)
    labels.discard(0)

    extent = " ".join(f"0 {size - 1}" for size in stored_sizes(image, axes=3))
    keys = dict.fromkeys(_REPRESENTATION_KEYS, _BINARY)
    keys["Segmentation_ContainedRepresentationNames"] = f"{_BINARY}|"
    keys["Segmentation_ReferenceImageExtentOffset"] = "0 0 0"
    for index, label in enumerate(sorted(labels)):
        colour = image.palette.get(label) or default_colour(label)
        keys[f"Segment{index}_ID"] = f"Segment_{label}"
        keys[f"Segment{index}_Name"] = image.label_names.get(label, f"Segment_{label}")
        keys[f"Segment{index}_Color"] = " ".join(f"{level / 255:.6g}" for level in colour)
        keys[f"Segment{index}_LabelValue"] = str(label)
        keys[f"Segment{index}_Layer"] = "0"
        keys[f"Segment{index}_Extent"] = extent
    return keys


def _parse_segments(keys: Mapping[str, str]) -> list[_SlicerSegment]:
    segments: list[_SlicerSegment] = []
    while True:
        index = len(segments)
        prefix = f"Segment{index}_"
        if prefix + "ID" not in keys and prefix + "Name" not in keys:
            return segments
        name = keys.get(prefix + "Name") or keys.get(prefix + "ID", "")
        colour = _parse_colour(keys.get(prefix + "Color"))
        layer = int(keys.get(prefix + "Layer", index))
        value_text = keys.get(prefix + "LabelValue")
        value = int(value_text) if value_text else None
        segments.append(_SlicerSegment(name, colour, layer, value))


def _parse_colour(text: str | None) -> Colour | None:
    if not text:
        return None
    fractions = [min(max(float(word), 0), 1) for word in text.split()[:3]]
    red, green, blue = (round(255 * fraction) for fraction in fractions)
    return red, green, blue


def _assign_labels(segments: list[_SlicerSegment]) -> dict[int, _SlicerSegment]:
    """Give each segment a label of its own, since values count from 1 in every layer.

    The first segment with a value keeps it, and the others are numbered on from the highest.
    """
    highest = max([0] + [segment.value for segment in segments if segment.value])
    by_label = {}
    for segment in segments:
        if segment.value and segment.value not in by_label:
            by_label[segment.value] = segment
        else:
            highest += 1
            by_label[highest] = segment
    return by_label


def _merge_layers(layers: np.ndarray, segments: Mapping[int, _SlicerSegment], path: Path) -> np.ndarray:
    dtype = np.result_type(*[np.min_scalar_type(label) for label in segments])
    merged = np.zeros(layers.shape[1:], dtype)
    overlaps = []
    for label, segment in segments.items():
        if not 0 <= segment.layer < len(layers):
            raise damaged(path, f"{segment.name!r} is in layer {segment.layer}, but there are {len(layers)} layers")
        inside = _segment_mask(layers[segment.layer], segment.value)
        overlapped = [repr(segments[other].name) for other in np.unique(merged[inside]).tolist() if other != 0]
        if overlapped:
            overlaps.append(f"{segment.name!r} overlaps {', '.join(overlapped)}")
        merged[inside] = label
    if overlaps:
        raise ValueError(
            f"{path} has overlapping segments ({'; '.join(overlaps)}), but a label map has one label a voxel. "
            "In Slicer, remove the overlap with Logical operators, or export the segmentation to a label map."
        )
    if np.count_nonzero(merged) != np.count_nonzero(layers):
        raise damaged(path, "its layers hold values that belong to no segment")
    return merged


def _segment_mask(layer: np.ndarray, value: int | None) -> np.ndarray:
    if value is None:
        return layer != 0
    return layer == value
