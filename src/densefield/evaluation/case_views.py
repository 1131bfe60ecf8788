"""Label maps as they were scored, ready to be drawn over their scan."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case
from densefield.images.image import RGB, Image, UnorientedHeader
from densefield.images.orientation import align, canonical
from densefield.metrics.case import Protocol, as_scored
from densefield.reports.overlays import CaseView


def view_of_images(
    caption: str, scan: Image | None, truth: Image, predictions: Mapping[str, Image], label_names: Mapping[int, str]
) -> CaseView:
    """Make a view of images that share one grid, in the canonical orientation if the reference states its own."""
    has_orientation = not isinstance(truth.header, UnorientedHeader)

    def reorient(image: Image) -> Image:
        if has_orientation:
            return canonical(image)
        return image

    truth = reorient(truth)
    intensities = None
    if scan is not None:
        intensities = reorient(scan).data
    return CaseView(
        caption=caption,
        image=intensities,
        is_colour=scan is not None and scan.channel_names == RGB,
        truth=truth.data[0],
        predictions={title: reorient(image).data[0] for title, image in predictions.items()},
        label_names=label_names,
        spacing=truth.spacing,
        is_placed=has_orientation,
    )


def scan_if_readable(case: Case, like: Image) -> Image | None:
    """Read the case's first image onto the grid of `like`. No score depends on it, so any fault just gives None."""
    first_image_only = replace(case, images=case.images[:1], label=None, mask=None)
    try:
        with warnings.catch_warnings(action="ignore"):
            return align(load_case(first_image_only).image, like=like)
    except (ValueError, OSError, MemoryError, ImportError):
        return None


def with_only_scored(view: CaseView, labels: Collection[int], protocol: Protocol) -> CaseView:
    """Turn whatever no metric counts into background, so that it is not marked as an error."""
    shown_labels = list(labels)
    if view.ignore_label is not None:
        shown_labels.append(view.ignore_label)
    background = np.min_scalar_type(view.background).type(view.background)

    def clear_unscored(label_map: np.ndarray) -> np.ndarray:
        scored, _ = as_scored(label_map, view.truth, protocol, view.ignore_label)
        return np.where(np.isin(scored, shown_labels, kind="sort"), scored, background)

    return replace(
        view,
        truth=clear_unscored(view.truth),
        predictions={title: clear_unscored(label_map) for title, label_map in view.predictions.items()},
        label_names={label: name for label, name in view.label_names.items() if label in labels},
    )
