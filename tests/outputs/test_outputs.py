import os
from pathlib import Path

import pytest

from densefield.outputs.checks import check_outputs


@pytest.fixture
def scan(tmp_path):
    path = tmp_path / "scans" / "a.nii"
    path.parent.mkdir()
    path.write_text("voxels")
    return path


def test_new_outputs_pass_and_nothing_is_created(scan, tmp_path):
    check_outputs([tmp_path / "new" / "deep" / "a.nii"], inputs=[scan], overwrite=False)
    assert not (tmp_path / "new").exists()


def test_an_existing_output_needs_overwrite(scan):
    with pytest.raises(FileExistsError, match=r"a\.nii already exists.*--overwrite"):
        check_outputs(iter([scan]), inputs=[], overwrite=False)
    check_outputs([scan], inputs=[], overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("alias", ["scans/a.nii", "new/../scans/a.nii", "linked/a.nii", "symbolic.nii", "hard.nii"])
def test_an_input_is_never_replaced_under_any_name(scan, tmp_path, monkeypatch, alias, overwrite):
    monkeypatch.chdir(tmp_path)
    Path("linked").symlink_to(scan.parent)
    Path("symbolic.nii").symlink_to(scan)
    Path("hard.nii").hardlink_to(scan)
    with pytest.raises(ValueError, match="would destroy the input"):
        check_outputs([Path(alias)], inputs=iter([scan]), overwrite=overwrite)


@pytest.mark.parametrize("below", ["out.csv", "deeper/out.csv"])
def test_a_file_cannot_be_the_output_folder(scan, below):
    with pytest.raises(FileExistsError, match=r"a\.nii is a file"):
        check_outputs([scan / below], inputs=[], overwrite=True)


def test_a_folder_cannot_be_an_output_file(scan):
    with pytest.raises(FileExistsError, match="scans is a folder"):
        check_outputs([scan.parent], inputs=[], overwrite=True)


def test_two_results_cannot_share_a_name(tmp_path):
    with pytest.raises(ValueError, match="Two results"):
        check_outputs([tmp_path / "a.nii", tmp_path / "a.nii"], inputs=[], overwrite=True)


def test_a_read_only_folder_is_refused(tmp_path):
    locked = tmp_path / "locked"
    locked.mkdir(mode=0o500)
    if os.access(locked, os.W_OK):
        pytest.skip("this user may write anywhere")
    with pytest.raises(ValueError, match="locked is not writable"):
        check_outputs([locked / "new" / "a.nii"], inputs=[], overwrite=False)
