"""TIFF files: plain, ImageJ and OME."""

from densefield.images.formats.tiff.reading import is_tiff, is_tiff_volume, open_tiff, read_tiff
from densefield.images.formats.tiff.spacing import read_stack_spacing
from densefield.images.formats.tiff.writing import write_ome_tiff, write_tiff

__all__ = [
    "is_tiff",
    "is_tiff_volume",
    "open_tiff",
    "read_stack_spacing",
    "read_tiff",
    "write_ome_tiff",
    "write_tiff",
]
