import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from result_folders import results_in

import densefield


@pytest.fixture
def scan(phantom):
    return sorted((phantom / "imagesTs").iterdir())[0]


def predicted(run, path, out, **options):
    (written,) = densefield.predict(run, path, out=out, progress=False, **options)
    return nib.load(written)


def test_a_scan_stored_in_another_orientation_gives_the_same_anatomy_on_its_own_grid(trained_run, scan, tmp_path):
    turn = np.array([[2, -1], [0, 1], [1, -1]])
    nib.save(nib.load(scan).as_reoriented(turn), tmp_path / "turned.nii")
    found = predicted(trained_run, tmp_path / "turned.nii", tmp_path / "a")
    expected = predicted(trained_run, scan, tmp_path / "b").as_reoriented(turn)
    assert found.get_filename().endswith("turned.nii")
    np.testing.assert_array_equal(found.affine, nib.load(tmp_path / "turned.nii").affine)
    np.testing.assert_array_equal(found.dataobj, expected.dataobj)
    assert len(np.unique(found.dataobj)) > 2


def test_a_finer_scan_is_resampled_and_comes_back_at_its_own_size(trained_run, scan, tmp_path):
    source = nib.load(scan)
    fine = nib.Nifti1Image(np.repeat(source.get_fdata(), 2, axis=1), source.affine @ np.diag([1, 0.5, 1, 1]))
    nib.save(fine, tmp_path / "fine.nii.gz")
    found = np.asarray(predicted(trained_run, tmp_path / "fine.nii.gz", tmp_path / "a").dataobj)
    expected = np.repeat(predicted(trained_run, scan, tmp_path / "b").dataobj, 2, axis=1)
    assert (found != expected).sum() < 0.2 * np.count_nonzero(expected)


@pytest.mark.parametrize("values", [(0, 7, 255, 1000), (3, -1, 2, 4)])
def test_predictions_carry_the_users_label_values(phantom, tmp_path, scan, values):
    data = shutil.copytree(phantom, tmp_path / "data")
    (data / "dataset.json").write_text(json.dumps({"labels": {value: f"class {value}" for value in values}}))
    for path in (data / "labelsTr").iterdir():
        labels = nib.load(path)
        nib.save(nib.Nifti1Image(np.array(values, np.int16)[np.asarray(labels.dataobj)], labels.affine), path)
    model = densefield.train(data, tmp_path / "run", steps=1, filters=4, progress=False)
    assert model.description.label_values == values
    for index, value in enumerate(values):
        model.network.head[0].bias.data[index] = 100 * (index + 1)
        assert np.unique(model.predict(scan).labels.data).tolist() == [value]


def test_probabilities_sum_to_one_and_agree_with_the_labels(trained_run, scan, tmp_path):
    labels = predicted(trained_run, scan, tmp_path, probabilities=True)
    probabilities = nib.load(tmp_path / "probabilities" / scan.name).get_fdata()
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-5)
    np.testing.assert_array_equal(probabilities.argmax(-1), labels.dataobj)


def test_overwriting_leaves_no_probabilities_of_an_earlier_prediction(trained_run, scan, tmp_path):
    predicted(trained_run, scan, tmp_path, probabilities=True)
    predicted(trained_run, scan, tmp_path, crf=False, overwrite=True)
    assert not any((tmp_path / "probabilities").iterdir())


def test_a_failing_scan_is_named_and_the_others_are_done(trained_run, scan, tmp_path):
    nib.save(nib.Nifti1Image(np.ones((8, 8, 8, 2), np.float32), np.eye(4)), tmp_path / "a_two_channels.nii")
    nib.save(nib.Nifti1Image(np.ones((8, 8, 8), np.float32), np.diag([1e3, 1e3, 1e3, 1])), tmp_path / "b_huge.nii")
    with pytest.raises(ValueError, match=r"(?s)2 of 3 scans failed.*a_two_channels.*2 channel.*b_huge.*voxel size"):
        densefield.predict(trained_run, [tmp_path, scan], out=tmp_path / "out", progress=False)
    assert [path.name for path in results_in(tmp_path / "out")] == [scan.name]


def test_neither_inputs_nor_earlier_results_are_overwritten(trained_run, scan, tmp_path):
    copy = shutil.copy(scan, tmp_path)
    with pytest.raises(ValueError, match="destroy the input"):
        densefield.predict(trained_run, copy, out=tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match="--overwrite"):
        densefield.predict(trained_run, scan, out=tmp_path)
    assert (tmp_path / scan.name).read_bytes() == scan.read_bytes()


@pytest.mark.parametrize("name", ["one.nrrd", "one.ome.zarr"])
def test_one_scan_can_go_to_a_file_but_several_cannot(trained_run, phantom, tmp_path, name):
    scans, out = sorted((phantom / "imagesTs").iterdir()), tmp_path / name
    with pytest.raises(ValueError, match="named like a file"):
        densefield.predict(trained_run, scans, out=out)
    for scan in scans:
        assert densefield.predict(trained_run, scan, out=out, overwrite=True, progress=False) == [out]
    np.testing.assert_array_equal(
        densefield.read_image(out).data, densefield.load(trained_run).predict(scan).labels.data
    )


def test_a_file_may_not_go_among_a_folder_of_scans_nor_be_a_jpeg(trained_run, phantom, tmp_path):
    scan = shutil.copy(min((phantom / "imagesTs").iterdir()), tmp_path)
    with pytest.raises(ValueError, match="holds inputs"):
        densefield.predict(trained_run, tmp_path, out=tmp_path / "labels.nii")
    with pytest.raises(ValueError, match="can hold a label map"):
        densefield.predict(trained_run, scan, out=tmp_path / "labels.jpg")
    assert densefield.predict(trained_run, scan, out=tmp_path / "labels.nii", progress=False)[0].is_file()
