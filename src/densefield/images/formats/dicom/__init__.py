"""DICOM files and series: pydicom parses the tags, and imagecodecs decodes the JPEG family."""

from densefield.images.formats.dicom.finding import holds_dicom, is_dicom
from densefield.images.formats.dicom.reading import read_dicom
from densefield.images.formats.dicom.series import holds_series

__all__ = ["holds_dicom", "holds_series", "is_dicom", "read_dicom"]
