"""Write small DICOM files, with patient tags that must never reach an output."""

from pathlib import Path

import imagecodecs
import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

PATIENT = {
    "PatientName": "Quillfeather^Zenobia",
    "PatientID": "MRN-73310942",
    "PatientBirthDate": "19470329",
    "InstitutionName": "Saint Osgyth Infirmary",
    "AccessionNumber": "ACC-5520187",
}
AXIAL = (1, 0, 0, 0, 1, 0)
COLOURS = np.random.default_rng(1).integers(0, 256, (6, 8, 3), dtype=np.uint8)
VOLUME = np.random.default_rng(0).integers(-1000, 2000, (5, 6, 8), dtype=np.int16)
SPACING = (2.5, 0.75, 0.5)
ENCODINGS = ["JPEG", "JPEG2000", "JPEG-LS", "RLE", "ImplicitVRLittleEndian", "DeflatedExplicitVRLittleEndian"]
LARGE_SLICE = np.kron(VOLUME[0], np.ones((6, 6), np.int16))


def new_dataset(sop_class=uid.CTImageStorage, **tags):
    """A file's tags, with no pixels."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, uid.generate_uid()
    dataset.update(PATIENT | tags)
    return dataset


def picture(pixels, *, photometric="MONOCHROME2", bits=None, **tags):
    """`pixels` is (y, x), with frames before and colours after, in integers of 8 or 16 bits."""
    dataset = new_dataset(**tags)
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, bits or 8 * pixels.itemsize)
    return dataset


def save(dataset, path):
    dataset.save_as(path, enforce_file_format=True)
    return path


def decimals(numbers):
    """DICOM's decimal strings hold 16 characters."""
    return [f"{number:.9g}" for number in numbers]


def write_series(
    folder, volume_zyx, spacing_zyx, *, origin=(0, 0, 0), orientation=AXIAL, positions=None, names=None, **tags
):
    """Write one file for each slice, and return their paths in the order of z.

    Args:
        origin: LPS position of the first voxel, x first.
        orientation: LPS directions in which x and y grow. z grows along their cross product.
        positions: the LPS position of each slice, in place of evenly spaced ones.
        names: the name of each file.
        tags: more tags by keyword, or options of `picture`. A function is called with the slice's index.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if positions is None:
        step = np.cross(orientation[:3], orientation[3:]) * spacing_zyx[0]
        positions = [np.add(origin, index * step) for index in range(len(volume_zyx))]
    shared = {
        "Modality": "CT",
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": 1,
        "ImageOrientationPatient": decimals(orientation),
        "PixelSpacing": decimals(spacing_zyx[1:]),
    }
    paths = []
    for index, (pixels, position) in enumerate(zip(volume_zyx, positions, strict=True)):
        own = {"InstanceNumber": index + 1, "ImagePositionPatient": decimals(position)}
        own |= {keyword: value(index) if callable(value) else value for keyword, value in tags.items()}
        name = names[index] if names else f"{index + 1:04}.dcm"
        paths.append(save(picture(pixels, **shared | own), folder / name))
    return paths


def write_enhanced(path, volume_zyx, pixel_size_yx, positions, *, orientation=AXIAL, slopes=None):
    """Write one enhanced CT file, in which each frame has its own position and slope."""

    def item(**tags):
        dataset = Dataset()
        dataset.update(tags)
        return dataset

    shared = item(
        PixelMeasuresSequence=[item(PixelSpacing=decimals(pixel_size_yx))],
        PlaneOrientationSequence=[item(ImageOrientationPatient=decimals(orientation))],
    )
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=decimals(position))],
            PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=0)],
        )
        for position, slope in zip(positions, slopes or [1] * len(positions), strict=True)
    ]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    return save(picture(volume_zyx, sop_class=uid.EnhancedCTImageStorage, **groups), path)


def along_z(*depths):
    return [(0, 0, depth) for depth in depths]


def compressed(dataset, syntax, stream):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encapsulate([bytes(stream)])
    dataset["PixelData"].VR = "OB"
    return dataset


def write_as(path, values, encoding):
    """SimpleITK writes the encodings that it can, so that another library is the witness."""
    if encoding in ("JPEG", "JPEG2000"):
        sitk.WriteImage(sitk.GetImageFromArray(values), path, useCompression=True, compressor=encoding)
        return path
    dataset = picture(values, bits=12)
    if encoding == "JPEG-LS":
        compressed(dataset, uid.JPEGLSLossless, imagecodecs.jpegls_encode(values.view(np.uint16) & 0x0FFF))
    elif encoding == "RLE":
        dataset.compress(uid.RLELossless)
    else:
        dataset.file_meta.TransferSyntaxUID = getattr(uid, encoding)
    return save(dataset, path)
