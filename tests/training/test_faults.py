"""A disk that fills, and a process that dies, at each moment when a file is being written."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from result_folders import results_in
from safetensors.torch import load_file, save_file
from small_scans import BRIEFLY, pictures

import densefield
from densefield.images.labels import read_labels
from densefield.training.checkpoint import read_checkpoint


def visible(folder):
    return [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")]


def test_a_kill_between_any_two_writes_leaves_a_run_that_loads_and_resumes(tmp_path, monkeypatch):
    """A file changes under its name only by a rename, so a copy before each is all that a kill can leave."""
    data, run, copies, rename = pictures(tmp_path / "data"), tmp_path / "run", [], Path.replace

    def copy_then_rename(path, target):
        copies.append(shutil.copytree(run, tmp_path / f"killed{len(copies)}"))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_rename)
        densefield.train(data, run, steps=2, **BRIEFLY)
    assert len(copies) > len(visible(run)) > 4
    assert visible(copies[0]) == []
    for copy in copies[1:8]:
        read_checkpoint(copy)
        densefield.train(data, copy, resume=True, progress=False)
        assert (copy / "weights.safetensors").read_bytes() == (run / "weights.safetensors").read_bytes()


def fill_disk(monkeypatch, after):
    """From the flush of file number `after` on, half of each file reaches the disk."""
    flushes, flush = iter(range(after)), os.fsync

    def failing(descriptor):
        if next(flushes, None) is None:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", failing)


@pytest.mark.parametrize("after", [0, 1, 2])
def test_a_full_disk_keeps_the_last_checkpoint_and_model(trained_run, phantom, tmp_path, monkeypatch, after):
    run = shutil.copytree(trained_run, tmp_path / "run")
    fill_disk(monkeypatch, after)
    with pytest.raises(OSError, match=r"cannot write .*run.[a-z]+\.\w+: No space left"):
        densefield.train(phantom, run, resume=True, steps=161, progress=False)
    assert read_checkpoint(run)[0].progress.step >= 160
    densefield.load(run)
    # The page of the finished run goes as soon as its model may change.
    assert {path.name for path in run.iterdir()} | {"report.html"} == {path.name for path in trained_run.iterdir()}


def test_a_full_disk_leaves_only_whole_predictions(trained_run, phantom, tmp_path, monkeypatch):
    fill_disk(monkeypatch, after=1)
    with pytest.raises(ValueError, match=r"(?s)1 of 2 scans failed.*No space left"):
        densefield.predict(trained_run, phantom, out=tmp_path, progress=False)
    assert [read_labels(path).data.shape for path in results_in(tmp_path)] == [(1, 16, 24, 24)]


def test_a_header_beyond_memory_is_refused(phantom, monkeypatch):
    monkeypatch.setattr("densefield.images.guards.memory_limit", lambda: 10_000)
    with pytest.raises(ValueError, match=r"claims 9,216 voxels.* of memory"):
        densefield.read_image(min((phantom / "imagesTr").iterdir()))


@pytest.mark.parametrize("name", ["weights.safetensors", "checkpoint.safetensors"])
def test_numbers_that_changed_on_the_disk_are_noticed(trained_run, tmp_path, name):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:-2000] + bytes(2000))
    with pytest.raises(ValueError, match=f"{name}.* checksum"):
        densefield.load(run) if name.startswith("weights") else read_checkpoint(run)


@pytest.mark.parametrize(
    ("change", "message"), [(lambda t: t * float("nan"), "NaN"), (lambda t: t[:1], "from one run")]
)
def test_weights_of_another_program_are_checked_too(trained_run, tmp_path, change, message):
    run = shutil.copytree(trained_run, tmp_path / "run")
    weights = load_file(run / "weights.safetensors")
    save_file(weights | {"network.head.0.bias": change(weights["network.head.0.bias"])}, run / "weights.safetensors")
    with pytest.raises(ValueError, match=message):
        densefield.load(run)
