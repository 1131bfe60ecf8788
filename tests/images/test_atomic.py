import pytest

from densefield.images import atomic_write


def test_file_appears_only_when_the_block_ends(tmp_path):
    path = tmp_path / "a.nii.gz"
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert not path.exists()
        assert temporary.parent == tmp_path
        assert temporary.name.startswith(".")
        assert temporary.suffixes == path.suffixes
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "new"


def test_interruption_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "a.json"
    path.write_text("old")

    def interrupted_write():
        with atomic_write(path) as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_write()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_permissions_are_those_of_an_ordinary_file(tmp_path):
    (tmp_path / "ordinary").touch()
    with atomic_write(tmp_path / "atomic") as temporary:
        temporary.touch()
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_missing_folder_is_reported_under_the_real_name(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.a\.json: there is no folder"):
        atomic_write(tmp_path / "absent" / "a.json").__enter__()
