import errno
import os
from pathlib import Path

import pytest

from densefield.images.atomic import atomic_write, write_together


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


@pytest.mark.parametrize("names_the_file", [False, True])
def test_a_full_disk_is_reported_under_the_real_name(tmp_path, names_the_file):
    path = tmp_path / "a.json"
    with pytest.raises(OSError, match="Free some space") as caught, atomic_write(path) as temporary:
        raise OSError(errno.ENOSPC, "full", *[str(temporary)] * names_the_file)
    assert str(caught.value).startswith(f"cannot write {path}: {os.strerror(errno.ENOSPC)}.")
    assert caught.value.errno == errno.ENOSPC


def test_an_error_about_another_file_is_left_alone(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"^\[Errno 2\].*absent"), atomic_write(tmp_path / "a.json"):
        (tmp_path / "absent").read_text()


def test_a_header_is_never_seen_beside_other_voxels_than_its_own(tmp_path, monkeypatch):
    paths = [tmp_path / "a.hdr", tmp_path / "a.img"]
    for path in paths:
        path.write_text("old")
    seen, rename = [], Path.replace

    def look():
        seen.append([path.read_text() if path.exists() else None for path in paths])

    def write(temporary):
        temporary.write_text("new")
        look()

    monkeypatch.setattr(Path, "replace", lambda source, target: (look(), rename(source, target)))
    write_together(dict.fromkeys(paths, write))
    look()
    assert seen == [["old", "old"], ["old", "old"], [None, "old"], [None, "new"], ["new", "new"]]
    assert sorted(tmp_path.iterdir()) == paths


def test_a_name_of_the_greatest_length_can_be_written(tmp_path):
    path = tmp_path / ("a" * 251 + ".txt")
    with atomic_write(path) as temporary:
        temporary.write_text("whole")
    assert path.read_text() == "whole"
