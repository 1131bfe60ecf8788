"""DICOM files and series: pydicom parses the tags, and imagecodecs decodes the JPEG family."""

from densefield.images.formats.dicom.series import holds_dicom, holds_series, is_dicom, is_segmentation, read_dicom

__all__ = ["holds_dicom", "holds_series", "is_dicom", "is_segmentation", "read_dicom"]
