"""DICOM files and series: pydicom parses the tags, and imagecodecs decodes the JPEG family.

ITK's reader is not used: it gives the frames of an enhanced file even gaps and one rescale slope, whatever they state.
"""

from densefield.images.formats.dicom.series import holds_dicom, holds_series, is_dicom, is_segmentation, read_dicom

__all__ = ["holds_dicom", "holds_series", "is_dicom", "is_segmentation", "read_dicom"]
