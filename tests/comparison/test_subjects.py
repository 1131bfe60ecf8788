import json

import pytest
from named_scans import VISITS, named, subjects_in, ungrouped
from small_scans import BRIEFLY

import densefield


def compared(data, out, **options):
    briefly = {name: value for name, value in BRIEFLY.items() if name != "crf"}
    densefield.compare(data, out, **briefly | {"methods": "cnn", "steps": 2, "splits": 1} | options)
    return json.loads((out / "comparison.json").read_text())["splits"]


def test_subjects_in_the_names_stay_whole(tmp_path):
    (split,) = compared(named(tmp_path / "data", VISITS[:12]), tmp_path / "out")
    assert sum(len(subjects_in(split[side])) for side in ("training", "validation", "test")) == 4


def test_a_comparison_of_one_subject_is_refused_but_one_that_began_resumes(tmp_path):
    data = named(tmp_path / "data", [f"slice{number}" for number in range(4)])
    with pytest.raises(ValueError, match="--subject none"):
        compared(data, tmp_path / "out")
    with ungrouped():
        begun = compared(data, tmp_path / "out")
    assert compared(data, tmp_path / "out", resume=True, splits=2)[:1] == begun


def test_predictions_of_a_model_that_saw_the_tested_cases_are_refused(tmp_path):
    data = named(tmp_path / "data", "abcd")
    densefield.train(data, tmp_path / "run", steps=1, **BRIEFLY)
    densefield.predict(tmp_path / "run", data / "images", out=tmp_path / "predicted", progress=False)
    with pytest.raises(ValueError, match="trained or validated on 1 of the 1 cases"):
        compared(data, tmp_path / "out", predictions=tmp_path / "predicted")
