import pytest
from empty_files import cases_to_predict, touch

from densefield.datasets.cases import Case
from densefield.datasets.inputs import InputSpec
from densefield.datasets.references import pair_files


def test_folders_give_their_visible_images_and_files_give_themselves(tmp_path):
    scans = touch(tmp_path / "scans", "b.nii", "a.NII.GZ", "._a.nii.gz", "notes.txt", "a.png", "overview.JPG")
    single = touch(tmp_path, "c.nii") / "c.nii"
    assert cases_to_predict([single, scans], InputSpec()) == [
        Case("a", (scans / "a.NII.GZ",)),
        Case("b", (scans / "b.nii",)),
        Case("c", (single,)),
    ]


def test_folder_without_images_points_to_its_subfolders(tmp_path):
    touch(tmp_path / "scans", "a.nii")
    with pytest.raises(FileNotFoundError, match=r"no image files.*scans"):
        pair_files(tmp_path, tmp_path / "scans")


def test_inputs_that_are_not_images_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.nii does not exist"):
        cases_to_predict([tmp_path / "a.nii"], InputSpec())
    with pytest.raises(ValueError, match=r"a\.doc is not an image"):
        cases_to_predict([touch(tmp_path, "a.doc") / "a.doc"], InputSpec())
    with pytest.raises(ValueError, match="no input"):
        cases_to_predict([], InputSpec())


def test_two_inputs_cannot_share_a_case_name(tmp_path):
    with pytest.raises(ValueError, match=r"one.a\.nii and .*two.a\.nii\.gz"):
        cases_to_predict([touch(tmp_path / "one", "a.nii"), touch(tmp_path / "two", "a.nii.gz")], InputSpec())


def test_folders_pair_by_case_name_whatever_the_suffix(tmp_path):
    ours, theirs = (
        touch(tmp_path / "ours", "a.nii", "a-1.nii"),
        touch(tmp_path / "theirs", "a.nii.gz", "a-1.nii"),
    )
    assert pair_files(ours, theirs)[0] == [
        ("a", ours / "a.nii", theirs / "a.nii.gz"),
        ("a-1", ours / "a-1.nii", theirs / "a-1.nii"),
    ]


def test_files_without_a_partner_are_named_on_both_sides(tmp_path):
    ours, theirs = touch(tmp_path / "ours", "a.nii", "b.nii"), touch(tmp_path / "theirs", "a.nii", "c.nii")
    with pytest.raises(ValueError, match=r"theirs: b\n.*ours: c\n"):
        pair_files(ours, theirs)


def test_a_file_pairs_with_any_file_but_not_with_a_folder(tmp_path):
    touch(tmp_path, "guess.nii", "a.nii")
    guess, truth = tmp_path / "guess.nii", tmp_path / "a.nii"
    assert pair_files(guess, truth)[0] == [("a", guess, truth)]
    with pytest.raises(ValueError, match="two folders or two files"):
        pair_files(guess, tmp_path)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("a", "a_mask"), ("volume-1", "segmentation-1"), ("img007", "MASK007"), ("é", "e\u0301")]
)
def test_names_that_differ_only_in_saying_what_the_file_is_are_partners(tmp_path, ours, theirs):
    guesses, truths = touch(tmp_path / "p", f"{ours}.nii", "x.nii"), touch(tmp_path / "r", f"{theirs}.nii", "x.nii")
    assert (guesses / f"{ours}.nii", truths / f"{theirs}.nii") in [pair[1:] for pair in pair_files(guesses, truths)[0]]


def test_a_partner_is_not_guessed_among_several(tmp_path):
    with pytest.raises(ValueError, match="a_mask, a_seg"):
        pair_files(touch(tmp_path / "p", "a.nii"), touch(tmp_path / "r", "a_mask.nii", "a_seg.nii"))
