import json
import subprocess
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from densefield.evaluation.evaluate import evaluate
from densefield.images.labels import read_labels

AFFINE = np.diag([0.5, 1.0, 3.0, 1.0])


def save(path, labels, affine=AFFINE, unit="mm"):
    """Write an (x, y, z) array without the package's own writer."""
    path.parent.mkdir(exist_ok=True)
    image = nibabel.Nifti1Image(np.asarray(labels, np.int16), affine)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, path)
    return path


def dots(**where):
    """A volume with label 1 at `one` and label 2 at `two`."""
    labels = np.zeros((8, 6, 4), int)
    for name, index in where.items():
        labels[index] = {"one": 1, "two": 2}[name]
    return labels


@pytest.fixture
def folders(tmp_path):
    predicted, reference = tmp_path / "predicted", tmp_path / "reference"
    save(reference / "a.nii.gz", dots(one=(1, 1, 1)))
    save(predicted / "a.nii.gz", dots(one=(1, 1, 1)))
    save(reference / "b.nii.gz", dots(one=(1, 1, 1)))
    save(predicted / "b.nii.gz", dots(one=(1, 1, 3), two=(5, 5, 0)))
    return predicted, reference


def test_every_case_gets_a_row_for_every_label_found_anywhere(folders, tmp_path):
    result = evaluate(*map(str, folders), out=str(tmp_path / "scores"))
    assert (tmp_path / "scores" / "metrics.csv").read_text(encoding="utf-8").splitlines() == [
        "case,label,dice,iou,h95,avd,recall,lesion_recall,lesion_f1,"
        "name,surface_dice,mean_surface_distance,predicted_size,reference_size,size_unit",
        "a,1,1.0,1.0,0.0,0.0,1.0,1.0,1.0,,1.0,0.0,1.5,1.5,mm³",
        "a,2,,,,,,1.0,1.0,,,,0.0,0.0,mm³",
        "b,1,0.0,0.0,6.0,0.0,0.0,0.0,0.0,,0.0,6.0,1.5,1.5,mm³",
        "b,2,0.0,0.0,14.0,,,1.0,0.0,,0.0,14.0,1.5,0.0,mm³",
    ]
    summary = json.loads((tmp_path / "scores" / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary == result.summary
    assert (summary["mean"]["dice"], summary["mean"]["h95"]) == pytest.approx((1 / 3, 20 / 3))
    assert summary["distance_unit"] == "mm"


def test_a_reference_that_states_no_unit_shares_that_of_the_others(folders):
    save(folders[1] / "a.nii.gz", dots(one=(1, 1, 1)), unit="unknown")
    assert evaluate(*folders).summary["distance_unit"] == "mm"


def test_distances_in_voxels_are_not_averaged_with_millimetres(folders, monkeypatch):
    def read_a_without_spacing(path, axes):
        image = read_labels(path)
        return replace(image, spacing=None, unit=None) if path.name == "a.nii.gz" else image

    monkeypatch.setattr("densefield.evaluation.scoring.read_labels", read_a_without_spacing)
    monkeypatch.setattr("densefield.images.mask_files.read_labels", read_a_without_spacing)
    with pytest.raises(ValueError, match=r"a\.nii\.gz is 'voxel'.*b\.nii\.gz is 'mm'"):
        evaluate(*folders)


def test_a_missing_prediction_is_an_error(folders):
    (folders[0] / "b.nii.gz").unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=r"\bb\b"):
        evaluate(*folders)


def test_a_prediction_in_another_axis_order_is_aligned_by_its_header(tmp_path):
    labels = dots(one=(1, 2, 0), two=(6, 0, 1))
    turned = nibabel.Nifti1Image(labels.astype(np.int16), AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    result = evaluate(save(tmp_path / "p.nii", turned.dataobj, turned.affine), save(tmp_path / "r.nii", labels))
    assert [row["dice"] for row in result.rows] == [1, 1]


def test_another_grid_is_refused_naming_both_files(tmp_path):
    with pytest.raises(ValueError, match=r"p\.nii.*r\.nii"):
        evaluate(save(tmp_path / "p.nii", dots()[1:]), save(tmp_path / "r.nii", dots()))


def test_chosen_labels_limit_the_rows_but_not_the_pooled_scores(folders):
    result = evaluate(*folders, labels=[1])
    assert [row["label"] for row in result.rows] == [1, 1]
    assert list(result.summary["pooled_iou"]) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("labels", "message"), [([7], r"they hold \[1, 2\]"), ([], "one or more"), (["one"], "not a label")]
)
def test_useless_labels_are_refused(folders, labels, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*folders, labels=labels)


def test_masks_of_only_background_still_give_both_files(tmp_path):
    path = save(tmp_path / "r.nii", dots())
    result = evaluate(path, path, out=tmp_path)
    assert (result.rows, result.summary["mean"]["dice"], result.summary["accuracy"]) == ([], None, 1)
    assert (tmp_path / "metrics.csv").read_text().startswith("case,label,")
    assert evaluate(path, path, labels=[1]).rows[0]["lesion_f1"] == 1


def test_wmh_forgives_a_prediction_on_other_pathology(tmp_path):
    reference = dots(one=(1, 1, 1), two=(5, 5, 0))
    files = save(tmp_path / "p.nii", reference > 0), save(tmp_path / "r.nii", reference)
    assert [(row["label"], row["dice"]) for row in evaluate(*files, protocol="wmh").rows] == [(1, 1)]


def test_an_image_is_refused_unless_labels_are_named(tmp_path):
    path = save(tmp_path / "scan.nii", np.arange(240).reshape(8, 6, 5))
    with pytest.raises(ValueError, match=r"scan\.nii.*label map"):
        evaluate(path, path)
    assert evaluate(path, path, labels=[7]).summary["mean"]["dice"] == 1


def test_earlier_results_are_noticed_before_any_case_is_read(folders, tmp_path):
    evaluate(*folders, out=tmp_path)
    evaluate(*folders, out=tmp_path, labels=[2], overwrite=True)
    assert list(json.loads((tmp_path / "summary.json").read_text())["labels"]) == ["2"]
    (folders[0] / "a.nii.gz").write_text("damaged")
    with pytest.raises(FileExistsError, match="--overwrite"):
        evaluate(*folders, out=tmp_path)


def test_scoring_and_reports_do_not_load_torch():
    modules = "densefield.evaluation.evaluate, densefield.training.curves, densefield.cli.demo_picture"
    code = f"import sys, {modules}; assert not {{'torch', 'matplotlib.pyplot'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_some_of_the_cases_are_scored_only_on_request(phantom, tmp_path):
    path = min((phantom / "labelsTr").iterdir())
    (tmp_path / path.name).write_bytes(path.read_bytes())
    with pytest.raises(ValueError, match="--only-predicted"):
        evaluate(tmp_path, phantom)
    assert {row["case"] for row in evaluate(tmp_path, phantom, only_predicted=True).rows} == {"phantom_000"}
