import csv
import shutil
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import PIL.Image
import pytest
from scipy import ndimage
from untrained import blobs, saved, untrained

import densefield
from densefield.prediction.measurements import confidence, trust_of

SHAPE = (12, 20, 24)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("measured") / "run", labels=(0, 3, 7))


def measured(run, scans, out, **options):
    densefield.predict(run, scans, out=out, progress=False, **options)
    with (out / "measurements.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_sheared_anisotropic_scan_is_measured_as_by_hand(run, tmp_path):
    # Each slice is shifted by 1.5 mm, which lengthens the step between slices but leaves a voxel 0.5 × 0.8 × 3 mm³.
    affine = np.array([[0.5, 0, 0, 0], [0, -0.8, 1.5, 0], [0, 0, 3, 0], [0, 0, 0, 1]])
    scan = blobs(SHAPE).T
    nibabel.Nifti1Image(scan, affine).to_filename(tmp_path / "a.nii")
    rows = measured(run, tmp_path / "a.nii", tmp_path / "out")
    labels = np.asarray(nibabel.load(tmp_path / "out" / "a.nii").dataobj)
    assert [(row["case"], row["label"], row["name"]) for row in rows] == [("a", "3", "3"), ("a", "7", "7")]
    for row in rows:
        mask = labels == int(row["label"])
        assert int(row["voxels"]) == mask.sum() > 0
        assert float(row["volume_ml"]) == pytest.approx(mask.sum() * 0.5 * 0.8 * 3 / 1000)
        assert int(row["components"]) == ndimage.label(mask, np.ones((3, 3, 3)))[1]
        assert float(row["mean_intensity"]) == pytest.approx(scan[mask].mean(), rel=1e-5)


@pytest.mark.parametrize(("side", "unit", "each"), [(2, "mL", 0.008), (0.1, "mm³", 0.001), (0.002, "µm³", 8)])
def test_the_unit_suits_the_scale(run, tmp_path, side, unit, each):
    for row in measured(run, saved(tmp_path / "a.ome.tif", blobs(SHAPE)[None], (side,) * 3), tmp_path / "out"):
        assert row["unit"] == unit
        assert float(row["size"]) == pytest.approx(each * int(row["voxels"]))
        assert float(row["volume_ml"]) == pytest.approx(side**3 / 1000 * int(row["voxels"]))


def test_pictures_have_areas_or_else_counts(tmp_path):
    run = untrained(tmp_path / "run", patch=(12, 12))
    saved(tmp_path / "scans" / "a.ome.tif", blobs(SHAPE[1:])[None], (0.5, 2))
    PIL.Image.fromarray((255 * blobs(SHAPE[1:])).astype(np.uint8)).save(tmp_path / "scans" / "b.png")
    sized, _, unsized, _ = measured(run, tmp_path / "scans", tmp_path / "out")
    assert (float(sized["area_mm2"]), sized["volume_ml"], sized["unit"]) == (int(sized["voxels"]), "", "mm²")
    assert (float(unsized["size"]), unsized["area_mm2"], unsized["unit"]) == (int(unsized["voxels"]), "", "pixels")


def test_tiles_give_the_same_table(run, tmp_path):
    scan = saved(tmp_path / "a.ome.tif", blobs(SHAPE)[None], (2, 1, 1))
    tiled = measured(run, scan, tmp_path / "tiled", tile=8)
    for row, other in zip(measured(run, scan, tmp_path / "whole"), tiled, strict=True):
        assert row["components"] == other["components"]
        for column in ("volume_ml", "mean_intensity", "confidence"):
            assert float(row[column]) == pytest.approx(float(other[column]), rel=2e-3)


@pytest.mark.parametrize(("voxels", "possible", "expected"), [(3, 3, 1), (2, 6, 0.5), (0, 4, 0), (0, 0, 1)])
def test_confidence_falls_as_more_is_possible_than_was_labelled(voxels, possible, expected):
    assert confidence(voxels, possible) == expected


def test_confidence_is_the_dice_of_a_label_against_where_it_is_possible(run, tmp_path):
    scan = saved(tmp_path / "a.tif", blobs(SHAPE)[None])
    rows = measured(run, scan, tmp_path / "out")
    result = densefield.load(run).predict(blobs(SHAPE)[None], probabilities=True)
    for row, probabilities in zip(rows, result.probabilities.data[1:], strict=True):
        label = result.labels.data[0] == int(row["label"])
        possible = probabilities > 0.001
        dice = 2 * np.sum(label & possible) / (label.sum() + possible.sum())
        assert 0 < dice < 1
        assert float(row["confidence"]) == pytest.approx(dice, abs=1e-4)


def test_a_missing_label_counts_only_if_most_cases_have_it():
    def case(*sizes):
        return {"labels": [{"voxels": size, "confidence": 0.9} for size in sizes]}

    trust = trust_of([case(7, 7, 7), case(7, 7, 0), case(7, 0, 0), case(0, 7, 0), case(99, 1, 0)])
    assert trust == pytest.approx([0.9, 0.9, 0.45, 0.45, 0.9])
    assert trust_of([case(0), case(0), case(5)]) == pytest.approx([0.9] * 3)


def test_the_table_and_the_page_cover_what_the_folder_holds(run, tmp_path):
    out = tmp_path / "out"
    scans = [saved(tmp_path / f"{name}.tif", blobs(SHAPE, seed)[None]) for seed, name in enumerate(["a", "=<i>b", "c"])]
    measured(run, scans[:2], out)
    (out / "a.tif").unlink()
    rows = measured(run, scans[2], out)
    assert [row["case"] for row in rows[::2]] == ["'=<i>b", "c"]
    assert [row["rank"] for row in sorted(rows[::2], key=lambda row: float(row["trust"]))] == ["1", "2"]
    page = (out / "measurements.html").read_text(encoding="utf-8")
    assert "=&lt;i&gt;b" in page
    assert "c, trust" in page


def test_a_failed_case_leaves_the_others_measured(run, tmp_path):
    saved(tmp_path / "scans" / "a.tif", blobs(SHAPE)[None])
    (tmp_path / "scans" / "b.tif").write_text("damaged")
    with pytest.raises(ValueError, match="1 of 2 scans failed"):
        measured(run, tmp_path / "scans", tmp_path / "out")
    assert (tmp_path / "out" / "measurements.csv").read_text().count("\na,") == 2


def test_a_table_that_was_edited_is_kept(run, tmp_path):
    scan = saved(tmp_path / "a.tif", blobs(SHAPE)[None])
    measured(run, scan, tmp_path / "out")
    (tmp_path / "out" / "measurements.csv").write_text("my notes")
    with pytest.raises(FileExistsError, match="may be your own work"):
        measured(run, shutil.copy(scan, tmp_path / "b.tif"), tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out" / "b.tif").exists()


def test_a_case_in_two_formats_is_listed_once(run, tmp_path):
    scan = saved(tmp_path / "a.tif", blobs(SHAPE)[None])
    assert measured(run, scan, tmp_path / "out") == measured(run, scan, tmp_path / "out", format="nifti")


def test_results_that_another_model_left_are_not_listed_as_this_ones(run, tmp_path):
    for name in "ab":
        saved(tmp_path / "scans" / f"{name}.tif", blobs(SHAPE)[None])
    measured(run, tmp_path / "scans", tmp_path / "out")
    (tmp_path / "scans" / "b.tif").write_text("damaged")
    with pytest.raises(ValueError, match="1 of 2 scans failed"):
        measured(untrained(tmp_path / "other", labels=(0, 1)), tmp_path / "scans", tmp_path / "out", overwrite=True)
    _, row = (tmp_path / "out" / "measurements.csv").read_text(encoding="utf-8").splitlines()
    assert row.startswith("a,1,")


def test_commands_that_share_a_folder_all_reach_its_table(run, tmp_path):
    scans = [saved(tmp_path / f"{index}.tif", blobs(SHAPE, index)[None]) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda scan: densefield.predict(run, scan, out=tmp_path / "out", progress=False), scans))
    assert len((tmp_path / "out" / "measurements.csv").read_text(encoding="utf-8").splitlines()) == 1 + 2 * 8
