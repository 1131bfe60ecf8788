"""Layouts are recognised by file names alone, so these files are empty."""

from pathlib import Path

import pytest

from densefield.datasets import Case, Dataset, find_cases, open_dataset, pair_files


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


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


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["images/a.png"], "has images/ but no labels/ or masks/"),
        (["Masks/a.png"], "has Masks/ but no images/"),
        (["images/a.png", "labels/a.png", "masks/a.png"], "both labels/ and masks/"),
        (["labels/a.png", "images/a.png", *(f"images/b{n:02}.png" for n in range(12))], r"b09\.png and 2 more"),
    ],
)
def test_incomplete_or_ambiguous_folders_are_explained(tmp_path, files, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        open_dataset(touch(tmp_path, *files))


def test_pets_train_on_trainval_alone(pets):
    dataset = open_dataset(pets)
    assert names(dataset.cases) == ["Bengal_1", "pug_1"]
    assert dataset.cases[1] == Case("pug_1", (pets / "images/pug_1.jpg",), pets / "annotations/trimaps/pug_1.png")
    assert dataset.label_names == {1: "pet", 2: "background", 3: "border"}
    (pets / "annotations/trainval.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"no annotations.trainval\.txt"):
        open_dataset(pets)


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
    assert names(find_cases([pets / "mine.TXT"])) == ["Bengal_2", "pug_2"]


def test_a_list_in_the_working_folder_finds_its_data_set(pets, monkeypatch):
    monkeypatch.chdir(pets / "annotations")
    assert find_cases([Path("test.txt")])[0].images[0].resolve() == (pets / "images/Bengal_2.jpg").resolve()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("annotations/a.txt", b"pug_1\npug_9\n", r"images has no file for 1 of the 2 cases in .*a\.txt: pug_9\."),
        ("annotations/a.txt", b"# nothing\n", "names no case"),
        ("annotations/a.txt", "pug_1".encode("utf-16"), "Save it as UTF-8"),
        ("../a.txt", b"pug_1", "lies in no data set"),
    ],
)
def test_mistakes_in_a_list_are_pointed_out(pets, name, content, message):
    (pets / name).write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        find_cases([(pets / name).resolve()])


def test_a_list_needs_a_prediction_for_each_of_its_cases_and_for_no_other(pets, tmp_path):
    predicted = touch(tmp_path / "predicted", "pug_1.png", "pug_2.tif")
    with pytest.raises(FileNotFoundError, match=r"predicted has no file for 1 .*: Bengal_2\."):
        pair_files(predicted, pets / "annotations/test.txt")
    assert pair_files(touch(predicted, "Bengal_2.png"), pets / "annotations/test.txt") == [
        ("Bengal_2", predicted / "Bengal_2.png", pets / "annotations/trimaps/Bengal_2.png"),
        ("pug_2", predicted / "pug_2.tif", pets / "annotations/trimaps/pug_2.png"),
    ]


@pytest.mark.parametrize("part", [".", "annotations"])
def test_the_data_sets_folder_is_answered_with_its_test_list(pets, tmp_path, part):
    with pytest.raises(ValueError, match=r"such as .*pets.annotations.test\.txt"):
        find_cases([pets / part])
    with pytest.raises(ValueError, match=r"such as .*pets.annotations.test\.txt"):
        pair_files(touch(tmp_path / "predicted", "pug_2.png"), pets / part)


def test_scoring_some_cases_against_every_trimap_is_answered_with_the_test_list(pets, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)no partner.*such as .*pets.annotations.test\.txt"):
        pair_files(touch(tmp_path / "predicted", "pug_2.png"), pets / "annotations/trimaps")


def test_real_pets_keep_their_test_cases_out_of_training(real_data):
    training = names(open_dataset(real_data / "pets").cases)
    test = names(find_cases([real_data / "pets/annotations/test.txt"]))
    assert (len(training), len(test), len({*training, *test})) == (1184, 444, 1184 + 444)
