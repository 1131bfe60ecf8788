"""The segmentations are read with pydicom alone, and placed by their frames' own positions."""

import nibabel
import numpy as np
import pydicom
import pytest
from dicom_files import PATIENT, picture, save, write_series
from untrained import blobs, saved, untrained

import densefield
from densefield.images.labels import read_labels

SHAPE = (10, 20, 24)
ORIENTATION = (0.8, 0.6, 0, -0.6, 0.8, 0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("dicom") / "run", labels=(0, 3, 7))


def tilted_series(folder, **tags):
    """The files run against the direction of the slices, which a tilted gantry has shifted."""
    positions = [np.add((5, -20, 40), np.multiply(-index, (-0.6, 0.8, 2.5))) for index in range(SHAPE[0])]
    tags = {"FrameOfReferenceUID": pydicom.uid.generate_uid(), "SliceThickness": 2.5} | tags
    volume = (1000 * blobs(SHAPE)).astype(np.int16)
    return write_series(folder, volume, (2.5, 0.75, 0.5), orientation=ORIENTATION, positions=positions, **tags)


@pytest.mark.parametrize("tile", [None, 8])
def test_the_segments_lie_on_the_right_voxels_of_a_tilted_reversed_series(run, tmp_path, tile):
    files = tilted_series(tmp_path / "series")
    options = {"tile": tile, "progress": False}
    [plain] = densefield.predict(run, tmp_path / "series", out=tmp_path / "plain", **options)
    out = tmp_path / "seg"
    [path] = densefield.predict(run, tmp_path / "series", out=out, format="dicom-seg", probabilities=True, **options)
    assert (out / "probabilities" / "series.nii.gz").exists()
    expected = nibabel.load(plain)
    sources = {source.SOPInstanceUID: source for source in map(pydicom.dcmread, files)}

    segmentation = pydicom.dcmread(path)
    shared = segmentation.SharedFunctionalGroupsSequence[0]
    along_x, along_y = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    y_step, x_step = shared.PixelMeasuresSequence[0].PixelSpacing
    labels = {segment.SegmentNumber: int(segment.SegmentLabel) for segment in segmentation.SegmentSequence}
    found = np.zeros(expected.shape, int)
    for frame, pixels in zip(segmentation.PerFrameFunctionalGroupsSequence, segmentation.pixel_array, strict=True):
        position = frame.PlanePositionSequence[0].ImagePositionPatient
        source = sources[frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        np.testing.assert_allclose(position, source.ImagePositionPatient)
        world = (position + np.argwhere(pixels) @ [y_step * along_y, x_step * along_x]) * [-1, -1, 1]
        voxels = nibabel.affines.apply_affine(np.linalg.inv(expected.affine), world)
        np.testing.assert_allclose(voxels, voxels.round(), atol=1e-3)
        found[*voxels.round().astype(int).T] = labels[frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber]
    np.testing.assert_array_equal(found, expected.dataobj)
    assert set(np.unique(found)) == {0, 3, 7}
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == source.SeriesInstanceUID
    assert segmentation.PatientID == PATIENT["PatientID"]


def test_what_it_cannot_refer_to_is_refused(run, tmp_path):
    scan = saved(tmp_path / "a.tif", blobs(SHAPE)[None])
    with pytest.raises(ValueError, match="is not DICOM"):
        densefield.predict(run, scan, out=tmp_path / "out", format="dicom-seg")
    tilted_series(tmp_path / "series", FrameOfReferenceUID="")
    with pytest.raises(ValueError, match="has no FrameOfReferenceUID"):
        densefield.predict(run, tmp_path / "series", out=tmp_path / "a.dcm", format="dicom-seg", progress=False)
    assert not (tmp_path / "a.dcm").exists()


def test_slicers_format_has_the_names_and_colours(run, tmp_path):
    tilted_series(tmp_path / "series")
    [path] = densefield.predict(run, tmp_path / "series", out=tmp_path / "out", format="seg.nrrd", progress=False)
    labels = read_labels(path)
    assert labels.label_names == {3: "3", 7: "7"}
    assert len(set(labels.palette.values())) == 2


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_tags_that_an_anonymiser_has_spoiled_are_left_empty(run, tmp_path):
    tilted_series(tmp_path / "series", PatientSex="U", PatientBirthDate="1947-03-29", StudyDate="00000000")
    [path] = densefield.predict(run, tmp_path / "series", out=tmp_path / "a.seg.dcm", progress=False)
    written = pydicom.dcmread(path)
    assert not any((written.PatientSex, written.PatientBirthDate, written.StudyDate))


def test_a_radiograph_needs_no_place_in_the_world(tmp_path):
    uids = {"StudyInstanceUID": pydicom.uid.generate_uid(), "SeriesInstanceUID": pydicom.uid.generate_uid()}
    pixels = (1000 * blobs(SHAPE[1:])).astype(np.uint16)
    scan = save(
        picture(pixels, sop_class=pydicom.uid.DigitalXRayImageStorageForPresentation, **uids), tmp_path / "a.dcm"
    )
    run = untrained(tmp_path / "run", patch=(12, 12), labels=(0, 1))
    [path] = densefield.predict(run, scan, out=tmp_path / "out", format="dicom-seg", progress=False)
    np.testing.assert_array_equal(pydicom.dcmread(path).pixel_array, densefield.load(run).predict(scan).labels.data[0])
