from dataclasses import replace

import nrrd
import numpy as np
import pytest

from densefield.images.files import read_image, write_image
from densefield.images.labels import read_labels
from densefield.images.orientation import align, align_both, canonical

STEPS = np.array([[0.8, 0.6, 0], [-1.2, 1.6, 0], [0, 0, 3]])
LABELS = np.zeros((9, 8, 7), np.uint8)  # x first, as pynrrd has it
LABELS[2:5, 3:6, 2] = 1
LABELS[3, 4, 3:5] = 4
LIVER = {"Name": "liver", "Color": "1 0.5 0", "LabelValue": 1, "Layer": 0}
TUMOUR = {"Name": "tumour", "Color": "0 0 1", "LabelValue": 4, "Layer": 0}


def save(path, voxels=LABELS, segments=(LIVER, TUMOUR), start=(0, 0, 0), steps=STEPS, **keys):
    layers = voxels.ndim - 3
    header = {
        "space": "left-posterior-superior",
        "kinds": ["list"] * layers + ["domain"] * 3,
        "space directions": np.vstack([np.full((layers, 3), np.nan), steps]),
        "space origin": np.array(start) @ STEPS + 10,
    }
    for index, segment in enumerate(segments):
        keys |= {f"Segment{index}_{name}": str(value) for name, value in {"ID": index, **segment}.items()}
    nrrd.write(str(path), voxels, header | keys)
    return path


def cropped(path, start, stop, voxels=LABELS):
    return read_labels(save(path, voxels[*map(slice, start, stop)], start=start))


@pytest.fixture
def scan(tmp_path):
    return read_image(save(tmp_path / "scan.nrrd", segments=()))


@pytest.mark.parametrize("name", ["a.seg.nrrd", "a.nrrd"])
def test_segments_name_and_colour_the_labels(tmp_path, name):
    labels = read_labels(save(tmp_path / name))
    np.testing.assert_array_equal(labels.data[0], LABELS.T)
    assert labels.label_names == {1: "liver", 4: "tumour"}
    assert labels.palette == {1: (255, 128, 0), 4: (0, 0, 255)}


@pytest.mark.parametrize(
    "segments", [(LIVER, TUMOUR | {"LabelValue": 1, "Layer": 1}), ({"Name": "liver"}, {"Name": "tumour"})]
)
def test_layers_that_do_not_overlap_are_merged(tmp_path, segments):
    layers = np.stack([LABELS == 1, LABELS == 4]).astype(np.uint8)
    path = save(tmp_path / "a.seg.nrrd", layers, segments)
    labels = read_labels(path)
    np.testing.assert_array_equal(labels.data[0], np.minimum(LABELS.T, 2))
    assert labels.label_names == {1: "liver", 2: "tumour"}
    np.testing.assert_array_equal(read_image(path).data, layers.transpose(0, 3, 2, 1))


@pytest.mark.parametrize(
    ("second", "keys", "message"),
    [
        ({"Name": "lobe", "LabelValue": 1, "Layer": 1}, {}, "'lobe' overlaps 'liver', 'tumour'"),
        ({"Name": "lobe", "LabelValue": 2, "Layer": 1}, {}, "belong to no segment"),
        ({"Name": "lobe", "LabelValue": 1, "Layer": 2}, {}, "there are 2 layers"),
        ({"Name": "lobe", "Color": "red"}, {}, "damaged"),
        ({"Name": "lobe"}, {"Segmentation_MasterRepresentation": "Fractional labelmap"}, "fractional"),
    ],
)
def test_layers_that_are_no_label_map_are_refused(tmp_path, second, keys, message):
    path = save(tmp_path / "a.seg.nrrd", np.stack([LABELS, LABELS > 0]), (LIVER, TUMOUR, second), **keys)
    with pytest.raises(ValueError, match=f"a.seg.nrrd .*{message}"):
        read_labels(path)


def test_a_cropped_segmentation_is_padded_onto_its_scan(tmp_path, scan):
    labels = cropped(tmp_path / "a.seg.nrrd", (2, 3, 2), (5, 6, 5))
    for like in (scan, canonical(scan)):
        result = align(labels, like)
        np.testing.assert_array_equal(result.data, like.data)
        assert result.header is scan.header
        assert (result.label_names, result.palette) == (labels.label_names, labels.palette)


def test_a_segmentation_of_one_slice_or_of_nothing_is_padded_too(tmp_path, scan):
    one_slice = cropped(tmp_path / "a.seg.nrrd", (2, 3, 2), (5, 6, 3))
    np.testing.assert_array_equal(align(one_slice, scan).data, scan.data == 1)
    blank = read_labels(save(tmp_path / "b.seg.nrrd", np.zeros((1, 1, 1), np.uint8), steps=np.eye(3)))
    np.testing.assert_array_equal(align(blank, scan).data, 0 * scan.data)
    for pair in (align_both(blank, one_slice), align_both(one_slice, blank)[::-1]):
        assert [image.data.sum() for image in pair] == [0, 9]


def test_only_an_empty_margin_may_lie_outside_the_scan(tmp_path, scan):
    wide = read_labels(save(tmp_path / "a.seg.nrrd", np.pad(LABELS, 1), start=(-1, -1, -1)))
    np.testing.assert_array_equal(align(wide, scan).data, scan.data)
    with pytest.raises(ValueError, match="3 segmented voxels lie outside"):
        align(read_labels(save(tmp_path / "b.seg.nrrd", start=(-3, 0, 0))), scan)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("a.nrrd", {"segments": ()}), ("a.seg.nrrd", {"start": (0.5, 0, 0)}), ("a.seg.nrrd", {"steps": STEPS / 2})],
)
def test_other_files_and_other_lattices_are_never_padded(tmp_path, scan, name, changes):
    labels = read_labels(save(tmp_path / name, LABELS[:5], **changes))
    for attempt in (lambda: align(labels, scan), lambda: align_both(scan, labels)):
        with pytest.raises(ValueError, match="grids differ"):
            attempt()


def test_a_prediction_keeps_its_voxels_beyond_a_cropped_reference(tmp_path, scan):
    reference = cropped(tmp_path / "a.seg.nrrd", (2, 3, 2), (5, 6, 3))
    cropped_too = [cropped(tmp_path / "b.seg.nrrd", (3, 4, 3), (4, 5, stop)) for stop in (4, 5)]
    for prediction in (scan, *cropped_too):
        guess, truth = align_both(prediction, like=reference)
        np.testing.assert_array_equal(guess.affine, truth.affine)
        assert truth.spacing == pytest.approx((3, 2, 1))
        np.testing.assert_array_equal(align(truth, scan).data, scan.data == 1)
        np.testing.assert_array_equal(align(guess, scan).data, align(prediction, scan).data)


def test_an_output_has_the_keys_that_slicer_needs_and_no_others_of_the_source(tmp_path):
    labels = read_labels(save(tmp_path / "in.seg.nrrd", segments=[LIVER | {"Tags": "Jane Doe"}]))
    names = {1: "foie \\n é\n肝", 9: "absent"}
    write_image(tmp_path / "out.seg.nrrd", replace(labels, label_names=names))
    voxels, header = nrrd.read(str(tmp_path / "out.seg.nrrd"))
    np.testing.assert_array_equal(voxels, LABELS)
    assert [header[f"Segment{index}_LabelValue"] for index in range(3)] == ["1", "4", "9"]
    assert (header["Segment1_ID"], header["Segment1_Extent"]) == ("Segment_4", "0 8 0 7 0 6")
    assert b"Jane" not in (tmp_path / "out.seg.nrrd").read_bytes()
    result = read_labels(tmp_path / "out.seg.nrrd")
    assert result.label_names == names | {4: "Segment_4"}
    assert result.palette[1] == (255, 128, 0)


def test_the_segmentation_of_a_picture_has_three_axes(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), LABELS[..., 2], {"spacings": [1, 2]})
    write_image(tmp_path / "a.seg.nrrd", read_image(tmp_path / "a.nrrd"))
    assert nrrd.read_header(str(tmp_path / "a.seg.nrrd"))["sizes"].tolist() == [9, 8, 1]


def test_real_segmentations(real_data):
    folder = real_data / "formats/nrrd"
    labels = align(read_labels(folder / "Segmentation.seg.nrrd"), like=read_image(folder / "CTChest4.nrrd"))
    assert (len(labels.label_names), labels.label_names[5], labels.palette[5]) == (7, "right lung", (22, 197, 71))
    with pytest.raises(ValueError, match=r"'overlapping sphere' overlaps .*'right lung'"):
        read_labels(folder / "SegmentationOverlapping.seg.nrrd")
