"""TIFF files: plain, ImageJ and OME."""

from densefield.images.formats.tiff.reading import is_tiff, open_tiff, read_tiff
from densefield.images.formats.tiff.writing import check_ome_tiff, write_ome_tiff, write_tiff

__all__ = ["check_ome_tiff", "is_tiff", "open_tiff", "read_tiff", "write_ome_tiff", "write_tiff"]
