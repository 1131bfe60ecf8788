import json

import pytest
from empty_files import cases_to_predict, files_of, touch

from densefield.datasets.inputs import InputSpec
from densefield.datasets.layouts import open_dataset

DESCRIPTION = {
    "channel_names": {"0": "FLAIR", "1": "T1"},
    "labels": {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3},
    "file_ending": ".nii.gz",
}


@pytest.fixture
def raw(tmp_path):
    touch(tmp_path / "imagesTr", *(f"{name}_000{n}.nii.gz" for name in ("a_0001", "b") for n in (0, 1)))
    touch(tmp_path / "labelsTr", "a_0001.nii.gz", "b.nii.gz")
    touch(tmp_path / "imagesTs", "c_0000.nii.gz", "c_0001.nii.gz")
    (tmp_path / "dataset.json").write_text(json.dumps(DESCRIPTION))
    return tmp_path


def test_numbered_files_are_the_channels_of_a_case(raw):
    dataset = open_dataset(raw)
    assert files_of(dataset.every_case) == {
        "a_0001": ["a_0001_0000.nii.gz", "a_0001_0001.nii.gz", "a_0001.nii.gz"],
        "b": ["b_0000.nii.gz", "b_0001.nii.gz", "b.nii.gz"],
        "c": ["c_0000.nii.gz", "c_0001.nii.gz"],
    }
    assert (dataset.channel_names, dataset.label_names[2], dataset.ignore_label) == (("FLAIR", "T1"), "core", 3)


def test_the_first_version_and_no_description_give_the_same_cases(raw):
    expected = open_dataset(raw).cases
    training = [{"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in ("a_0001", "b")]
    (raw / "dataset.json").write_text(json.dumps({"modality": {"0": "FLAIR", "1": "T1"}, "training": training}))
    assert open_dataset(raw).cases == expected
    (raw / "dataset.json").unlink()
    assert open_dataset(raw).cases == expected


def test_a_missing_channel_does_not_let_the_next_take_its_place(raw):
    (raw / "imagesTr/b_0000.nii.gz").unlink()
    assert files_of(open_dataset(raw).cases)["b"][:2] == ["b_0000.nii.gz", "b_0001.nii.gz"]


@pytest.mark.parametrize("source", [".", "imagesTs"])
def test_a_model_gets_the_channels_in_its_own_order(raw, source):
    cases = cases_to_predict([raw / source], InputSpec(channel_names=("t1", "flair")))
    assert files_of(cases) == {"c": ["c_0001.nii.gz", "c_0000.nii.gz"]}


def test_numbers_that_count_cases_are_not_channels(tmp_path):
    touch(tmp_path, *(f"{kind}/scan_000{n}.png" for kind in ("images", "labels") for n in range(3)))
    assert len(open_dataset(tmp_path).cases) == 3
    for needs in (InputSpec(channel_names=("CT",)), InputSpec(channel_names=("red", "green", "blue"), colour=True)):
        assert len(cases_to_predict([tmp_path / "images"], needs)) == 3
    assert (
        cases_to_predict([tmp_path / "images/scan_0000.png"], InputSpec(channel_names=("CT",)))[0].name == "scan_0000"
    )


def test_a_model_trained_on_numbered_files_finds_them_anywhere(tmp_path):
    touch(tmp_path, "a_0000.nii", "b_0000.nii")
    needs = InputSpec(channel_names=("CT",), channel_files="numbered")
    assert files_of(cases_to_predict([tmp_path], needs)) == {"a": ["a_0000.nii"], "b": ["b_0000.nii"]}


def test_channels_of_other_names_are_not_taken_by_position(raw):
    with pytest.raises(ValueError, match=r"takes the channels T2, ADC, but .* has FLAIR, T1"):
        cases_to_predict([raw], InputSpec(channel_names=("T2", "ADC"), channel_files="numbered"))


def test_one_colour_file_may_hold_three_named_channels(tmp_path):
    touch(tmp_path, "imagesTr/a_0000.png", "labelsTr/a.png")
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "R", "1": "G", "2": "B"}}))
    assert files_of(open_dataset(tmp_path).cases) == {"a": ["a_0000.png", "a.png"]}
