"""A mask file for each structure, and regions that nest, from the files to the scores."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from small_scans import BRIEFLY, save, scan

import densefield
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case
from densefield.images.labels import read_labels
from densefield.model.regions import class_scores
from densefield.networks.loss import segmentation_loss

LEARNS = BRIEFLY | {"steps": 60, "learning_rate": 0.03, "norm": "batch"}
STRUCTURES = {1: "liver", 2: "spleen"}


def with_masks(folder, pattern, image="s{n}/ct.png", count=6, lacking=()):
    for n in range(count):
        intensities, classes = scan(n)
        save(folder / image.format(n=n), intensities)
        for label, name in STRUCTURES.items():
            if (n, name) not in lacking:
                save(folder / pattern.format(n=n, name=name), np.uint8(255) * (classes == label))
    return folder


@pytest.mark.parametrize(
    ("pattern", "image"),
    [
        ("s{n}/segmentations/{name}.png", "s{n}/ct.png"),
        ("s{n}/Segmentation-{name}-label.png", "s{n}/ct.png"),
        ("s{n}/{name}.png", "s{n}/ct.png"),
        ("labels/s{n}/{name}.png", "images/s{n}.png"),
        ("labels/s{n}/s{n}_{name}.png", "images/s{n}.png"),
        ("masks/{name}/s{n}.png", "images/s{n}.png"),
        ("s{n}_{name}_mask.png", "s{n}.png"),
    ],
)
def test_each_file_is_a_label_of_its_name(tmp_path, pattern, image):
    dataset = open_dataset(with_masks(tmp_path, pattern, image, lacking=[(0, "liver")]))
    assert dataset.label_names == {0: "background"} | STRUCTURES
    assert np.array_equal(load_case(dataset.cases[3]).labels.data[0], scan(3)[1])
    assert np.array_equal(load_case(dataset.cases[0]).labels.data[0], 2 * (scan(0)[1] == 2))


@pytest.mark.parametrize("choice", ["segmentations", "segmentations/*", "liver, spleen.png"])
def test_structures_can_be_named(tmp_path, choice):
    with_masks(tmp_path, "s{n}/segmentations/{name}.png")
    assert open_dataset(tmp_path, label_file=choice).label_names == {0: "background"} | STRUCTURES


def test_raters_are_not_taken_for_structures(tmp_path):
    with_masks(tmp_path, "s{n}/masks/{name}.png")
    for path in tmp_path.rglob("liver.png"):
        shutil.copy(path, path.with_name("spleen.png"))
    assert not open_dataset(tmp_path).has_pairs


@pytest.mark.parametrize("other", ["mask", "rater2"])
def test_a_field_of_view_or_a_rater_is_no_structure(tmp_path, other):
    with_masks(tmp_path, "s{n}/{name}_seg.png")
    for path in tmp_path.rglob("spleen_seg.png"):
        path.rename(path.with_stem(other))
    assert not open_dataset(tmp_path).has_pairs


def test_a_model_of_one_structure_is_scored_on_that_one(tmp_path):
    data = with_masks(tmp_path / "data", "s{n}/segmentations/{name}.nii", "s{n}/ct.nii")
    for path in data.rglob("segmentations/*.nii"):
        save(path, read_labels(path).data[0] // 255)
    densefield.train(data, tmp_path / "run", label_file="spleen", channels=["ct"], **LEARNS)
    densefield.predict(tmp_path / "run", data, out=tmp_path / "out", split="all", progress=False)
    rows = densefield.evaluate(tmp_path / "out", data, split="all", progress=False).rows
    assert {row["name"]: round(row["dice"]) for row in rows[:2]} == {"spleen": 1, "liver": 0}


def test_the_smaller_of_two_masks_keeps_their_overlap(tmp_path):
    organ = np.ones((24, 32), np.uint8)
    for n in range(2):
        save(tmp_path / f"s{n}/ct.png", scan(n)[0])
        save(tmp_path / f"s{n}/masks/cyst.png", organ * (scan(n)[1] == 1))
        save(tmp_path / f"s{n}/masks/kidney.png", organ)
    assert np.array_equal(load_case(open_dataset(tmp_path).cases[0]).labels.data[0], np.where(scan(0)[1] == 1, 1, 2))


@pytest.fixture(scope="module")
def partly_drawn(tmp_path_factory):
    """Only the first half of the cases have a liver's mask, and one of the others."""
    folder = tmp_path_factory.mktemp("partly")
    with_masks(folder / "data", "s{n}/segmentations/{name}.png", count=8, lacking=[(n, "liver") for n in range(4, 8)])
    with pytest.warns(UserWarning, match="no mask of liver for s4"):
        densefield.train(folder / "data", folder / "run", **LEARNS)
    densefield.predict(folder / "run", folder / "data", out=folder / "out", split="all", format="masks", progress=False)
    return folder


def test_a_structure_with_no_mask_is_not_learned_as_background(partly_drawn):
    result = densefield.load(partly_drawn / "run").predict(partly_drawn / "data/s5/ct.png", probabilities=True)
    assert np.median(result.probabilities.data[1][scan(5)[1] == 1]) > 0.8


def test_a_structure_with_no_mask_is_not_scored(partly_drawn):
    rows = densefield.evaluate(partly_drawn / "out", partly_drawn / "data", split="all", progress=False).rows
    liver = [row for row in rows if row["name"] == "liver"]
    assert all(row["dice"] > 0.8 for row in liver[:4])
    assert {(row["dice"], row["lesion_f1"], row["reference_size"]) for row in liver[4:]} == {(None, None, None)}


def test_structures_are_scored_by_name_against_a_set_that_has_others(partly_drawn, tmp_path):
    shutil.copytree(partly_drawn / "data", tmp_path / "data")
    for path in tmp_path.rglob("spleen.png"):
        save(path.with_name("aorta.png"), np.eye(24, 32, 30, dtype=np.uint8))
    rows = densefield.evaluate(partly_drawn / "out", tmp_path / "data", split="all", progress=False).rows
    assert {row["name"]: round(row["dice"]) for row in rows[:3]} == {"liver": 1, "spleen": 1, "aorta": 0}


def test_one_structure_of_several_can_be_scored_alone(partly_drawn):
    result = densefield.evaluate(partly_drawn / "out", partly_drawn / "data", split="all", label_file="spleen")
    assert all(row["dice"] > 0.8 for row in result.rows if row["name"] == "spleen")
    assert result.summary["mean"]["dice"] > 0.8


@pytest.mark.parametrize("tile", [None, 16])
def test_predict_writes_a_mask_for_each_structure(partly_drawn, tmp_path, tile):
    arguments = (partly_drawn / "run", partly_drawn / "data/s0")
    (path,) = densefield.predict(*arguments, out=tmp_path, format="masks", tile=tile, progress=False)
    for label, name in STRUCTURES.items():
        mask = read_labels(tmp_path / f"masks/s0/{name}.png").data
        assert mask.any()
        assert np.array_equal(mask, 255 * (read_labels(path).data == label))
    (tmp_path / "masks/s0/liver.png").unlink()
    densefield.predict(*arguments, out=tmp_path, tile=tile, overwrite=True, progress=False)
    assert (tmp_path / "masks/s0/liver.png").exists()


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nested")
    for n in range(6):
        intensities, classes = scan(n)
        save(folder / f"data/imagesTr/t{n}_0000.png", intensities)
        save(folder / f"data/labelsTr/t{n}.png", classes)
    labels = {"background": 0, "whole/tumour": [1, 2], "core": 2}
    description = {"channel_names": {"0": "T1"}, "labels": labels, "regions_class_order": [1, 2]}
    (folder / "data/dataset.json").write_text(json.dumps(description))
    densefield.train(folder / "data", folder / "run", **LEARNS)
    return folder


@pytest.mark.parametrize("tile", [None, 16])
def test_regions_are_predicted_measured_and_scored(nested, tmp_path, tile):
    options = {"split": "all", "tile": tile, "progress": False}
    paths = densefield.predict(nested / "run", nested / "data", out=tmp_path / "out", format="masks", **options)
    whole = read_labels(paths[0]).data[0] > 0
    assert np.array_equal(read_labels(tmp_path / "out/masks/t0/whole_tumour.png").data[0] > 0, whole)
    with (tmp_path / "out/measurements.csv").open(encoding="utf-8") as file:
        measured = next(csv.DictReader(file))
    assert (measured["label"], measured["name"], int(measured["voxels"])) == ("1+2", "whole/tumour", whole.sum())

    result = densefield.evaluate(tmp_path / "out", nested / "data", out=tmp_path / "scores", **options)
    truth = scan(0)[1] > 0
    assert [row["name"] for row in result.rows[:2]] == ["whole/tumour", "core"]
    assert result.rows[0]["dice"] == pytest.approx(2 * (whole & truth).sum() / (whole.sum() + truth.sum()))
    assert result.summary["mean"]["dice"] > 0.8
    assert set(result.summary["pooled_iou"]) == {"0", "1", "2"}


def test_a_region_is_predicted_where_its_labels_together_are_likely(nested):
    config = densefield.load(nested / "run").description
    probabilities = np.array([[0.4, 0.6, 0.1], [0.25, 0.3, 0.3], [0.35, 0.1, 0.6]])
    assert np.argmax(list(class_scores(probabilities, config)), axis=0).tolist() == [1, 0, 2]


def test_the_dice_loss_of_a_region_forgives_a_mix_up_within_it():
    logits = 30.0 * torch.eye(3)[None][:, :, [0, 2, 1]]
    classes = torch.tensor([[0, 1, 2]])
    assert segmentation_loss(logits, classes, "dice", regions=torch.tensor([[0.0, 1, 1]])) < 1e-6
    assert segmentation_loss(logits, classes, "dice") > 0.6


def test_tune_and_compare_score_regions(nested, tmp_path):
    data = nested / "data"
    densefield.predict(nested / "run", data, out=tmp_path / "out", split="all", probabilities=True, progress=False)
    densefield.tune(
        tmp_path / "out/probabilities", labels=data, images=data, out=tmp_path / "tuned", trials=2, progress=False
    )
    assert "1+2" in (tmp_path / "tuned/search.json").read_text()
    settings = {key: value for key, value in BRIEFLY.items() if key != "crf"}
    densefield.compare(data, tmp_path / "compared", methods=["cnn"], splits=1, steps=2, **settings)
    assert "whole/tumour" in (tmp_path / "compared/report.html").read_text()
