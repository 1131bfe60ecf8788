"""Makes the view of a case that a page draws, from its images and files."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case
from densefield.images.image import RGB, Image, UnorientedHeader
from densefield.images.orientation import align, canonical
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
