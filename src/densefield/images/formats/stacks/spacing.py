"""Find a stack's voxel size, where its slices state the distance between them."""

import warnings
from pathlib import Path

from tifffile import TiffFile

from densefield.images.formats.stacks.numbering import Numbering
from densefield.images.formats.tiff import is_tiff
from densefield.images.formats.tiff.spacing import description, read_spacing
from densefield.images.guards import decoding, without_warnings
from densefield.images.image import Image


def stack_spacing(first: Image, numbering: Numbering, folder: Path) -> tuple[float, ...] | None:
    """In the unit of the first slice."""
    if first.spacing is None:
        return None
    # Every hundredth slice of a scan still states the distance to a neighbour that is not in the folder.
    spacing = _stated_spacing(numbering.paths[0]) if set(numbering.steps) == {1} else None
    if spacing and all(_stated_spacing(path) == spacing for path in numbering.paths[1:]):
        return spacing
    warnings.warn(
        f"the slices in {folder} state a pixel size but no reliable distance between them, so the volume is read as "
        "having no voxel size. Import them in ImageJ, set all three sizes in Image > Properties, and save one TIFF.",
        stacklevel=2,
    )
    return None


def _stated_spacing(path: Path) -> tuple[float, ...] | None:
    if not is_tiff(path):
        return None
    with decoding(path), TiffFile(path) as tiff:
        # ImageJ writes `spacing` only for stacks, so in a single slice its absence does not mean 1.
        if "spacing" not in description(tiff) and "PhysicalSizeZ=" not in (tiff.ome_metadata or ""):
            return None
        with without_warnings():  # the caller warns once for all slices
            return read_spacing(tiff, tiff.pages.first, dict.fromkeys("ZYX", 2), path)[0]
