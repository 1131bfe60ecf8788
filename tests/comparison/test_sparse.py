"""Comparing the ways to learn from sparse labels."""

import json

import pytest
from small_scans import save
from sparse_scans import disc, write_cases

import densefield

QUICKLY = {"filters": 4, "levels": 2, "splits": 1, "device": "cpu", "progress": False}


def stored(folder, arm, file="training.json"):
    return json.loads((folder / "split-1" / arm / file).read_bytes())


def test_strokes_get_their_own_arms_and_one_post_processing(tmp_path):
    strokes = write_cases(tmp_path / "strokes", ["strokes"] * 10)
    dense = write_cases(tmp_path / "dense", ["dense"] * 10)
    out = tmp_path / "out"
    result = densefield.compare(strokes, out, dense=dense, steps=30, **QUICKLY)
    # The weight of the CRF loss and of thinning, and whether there is a layer.
    expected = {
        "labelled-voxels-alone": (False, False, "none"),
        "best-without-a-crf": (False, True, "none"),
        "posterior-crf": (False, True, "posterior"),
        "crf-loss": (True, True, "none"),
        "default": (True, True, "posterior"),
        "dense-masks": (False, False, "none"),
    }
    for arm, terms in expected.items():
        record = stored(out, arm)
        assert (record["recipe"]["crf_loss"] > 0, record["recipe"]["thinning"] > 0, record["settings"]["crf"]) == terms
        assert densefield.load(out / "split-1" / arm).description.largest_component == (1,)
    assert stored(out, "dense-masks")["labels"]["strokes"] == 0
    assert all(row["h95"] is not None for row in result.results)
    assert densefield.compare(strokes, out, resume=True, progress=False).results == result.results


def test_with_only_strokes_to_test_on_the_verdict_is_unknown(tmp_path):
    strokes = write_cases(tmp_path / "strokes", ["strokes"] * 8)
    result = densefield.compare(strokes, tmp_path / "out", methods="crf-loss", steps=2, **QUICKLY)
    assert result.summary["answer"] == "unknown"
    assert "only strokes" in result.verdict
    assert "Dice" not in result.tables[0].columns


def test_a_few_full_masks_are_the_test_cases_and_unlabelled_scans_train(tmp_path):
    data = write_cases(tmp_path / "data", ["dense"] * 2 + ["strokes"] * 5 + ["none"])
    with pytest.warns(UserWarning, match="join the training unlabelled"):
        result = densefield.compare(data, tmp_path / "out", methods="default", steps=2, **QUICKLY)
    (split,) = result.summary["splits"]
    assert split["test"] == ("00", "01")
    assert "07" in split["training"]


def test_dense_masks_must_match_the_data_set(tmp_path):
    strokes = write_cases(tmp_path / "strokes", ["strokes"] * 5)
    with pytest.raises(ValueError, match="needs full masks"):
        densefield.compare(strokes, tmp_path / "out", methods="dense", steps=2, **QUICKLY)
    dense = write_cases(tmp_path / "dense", ["dense"] * 4)
    with pytest.raises(ValueError, match="has no mask for 04"):
        densefield.compare(strokes, tmp_path / "out", dense=dense, steps=2, **QUICKLY)
    save(dense / "masks/04.png", disc(4)[1])
    save(dense / "images/04.png", disc(40)[0])
    with pytest.raises(ValueError, match="04 have other scans"):
        densefield.compare(strokes, tmp_path / "out", dense=dense, steps=2, **QUICKLY)
