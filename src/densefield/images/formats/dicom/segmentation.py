"""Write a label map as a DICOM segmentation of its series, with highdicom.

Unlike every other output, it holds the series' patient and study tags. A viewer needs them to show the two together.
"""

import re
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread

from densefield.extras import import_extra
from densefield.images.atomic import atomic_write
from densefield.images.formats.dicom.series import files_in_order, holds_dicom, is_dicom
from densefield.images.image import Image
from densefield.images.label_codes import default_colour

SUFFIX = ".seg.dcm"
_NEEDED_TAGS = ("StudyInstanceUID", "SeriesInstanceUID")
_DATE = r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
# The standard lets these be empty. Anonymisers often remove them, or leave a value that is not of its form.
_OPTIONAL_TAGS = {
    "PatientBirthDate": _DATE,
    "PatientSex": "[MFO]",
    "StudyDate": _DATE,
    "StudyTime": r"[\d.]+",
    **dict.fromkeys(("PatientID", "PatientName", "AccessionNumber", "StudyID", "ReferringPhysicianName"), ".+"),
    "SliceThickness": ".+",
}
_SERIES_NUMBER = 900  # after the scanner's own
_LONGEST_NAME = 64


def check_series(path: Path) -> None:
    """Refuse at once a scan that is not DICOM, or an install that could not write its segmentation."""
    import_extra("highdicom", "A DICOM segmentation")
    if not is_dicom(path) and not holds_dicom(path):
        raise ValueError(f"{path} is not DICOM, so no DICOM segmentation can refer to it. Choose another --format.")


def write_segmentation(path: Path, labels: Image, series: Path) -> None:
    """`labels` are codes on the grid that `series` is read on. Their first name is the background's."""
    highdicom = import_extra("highdicom", "A DICOM segmentation")
    files, z_indices = files_in_order(series)
    _, *values = labels.label_names
    frames = labels.data[0].reshape(-1, *labels.data.shape[-2:])[z_indices]
    numbers = np.zeros(frames.shape, np.uint8)
    for number, value in enumerate(values, start=1):
        numbers[frames == value] = number

    # Both libraries warn of departures from the standard, and may quote a patient's tags as they do.
    with warnings.catch_warnings(action="ignore"):
        sources = [_read_source(file, is_volume=len(z_indices) > 1) for file in files]
        try:
            segmentation = highdicom.seg.Segmentation(
                source_images=sources,
                pixel_array=numbers,
                segmentation_type="BINARY",  # which every viewer reads
                segment_descriptions=_describe_segments(highdicom, labels),
                series_instance_uid=highdicom.UID(),
                series_number=_SERIES_NUMBER,
                sop_instance_uid=highdicom.UID(),
                instance_number=1,
                manufacturer="densefield",
                manufacturer_model_name="densefield",
                software_versions=version("densefield"),
                device_serial_number="none",
                series_description="densefield, for research only",
            )
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"The tags of {series} depart too far from the standard for a DICOM segmentation to refer to them. "
                "Choose another --format."
            ) from error
        segmentation.ContentCreatorName = ""
        segmentation.SpecificCharacterSet = "ISO_IR 192"  # UTF-8, for the labels' names
        with atomic_write(path) as temporary:
            segmentation.save_as(temporary)


def _read_source(file: Path, *, is_volume: bool) -> Dataset:
    source = dcmread(file, stop_before_pixels=True, force=True)
    source.decode()
    missing = [tag for tag in _NEEDED_TAGS if not source.get(tag)]
    if not source.get("FrameOfReferenceUID"):
        source.pop("FrameOfReferenceUID", None)
        if is_volume:  # a radiograph needs none
            missing.append("FrameOfReferenceUID")
    if missing:
        raise ValueError(f"{file} has no {missing[0]}, which a DICOM segmentation refers to. Choose another --format.")
    for tag, form in _OPTIONAL_TAGS.items():
        if not re.fullmatch(form, str(source.get(tag) or "")):
            setattr(source, tag, None)
    source.setdefault("Modality", "OT")
    return source


def _describe_segments(highdicom: Any, labels: Image) -> list[Any]:
    """A model knows its labels' names but not their codes, so each is of the type "tissue"."""
    from pydicom.sr.codedict import codes  # which takes a while to import

    algorithm = highdicom.AlgorithmIdentificationSequence(
        name="densefield", version=version("densefield"), family=codes.DCM.ArtificialIntelligence
    )
    descriptions = []
    for number, (value, name) in enumerate(list(labels.label_names.items())[1:], start=1):
        colour = highdicom.color.CIELabColor.from_rgb(*labels.palette.get(value, default_colour(value)))
        description = highdicom.seg.SegmentDescription(
            segment_number=number,
            segment_label=name.replace("\\", "/")[:_LONGEST_NAME],  # a backslash would part two values
            segmented_property_category=codes.SCT.Tissue,
            segmented_property_type=codes.SCT.Tissue,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=colour,
        )
        descriptions.append(description)
    return descriptions
