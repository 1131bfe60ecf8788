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
    """All are on one grid."""
    is_placed = not isinstance(truth.header, UnorientedHeader)
    turned = canonical if is_placed else lambda image: image
    truth = turned(truth)
    return CaseView(
        caption=caption,
        image=turned(scan).data if scan else None,
        is_colour=scan is not None and scan.channel_names == RGB,
        truth=truth.data[0],
        predictions={title: turned(image).data[0] for title, image in predictions.items()},
        label_names=label_names,
        spacing=truth.spacing,
        is_placed=is_placed,
    )


def scan_if_readable(case: Case, like: Image) -> Image | None:
    """The case's first image, on the grid of `like`. No score depends on it, so its faults stop nothing."""
    try:
        with warnings.catch_warnings(action="ignore"):
            scan = load_case(replace(case, images=case.images[:1], label=None, mask=None)).image
            return align(scan, like=like)
    except (ValueError, OSError, MemoryError, ImportError):
        return None


def with_only_scored(view: CaseView, labels: Collection[int], protocol: Protocol) -> CaseView:
    """What no metric counts becomes background, so that it is not marked as an error."""
    kept = [*labels, *([] if view.ignore_label is None else [view.ignore_label])]
    background = np.min_scalar_type(view.background).type(view.background)

    def scored(codes: np.ndarray) -> np.ndarray:
        counted, _ = as_scored(codes, view.truth, protocol, view.ignore_label)
        return np.where(np.isin(counted, kept, kind="sort"), counted, background)

    return replace(
        view,
        truth=scored(view.truth),
        predictions={title: scored(codes) for title, codes in view.predictions.items()},
        label_names={label: name for label, name in view.label_names.items() if label in labels},
    )
