from pathlib import Path

import pytest
from empty_files import cases_to_predict, touch

from densefield.datasets import layouts
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.inputs import InputSpec
from densefield.datasets.layouts import open_dataset
from densefield.datasets.layouts.base import Layout
from densefield.datasets.references import pair_files


def names(cases):
    return [case.name for case in cases]


@pytest.fixture
def pets(tmp_path):
    folder = tmp_path / "pets"
    for name in ("Bengal_1", "Bengal_2", "pug_1", "pug_2", "unlisted"):
        touch(folder / "images", f"{name}.jpg", f"{name}.mat")
        touch(folder / "annotations/trimaps", f"{name}.png", f"._{name}.png")
    (folder / "annotations/trainval.txt").write_text("pug_1 2 2 1\nBengal_1 1 1 1\n")
    (folder / "annotations/test.txt").write_text("Bengal_2 1 1 1\npug_2 2 2 1\n")
    return folder


@pytest.mark.parametrize(("images", "labels"), [("images", "labels"), ("Images", "MASKS")])
def test_side_by_side_folders_are_paired_across_suffixes(tmp_path, images, labels):
    touch(tmp_path, f"{images}/a.1.jpg", f"{images}/Thumbs.db", f"{labels}/a.1.png")
    cases = (Case("a.1", (tmp_path / images / "a.1.jpg",), tmp_path / labels / "a.1.png"),)
    assert open_dataset(tmp_path) == Dataset(cases, (), {})
    (tmp_path / "dataset.json").write_text('{"modality": {"0": "SEM"}, "labels": {"255": "grain"}}')
    assert open_dataset(tmp_path) == Dataset(cases, ("SEM",), {255: "grain"})


@pytest.mark.parametrize(("first", "second"), [("labels", "masks"), ("1st_manual", "mask")])
def test_two_folders_of_labels_are_not_chosen_between(tmp_path, first, second):
    touch(tmp_path, *(f"{folder}/{name}.png" for folder in ("images", first, second) for name in "ab"))
    dataset = open_dataset(tmp_path)
    assert not dataset.has_pairs
    assert "name it with --label-file" in dataset.label_home
    assert open_dataset(tmp_path, label_file=first).cases[0].label == tmp_path / first / "a.png"


@pytest.mark.parametrize("pattern", ["{kind}/{split}/{name}.png", "{split}/{kind}/{name}.png"])
def test_folders_named_for_splits_are_splits_and_not_stacks(tmp_path, pattern):
    splits = {"a1": "train", "a2": "train", "b1": "Val", "b2": "Val", "c1": "test"}
    for kind in ("images", "masks"):
        touch(tmp_path, *(pattern.format(kind=kind, split=split, name=name) for name, split in splits.items()))
    dataset = open_dataset(tmp_path)
    assert [(case.name, case.is_validation) for case in dataset.cases] == [("a1", 0), ("a2", 0), ("b1", 1), ("b2", 1)]
    assert names(dataset.test_cases) == ["c1"]
    assert all(case.images and case.label for case in dataset.every_case)


def test_pets_train_on_trainval_alone(pets):
    dataset = open_dataset(pets)
    assert names(dataset.cases) == ["Bengal_1", "pug_1"]
    assert dataset.cases[1] == Case("pug_1", (pets / "images/pug_1.jpg",), pets / "annotations/trimaps/pug_1.png")
    assert dataset.label_names == {1: "pet", 2: "background", 3: "border"}
    (pets / "annotations/trainval.txt").unlink()
    assert open_dataset(pets).cases == ()


@pytest.mark.parametrize(
    "content",
    [
        b"#Image CLASS-ID SPECIES\n# ID: 1:37\nBengal_2 1 1\npug_2 2 2\n",
        b"\xef\xbb\xbfBengal_2\r\n\r\n  pug_2\t2\t2",
        b"Bengal_2.jpg\rimages\\pug_2.PNG\rBengal_2\r",
        b'"Bengal_2",1\n,,\npug_2;2\n',
    ],
    ids=["comments", "windows", "file names", "spreadsheet"],
)
def test_a_list_is_read_however_it_was_saved(pets, content):
    (pets / "mine.TXT").write_bytes(content)
    assert names(cases_to_predict([pets / "mine.TXT"], InputSpec())) == ["Bengal_2", "pug_2"]


def test_a_list_in_the_working_folder_finds_its_data_set(pets, monkeypatch):
    monkeypatch.chdir(pets / "annotations")
    assert (
        cases_to_predict([Path("test.txt")], InputSpec())[0].images[0].resolve()
        == (pets / "images/Bengal_2.jpg").resolve()
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("annotations/a.txt", b"# nothing\n", "names no case"),
        ("annotations/a.txt", "pug_1".encode("utf-16"), "Save it as UTF-8"),
        ("../a.txt", b"pug_1", "lies in no data set"),
    ],
)
def test_mistakes_in_a_list_are_pointed_out(pets, name, content, message):
    (pets / name).write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        cases_to_predict([(pets / name).resolve()], InputSpec())


def test_a_list_needs_a_prediction_for_each_of_its_cases_and_for_no_other(pets, tmp_path):
    predicted = touch(tmp_path / "predicted", "pug_1.png", "pug_2.tif")
    with pytest.raises(ValueError, match=r"no partner in .*predicted: Bengal_2"):
        pair_files(predicted, pets / "annotations/test.txt")
    assert pair_files(touch(predicted, "Bengal_2.png"), pets / "annotations/test.txt")[0] == [
        ("Bengal_2", predicted / "Bengal_2.png", pets / "annotations/trimaps/Bengal_2.png"),
        ("pug_2", predicted / "pug_2.tif", pets / "annotations/trimaps/pug_2.png"),
    ]


@pytest.mark.parametrize("part", [".", "annotations"])
def test_the_data_sets_folder_stands_for_its_test_cases(pets, tmp_path, part):
    assert names(cases_to_predict([pets / part], InputSpec())) == ["Bengal_2", "pug_2"]
    assert names(cases_to_predict([pets / part], InputSpec(), split="train")) == ["Bengal_1", "pug_1"]
    assert len(pair_files(touch(tmp_path / "predicted", "pug_2.png", "Bengal_2.png"), pets / part)[0]) == 2
    with pytest.raises(ValueError, match="no validation cases"):
        cases_to_predict([pets / part], InputSpec(), split="validation")


def test_scoring_some_cases_against_every_trimap_is_answered_with_the_test_list(pets, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)no partner.*such as .*pets.annotations.test\.txt"):
        pair_files(touch(tmp_path / "predicted", "pug_2.png"), pets / "annotations/trimaps")


def test_real_pets_keep_their_test_cases_out_of_training(real_data):
    training = names(open_dataset(real_data / "pets").cases)
    test = names(cases_to_predict([real_data / "pets/annotations/test.txt"], InputSpec()))
    assert (len(training), len(test), len({*training, *test})) == (1184, 444, 1184 + 444)


def test_splits_that_each_count_from_one_cannot_be_mistaken_for_each_other(tmp_path):
    data = touch(tmp_path / "data", *(f"{top}{kind}/1.png" for top in ("", "test/") for kind in ("image", "mask")))
    assert names(open_dataset(data).every_case) == ["train_1", "test_1"]
    with pytest.raises(ValueError, match="no partner"):
        pair_files(touch(tmp_path / "predicted", "1.png"), data)
    assert pair_files(tmp_path / "predicted", data, split="test")[0][0][2] == data / "test/mask/1.png"
    assert len(pair_files(touch(tmp_path / "prefixed", "test_1.png"), data / "test/mask")[0]) == 1
    with pytest.raises(ValueError, match="no partner"):
        pair_files(tmp_path / "prefixed", data, split="train")


def test_a_layout_that_is_added_to_the_list_serves_every_command(tmp_path, monkeypatch):
    def open_scans(source):
        scans = sorted((source.path / "raw").iterdir(), reverse=True)
        return Dataset(tuple(Case(scan.stem, (scan,), source.path / "truth" / scan.name) for scan in scans))

    layout = Layout("a folder with raw/ and truth/", lambda source: (source.path / "raw").is_dir(), open_scans)
    monkeypatch.setattr(layouts, "LAYOUTS", [layout, *layouts.LAYOUTS])
    data = touch(tmp_path / "data", "raw/a.png", "raw/b.png", "truth/a.png", "truth/b.png")
    assert names(open_dataset(data).cases) == ["a", "b"]
    assert names(cases_to_predict([data], InputSpec())) == ["a", "b"]
    assert len(pair_files(touch(tmp_path / "predicted", "a.png", "b.png"), data)[0]) == 2
    with pytest.raises(FileNotFoundError, match="A data set is a folder with raw/ and truth/; or a table"):
        open_dataset(tmp_path / "predicted")
