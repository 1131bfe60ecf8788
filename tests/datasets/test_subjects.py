import pytest
from empty_files import cases_to_predict, files_of, touch

from densefield.datasets.inputs import InputSpec
from densefield.datasets.layouts import open_dataset
from densefield.datasets.references import pair_files

NEEDS = InputSpec(channel_names=("T1", "FLAIR"), channel_files="named")


def subjects(folder, *patterns, names=("s1", "s 2", "患者.3")):
    return touch(folder, *(f"{name}/{pattern.format(name)}" for name in names for pattern in patterns))


@pytest.mark.parametrize(
    ("patterns", "channels"),
    [
        (["FLAIR.nii.gz", "T1.NII", "lesion.nii.gz"], ("FLAIR", "T1")),
        (["{}_flair.nii", "{}_t1.nii", "{}-seg.nii"], ("flair", "t1")),
        (["pre/FLAIR.nii", "wmh.nii"], ("pre/FLAIR",)),
        (["{}.nrrd", "{}.seg.nrrd"], ("image",)),
        (["ct.hdr", "GT.hdr"], ("ct",)),
    ],
)
def test_the_label_map_is_known_by_its_name_and_the_rest_are_channels(tmp_path, patterns, channels):
    subjects(tmp_path, *patterns, "._FLAIR.nii.gz", ".DS_Store", "notes.txt", "ct.img" if "ct.hdr" in patterns else "x")
    touch(tmp_path, "__MACOSX/s1/seg.nii", "run/curves.png", "run/checkpoint.safetensors", "overview.png")
    dataset = open_dataset(tmp_path)
    assert dataset.channel_names == channels
    assert files_of(dataset.cases) == {
        name: [pattern.format(name).split("/")[-1] for pattern in patterns] for name in ("s1", "s 2", "患者.3")
    }


def test_a_second_label_map_is_never_a_channel_and_one_must_be_named(tmp_path):
    subjects(tmp_path, "T1.nii", "tumour.nii", "liver_mask.nii", "brain_mask.nii")
    assert not any(case.label for case in open_dataset(tmp_path).cases)
    for spelling in ("tumour", "Tumour.nii"):
        dataset = open_dataset(tmp_path, label_file=spelling)
        assert files_of(dataset.cases)["s1"] == ["T1.nii", "tumour.nii", "brain_mask.nii"]
        assert dataset.left_out == ("liver_mask",)
    with pytest.raises(ValueError, match="has brain_mask, liver_mask, t1, tumour"):
        open_dataset(tmp_path, label_file="kidney")


def test_a_missing_channel_is_expected_and_a_stray_file_is_not(tmp_path):
    touch(subjects(tmp_path, "FLAIR.nii", "T1.nii", "seg.nii"), "s1/old.nii")
    (tmp_path / "s1/FLAIR.nii").unlink()
    dataset = open_dataset(tmp_path)
    assert files_of(dataset.cases)["s1"] == ["FLAIR", "T1.nii", "seg.nii"]
    assert dataset.left_out == ("old",)
    assert open_dataset(tmp_path, channels=["t1"]).channel_names == ("T1",)


def test_prediction_takes_channels_by_name_from_a_data_set_a_subject_or_its_files(tmp_path):
    subjects(tmp_path, "FLAIR.nii", "T1.nii", "T2.nii", "seg.nii")
    with pytest.warns(UserWarning, match="one subject, so these are not used: T2"):
        assert files_of(cases_to_predict([tmp_path / "s1"], NEEDS)) == {"s1": ["T1.nii", "FLAIR.nii"]}
    for inputs in ([tmp_path], [tmp_path / "s1/FLAIR.nii", tmp_path / "s1/T1.nii"]):
        assert files_of(cases_to_predict(inputs, NEEDS))["s1"] == ["T1.nii", "FLAIR.nii"]


def test_a_folder_with_none_of_the_channels_is_named(tmp_path):
    touch(subjects(tmp_path, "FLAIR.nii", "T1.nii", "seg.nii"), "s4/mprage.nii", "s4/manual.nii")
    assert all(case.label for case in open_dataset(tmp_path).cases)
    with pytest.warns(UserWarning, match=r"left out: .*s4"):
        assert len(cases_to_predict([tmp_path], NEEDS)) == 3


def test_channels_of_other_names_are_not_matched_by_position(tmp_path):
    subjects(tmp_path, "a.nii", "b.nii")
    with pytest.raises(ValueError, match=r"takes the channels T1, FLAIR, but .* has a, b.*--channels"):
        cases_to_predict([tmp_path], NEEDS)
    assert files_of(cases_to_predict([tmp_path], NEEDS, channels=["b", "a"]))["s1"] == ["b.nii", "a.nii"]


def test_scoring_names_the_cases_with_no_partner_on_both_sides(tmp_path):
    data = subjects(tmp_path / "data", "T1.nii", "seg.nii", names=("a", "b"))
    with pytest.raises(ValueError, match=r"data: c\n.*predicted: b\n"):
        pair_files(touch(tmp_path / "predicted", "a.nii", "c.nii"), data)
    (tmp_path / "predicted/c.nii").rename(tmp_path / "predicted/b.nii")
    assert pair_files(tmp_path / "predicted", data)[0][1] == ("b", tmp_path / "predicted/b.nii", data / "b/seg.nii")


def test_a_number_that_is_also_the_subjects_name_stays_in_a_shared_role(tmp_path):
    subjects(tmp_path, "echo_1.nii", "echo_2.nii", "seg.nii", names=("1", "2", "3"))
    assert open_dataset(tmp_path).channel_names == ("echo_1", "echo_2")


def test_subjects_may_lie_in_folders_for_their_splits_but_not_in_two(tmp_path):
    for split, names in (("train", ("a", "b")), ("test", ("c",))):
        subjects(tmp_path / split, "T1.nii", "seg.nii", names=names)
    assert [(split, case.name) for split, case in open_dataset(tmp_path).by_split] == [
        ("train", "a"),
        ("train", "b"),
        ("test", "c"),
    ]
    subjects(tmp_path / "test", "T1.nii", "seg.nii", names=("a",))
    assert "a occurs more than once" in open_dataset(tmp_path).faults[0]


def test_groups_of_subjects_are_not_taken_for_subjects(tmp_path):
    for grade in ("HGG", "LGG"):
        subjects(tmp_path / grade, "{}_t1.nii", "{}_seg.nii", names=(f"B_{grade}1", f"B_{grade}2"))
    assert files_of(open_dataset(tmp_path).cases)["B_LGG2_t1"] == ["B_LGG2_t1.nii", "B_LGG2_seg.nii"]
    for path in tmp_path.rglob("*_seg.nii"):
        path.unlink()
    with pytest.raises(ValueError, match="no name in common"):
        open_dataset(tmp_path)


def test_scans_named_after_the_one_channel_are_not_one_subject(tmp_path):
    touch(tmp_path, "ct.nii", "ct_2.nii")
    assert len(cases_to_predict([tmp_path], InputSpec(channel_names=("ct",), channel_files="named"))) == 2


@pytest.mark.parametrize("split", [".", "test"])
def test_a_subject_behind_a_broken_link_is_a_case_that_will_fail(tmp_path, split):
    subjects(tmp_path / split, "FLAIR.nii", "T1.nii")
    (tmp_path / split / "s4").symlink_to(tmp_path / "unmounted")
    assert files_of(cases_to_predict([tmp_path], NEEDS))["s4"] == ["T1", "FLAIR"]


def test_files_may_bear_the_subjects_number(tmp_path):
    touch(tmp_path, *(f"case_{n}/{kind}_{n}.nii" for n in (1, 2) for kind in ("img", "seg")))
    assert files_of(open_dataset(tmp_path).cases)["case_2"] == ["img_2.nii", "seg_2.nii"]
