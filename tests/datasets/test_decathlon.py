import json

import pytest

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.layouts import open_dataset


@pytest.fixture
def folder(tmp_path):
    for part in ("imagesTr", "labelsTr"):
        (tmp_path / part).mkdir()
        for name in ("a.nii.gz", "b.nii.gz", "._a.nii.gz"):
            (tmp_path / part / name).touch()
    return tmp_path


def entries(names):
    return [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in names]


def cases(folder, names):
    return tuple(
        Case(name, (folder / f"imagesTr/{name}.nii.gz",), folder / f"labelsTr/{name}.nii.gz") for name in names
    )


def describe(folder, **changes):
    description = {"modality": {"1": "T1", "0": "FLAIR"}, "labels": {"0": "air", "7": "lésion"}}
    text = json.dumps(description | {"training": entries("ba")} | changes, ensure_ascii=False)
    (folder / "dataset.json").write_text(text, encoding="utf-8")
    return text


def test_cases_are_sorted_by_name_and_channels_by_number(folder):
    describe(folder)
    assert open_dataset(folder) == Dataset(cases(folder, "ab"), ("FLAIR", "T1"), {0: "air", 7: "lésion"})


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("/", "\\\\").encode(),
        lambda text: text.replace('"training"', '"Training"').replace('"image"', '"IMAGE"').encode(),
    ],
    ids=["byte order mark", "backslashes", "capitals"],
)
def test_other_spellings_of_the_description_mean_the_same(folder, resave):
    text = describe(folder, training=entries("a"))
    (folder / "labelsTr/b.nii.gz").unlink()
    expected = open_dataset(folder)
    (folder / "dataset.json").write_bytes(resave(text))
    assert open_dataset(folder) == expected


def test_unused_keys_may_hold_anything(folder):
    describe(folder, numTraining=float("nan"), test=None)
    assert open_dataset(folder).cases == cases(folder, "ab")


def test_without_a_list_the_folders_are_paired(folder):
    assert open_dataset(folder) == Dataset(cases(folder, "ab"), (), {})
    describe(folder, training=[])
    assert open_dataset(folder) == Dataset(cases(folder, "ab"), ("FLAIR", "T1"), {0: "air", 7: "lésion"})


def test_without_a_list_a_file_with_no_partner_is_still_a_case(folder):
    (folder / "labelsTr/b.nii.gz").rename(folder / "labelsTr/c.nii.gz")
    assert [(len(case.images), bool(case.label)) for case in open_dataset(folder).cases] == [(1, 1), (1, 0), (0, 1)]


def test_labelled_cases_left_off_the_list_are_reported_and_unused(folder):
    describe(folder, training=entries("a"))
    (folder / "imagesTr/unlabelled.nii.gz").touch()
    assert open_dataset(folder).cases == cases(folder, "a")
    assert "will not be used: b. " in open_dataset(folder).doubts[0]


def test_lists_of_validation_and_test_cases_are_splits(folder):
    describe(folder, training=entries("a"), validation=entries("b"), test=entries("c"))
    dataset = open_dataset(folder)
    assert [(split, case.name) for split, case in dataset.by_split] == [
        ("train", "a"),
        ("validation", "b"),
        ("test", "c"),
    ]
    assert not dataset.doubts


def test_a_case_that_is_listed_twice_is_a_fault(folder):
    describe(folder, training=entries("aba"))
    assert "a occurs more than once" in open_dataset(folder).faults[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training": [*entries("a"), {"image": "b.nii"}]}, 'entry 2 of "training"'),
        ({"training": "imagesTr"}, "not a list"),
        ({"labels": {"air": "none"}}, '"labels" is'),
        ({"labels": {"1": "liver", "01": "spleen"}}, "each number one name"),
        ({"Labels": {"1": "liver"}}, "occurs twice"),
        ({"modality": "CT"}, 'Write it like {"0": "CT"}'),
        ({"modality": {"1": "CT"}}, "from 0"),
    ],
)
def test_mistakes_in_the_description_are_pointed_out(folder, changes, message):
    describe(folder, **changes)
    with pytest.raises(ValueError, match=f"dataset.json.*{message}"):
        open_dataset(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{\n"a": 1,}', "line 2"), (b"[]", "one JSON object"), (b'{"\xe9": 1}', "UTF-8")],
)
def test_unreadable_description_is_named(folder, content, message):
    (folder / "dataset.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"dataset.json .*{message}"):
        open_dataset(folder)


def test_wrong_folder_is_told_the_layout(folder):
    with pytest.raises(FileNotFoundError, match="not laid out as a data set"):
        open_dataset(folder / "imagesTr")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        open_dataset(folder / "absent")
