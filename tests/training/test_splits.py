"""A run's split keeps subjects whole, and its validation can tell a good model from one that predicts nothing."""

import json

import numpy as np
import pytest
from named_scans import VISITS, named, subjects_in, ungrouped
from small_scans import BRIEFLY, scan

import densefield
from densefield.model.regions import reported_overlaps


def trained(data, run, **options):
    densefield.train(data, run, **BRIEFLY | {"steps": 1} | options)
    return json.loads((run / "training.json").read_text())


def test_subjects_in_the_names_stay_whole_and_are_printed(tmp_path, capsys):
    record = trained(named(tmp_path / "data", VISITS), tmp_path / "run", test_share=0.2, progress=True)
    for side in (record["validation_cases"], record["test_cases"]):
        assert len(side) == 3 * len(subjects_in(side)) > 0
    assert capsys.readouterr().err.startswith("Taking 6 subjects from the names")


def test_a_pattern_states_the_subjects_and_is_kept_for_resuming(tmp_path):
    data = named(tmp_path / "data", [f"{name}_{number}" for name in ("ann", "bob", "eve") for number in range(3)])
    validation = trained(data, tmp_path / "run", subject="^[a-z]+")["validation_cases"]
    assert (len(validation), len(subjects_in(validation))) == (3, 1)
    assert trained(data, tmp_path / "run", resume=True, steps=2)["settings"]["subject"] == "^[a-z]+"


def test_one_volumes_last_slices_validate_and_the_run_says_what_that_is_worth(tmp_path, capsys):
    data = named(tmp_path / "data", [f"slice{number}" for number in range(14)])
    assert trained(data, tmp_path / "run", progress=True)["validation_cases"] == ["slice12", "slice13"]
    assert "share their only subject" in capsys.readouterr().err
    assert "share their only subject" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_subject_in_two_folders_is_refused_until_the_user_denies_it(tmp_path, split):
    named(tmp_path / "data/train", VISITS[:5])
    named(tmp_path / "data" / split, VISITS[5:6])
    with pytest.raises(ValueError, match=r"sub-1_ses-1 \(train\) and sub-1_ses-3 .* --subject none"):
        trained(tmp_path / "data", tmp_path / "run")
    trained(tmp_path / "data", tmp_path / "run", subject="none")


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_run_that_began_ungrouped_resumes_with_its_split(tmp_path, is_listed):
    named(tmp_path / "data/train", VISITS[:8])
    named(tmp_path / "data/val", VISITS[8:9] * is_listed)
    with ungrouped():
        validation = trained(tmp_path / "data", tmp_path / "run")["validation_cases"]
    assert trained(tmp_path / "data", tmp_path / "run", resume=True, steps=2)["validation_cases"] == validation
    assert "parts the cases of one subject" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore:These label maps are empty")
@pytest.mark.parametrize(("empty", "label"), [("", 2), ("v", 1)])
def test_listed_validation_cases_must_hold_each_label_that_training_can_spare(tmp_path, empty, label):
    named(tmp_path / "data/train", "abc")
    named(tmp_path / "data/val", "v", with_second="", empty=empty)
    with pytest.raises(ValueError, match=rf"No validation case \(v\) holds the label {label}"):
        trained(tmp_path / "data", tmp_path / "run")


def test_a_label_of_one_case_is_scored_on_that_case(tmp_path, monkeypatch, capsys):
    pairs = []
    for seed in range(4):
        image, classes = scan(seed)
        pairs.append((image[None], np.where(classes == 2, 2 * (seed == 0), classes)))

    def all_but_label_2(logits, classes, config):
        counted = classes[classes < 3].byte().numpy()[None]
        return reported_overlaps((counted * (counted == 1))[0], counted[0], config)

    monkeypatch.setattr("densefield.training.validation._overlaps", all_but_label_2)
    steps = []
    densefield.fit(pairs, on_step=steps.append, steps=1, **BRIEFLY | {"progress": True})
    assert steps[-1].validation_dice == 0.5
    assert "No validation case holds the label(s) [2]" in capsys.readouterr().err
