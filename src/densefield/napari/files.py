"""The plugin's reader and writer."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import napari
import numpy as np

from densefield.datasets.contents import is_flat
from densefield.datasets.folders import is_volume
from densefield.datasets.roles import is_label_like, without_stroke_words
from densefield.images.files import read_image, write_image
from densefield.images.formats.dicom import is_segmentation
from densefield.images.image import Image
from densefield.images.label_codes import as_drawn
from densefield.images.labels import read_labels
from densefield.images.names import SLICER, is_image, split_name, suffix_of
from densefield.images.orientation import align
from densefield.napari.layers import GRID, LayerData, image_layer_data, labels_layer_data, on_layer_grid, scans_in
from densefield.outputs.checks import check_outputs


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """A list is a stack of files, which is left to napari's own reader."""
    if isinstance(path, str) and (is_image(path) or (Path(path).is_dir() and is_volume(Path(path)))):
        return read
    return None


def read(path: str) -> list[LayerData]:
    name, _ = split_name(path)
    labels = _as_labels(Path(path))
    if labels is None:
        return [image_layer_data(read_image(path), name)]
    # A label map may be stored in another axis order than its scan, or cropped, as Slicer does.
    for layer in reversed(_open_scans()):
        grid = layer.metadata.get(GRID)
        with suppress(ValueError):
            if grid is not None:
                return [labels_layer_data(align(labels, like=grid), name)]
    return [labels_layer_data(labels, name)]


def write_labels(path: str, data: Any, options: dict[str, Any]) -> list[str]:
    """napari's dialog has asked before a file is replaced. Even so, an open scan's is not."""
    scans = [Path(layer.source.path) for layer in _open_scans() if layer.source.path]
    try:
        check_outputs([Path(path)], inputs=scans, overwrite=True)
        labels = on_layer_grid(np.asarray(data)[None], options["scale"], options["units"], options["metadata"])
        write_image(path, as_drawn(labels, np.unique(labels.data).tolist()), overwrite=True)
    except ValueError as error:  # which napari would take to mean that this is no writer, and not show
        raise OSError(str(error)) from error
    return [path]


def _open_scans() -> list[Any]:
    viewer = napari.current_viewer()
    if viewer is None:
        return []
    return scans_in(viewer.layers)


def _as_labels(path: Path) -> Image | None:
    """Read a file that is named as a label map, or lies in a folder that is, if it also looks like one."""
    if suffix_of(path) in SLICER or is_segmentation(path):
        return read_labels(path)
    name = f"{path.absolute().parent.name}/{path.name}"
    if is_label_like(name) or without_stroke_words(name) != name:
        with suppress(ValueError):
            labels = read_labels(path, fractions=False)
            if is_flat(labels.data):
                return labels
    return None
