import pytest

from densefield.datasets import Case, find_cases, pair_files


def touch(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).touch()
    return folder


def test_folders_give_their_visible_images_and_files_give_themselves(tmp_path):
    scans = touch(tmp_path / "scans", "b.nii", "a.NII.GZ", "._a.nii.gz", "notes.txt", "a.png", "overview.JPG")
    single = touch(tmp_path, "c.nii") / "c.nii"
    assert find_cases([single, scans]) == [
        Case("c", (single,)),
        Case("a", (scans / "a.NII.GZ",)),
        Case("b", (scans / "b.nii",)),
    ]


def test_folder_without_images_points_to_its_subfolders(tmp_path):
    touch(tmp_path / "imagesTs", "a.nii")
    with pytest.raises(FileNotFoundError, match=r"no image files.*imagesTs"):
        find_cases([tmp_path])


def test_inputs_that_are_not_images_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.nii does not exist"):
        find_cases([tmp_path / "a.nii"])
    with pytest.raises(ValueError, match=r"a\.doc is not an image"):
        find_cases([touch(tmp_path, "a.doc") / "a.doc"])
    with pytest.raises(ValueError, match="no input"):
        find_cases([])


def test_two_inputs_cannot_share_a_case_name(tmp_path):
    with pytest.raises(ValueError, match=r"one.a\.nii and .*two.a\.nii\.gz"):
        find_cases([touch(tmp_path / "one", "a.nii"), touch(tmp_path / "two", "a.nii.gz")])


def test_folders_pair_by_case_name_whatever_the_suffix(tmp_path):
    ours, theirs = (
        touch(tmp_path / "ours", "a.nii", "a-1.nii"),
        touch(tmp_path / "theirs", "a.nii.gz", "a-1.nii"),
    )
    assert pair_files(ours, theirs) == [
        ("a", ours / "a.nii", theirs / "a.nii.gz"),
        ("a-1", ours / "a-1.nii", theirs / "a-1.nii"),
    ]


def test_files_without_a_partner_are_named_on_both_sides(tmp_path):
    ours, theirs = touch(tmp_path / "ours", "a.nii", "b.nii"), touch(tmp_path / "theirs", "a.nii", "c.nii")
    with pytest.raises(ValueError, match=r"theirs: b\.nii\n.*ours: c\.nii\n"):
        pair_files(ours, theirs)


def test_a_file_pairs_with_any_file_but_not_with_a_folder(tmp_path):
    touch(tmp_path, "guess.nii", "a.nii")
    guess, truth = tmp_path / "guess.nii", tmp_path / "a.nii"
    assert pair_files(guess, truth) == [("a", guess, truth)]
    with pytest.raises(ValueError, match="two folders or two files"):
        pair_files(guess, tmp_path)
