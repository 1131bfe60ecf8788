"""Makes sparse labels from full masks, for the demo, the tests and the benchmarks."""

import csv
import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from densefield.datasets.cases import Dataset
from densefield.datasets.dataset_json import DESCRIPTION_FILE
from densefield.images.files import write_image
from densefield.images.mask_files import read_truth
from densefield.images.names import suffix_of

_SPARE_VALUE = 255  # for unlabelled voxels, if the labels are not named
# These are in voxels.
_DEEPEST = 8.0
_RADIUS_WINDOW = 9
_WOBBLE_LENGTH = 8.0
_STROKE_LENGTH = 6.0


def draw_strokes(labels: np.ndarray, unlabelled: int, random: np.random.Generator, *, drawn: float = 0.4) -> np.ndarray:
    """Return (*S) `labels` with `unlabelled` everywhere but on thin curves inside each label, slice by slice.

    A curve follows its region's outline at a varying depth, so it keeps off the boundary where the region is wide
    enough. `drawn` is the share of its length that is drawn.
    """
    strokes = np.full_like(labels, unlabelled)
    for index in np.ndindex(labels.shape[:-2]):
        plane = labels[index]
        for value in np.unique(plane):
            curve = _curve_inside(plane == value, random)
            pressure = _smooth_noise(plane.shape, _STROKE_LENGTH, random)
            if curve.any():
                strokes[index][curve & (pressure >= np.quantile(pressure[curve], 1 - drawn))] = value
    return strokes


def write_sparse_dataset(dense: Dataset, folder: Path, thin_out: Callable[[np.ndarray, int], np.ndarray]) -> Path:
    """Write new label maps for the training cases of `dense`, and return a table of them in the new `folder`.

    `thin_out(labels, unlabelled)` makes each from a (*S) full mask. The table lists the scans where they are, and any
    validation and test cases with their full masks.
    """
    unlabelled = max(dense.label_names, default=_SPARE_VALUE - 1) + 1
    folder.mkdir(parents=True)
    channel = "image"
    if len(dense.channel_names) == 1:
        channel = dense.channel_names[0]
    rows = []
    for split, case in dense.by_split:
        label = case.label
        if label is not None and split == "train":
            labels = read_truth(label, case.structures, case.axes)
            label = folder / f"{case.name}{suffix_of(label)}"
            write_image(label, replace(labels, data=thin_out(labels.data[0], unlabelled)[None], palette={}))
        row = {"case": case.name, "split": split, "subject": case.subject or case.name}
        row[channel] = ";".join(os.path.relpath(path, folder) for path in case.images)
        row["label"] = os.path.relpath(label, folder) if label else ""
        rows.append(row)

    table = folder / "cases.csv"
    with table.open("x", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    names = {name: value for value, name in dense.label_names.items()} | {"ignore": unlabelled}
    description = {"channel_names": dict(enumerate(dense.channel_names)), "labels": names}
    (folder / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
    return table


def _curve_inside(region: np.ndarray, random: np.random.Generator) -> np.ndarray:
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    radii = np.minimum(ndimage.maximum_filter(depth, _RADIUS_WINDOW), _DEEPEST)
    wobble = np.tanh(_smooth_noise(region.shape, _WOBBLE_LENGTH, random))
    core = region & (depth >= radii * (0.7 + 0.25 * wobble))
    return core & ~ndimage.binary_erosion(core)


def _smooth_noise(shape: tuple[int, ...], length: float, random: np.random.Generator) -> np.ndarray:
    noise = ndimage.gaussian_filter(random.standard_normal(shape), length, mode="wrap")
    return (noise - noise.mean()) / noise.std()
