"""--overwrite replaces only what densefield wrote, and two commands never write the same result."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import densefield
from densefield.model.model import Model
from densefield.outputs.ledger import LEDGER_FILE, Ledger
from densefield.outputs.locks import claimed
from densefield.prediction.predict import Predictor

QUIET = {"progress": False}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def predict(trained_run, phantom):
    return lambda out, scans=phantom / "imagesTs", **options: densefield.predict(
        trained_run, scans, out=out, **QUIET, **options
    )


@pytest.mark.parametrize("tile", [None, 16])
def test_manual_labels_are_not_overwritten(predict, phantom, tmp_path, tile):
    labels = shutil.copytree(phantom / "labelsTs", tmp_path / "labels")
    before = contents(labels)
    with pytest.raises(FileExistsError, match="may be your own work"):
        predict(labels, overwrite=True, tile=tile)
    assert contents(labels) == before


def test_refine_does_not_overwrite_them_either(speckled_phantom, phantom, tmp_path):
    labels = shutil.copytree(phantom / "labelsTr", tmp_path / "labels")
    before = contents(labels)
    with pytest.raises(FileExistsError, match="may be your own work"):
        densefield.refine_files(speckled_phantom, out=labels, overwrite=True, **QUIET)
    assert contents(labels) == before


@pytest.mark.parametrize("options", [{}, {"format": "zarr", "tile": 16}, {"format": "mhd"}], ids=str)
def test_own_results_are_replaced_in_a_copied_folder_until_one_is_corrected(predict, tmp_path, options):
    predict(tmp_path / "first", probabilities=True, **options)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    first, _ = predict(copy, overwrite=True, crf=False, **options)
    assert not list((copy / "probabilities").iterdir())

    corrected = densefield.read_image(first)
    corrected.data[0, 0, 0, 0] = 2
    densefield.write_image(first, corrected, overwrite=True)
    with pytest.raises(FileExistsError, match=first.name.partition(".")[0]):
        predict(copy, overwrite=True, **options)
    np.testing.assert_array_equal(densefield.read_image(first).data, corrected.data)


def test_a_file_that_is_named_itself_is_replaced_and_gets_no_ledger(predict, phantom, tmp_path):
    (tmp_path / "mask.nii.gz").write_text("older")
    predict(tmp_path / "mask.nii.gz", min((phantom / "imagesTs").iterdir()), overwrite=True)
    assert densefield.read_image(tmp_path / "mask.nii.gz").data.any()
    assert [path.name for path in tmp_path.iterdir()] == ["mask.nii.gz"]


JOBS = {
    "cases.csv": lambda data, out: densefield.check(data, out=out, overwrite=True, **QUIET),
    "metrics.csv": lambda data, out: densefield.evaluate(data / "labelsTs", data, out=out, overwrite=True, **QUIET),
    "history.csv": lambda data, out: densefield.train(data, out, steps=1, filters=4, overwrite=True, **QUIET),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_users_table_is_kept_and_the_jobs_own_is_replaced(phantom, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=f"{name}.*your own work"):
        JOBS[name](phantom, tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}
    (tmp_path / name).unlink()
    JOBS[name](phantom, tmp_path)
    first = (tmp_path / name).stat().st_ino, (tmp_path / name).stat().st_mtime_ns
    JOBS[name](phantom, tmp_path)
    assert ((tmp_path / name).stat().st_ino, (tmp_path / name).stat().st_mtime_ns) != first


def test_the_demo_keeps_a_users_data_set(command, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "dataset.json").write_text("mine")
    with pytest.raises(SystemExit, match=r"dataset\.json.*your own work"):
        command("demo", "--out", tmp_path, "--overwrite")
    assert contents(tmp_path) == {tmp_path / "data" / "dataset.json": b"mine"}


def test_a_failed_write_does_not_make_a_later_file_ours(tmp_path):
    with pytest.raises(OSError, match="full"), Ledger(tmp_path).recording([tmp_path / "a"]):
        raise OSError("full")
    (tmp_path / "a").write_text("mine")
    assert tmp_path / "a" not in Ledger(tmp_path)


def test_a_line_that_was_cut_short_costs_no_other(tmp_path):
    for name in "ab":
        with Ledger(tmp_path).recording([tmp_path / name]):
            (tmp_path / name).write_text(name)
        with (tmp_path / LEDGER_FILE).open("a") as stream:
            stream.write('\n{"file": "c", "dig')
    assert [tmp_path / name in Ledger(tmp_path) for name in "abc"] == [True, True, False]


KILLED = """
import os, sys
from pathlib import Path
from densefield.outputs.ledger import Ledger
from densefield.outputs.locks import claimed
folder = Path(sys.argv[1])
with claimed(folder, ["a"]), Ledger(folder).recording([folder / "a"]):
    (folder / "a").write_text("result")
    os._exit(0)
"""


def test_a_killed_command_stops_nobody(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=True)
    assert tmp_path / "a" in Ledger(tmp_path)
    with claimed(tmp_path, ["a"]):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {"a", LEDGER_FILE}


def test_a_second_predict_may_write_other_results_but_not_the_same(predict, phantom, tmp_path, monkeypatch):
    first, second = sorted((phantom / "imagesTs").iterdir())

    def with_rivals(*arguments, segment=Model.predict, **options):
        monkeypatch.undo()
        with pytest.raises(FileExistsError, match="Another command is making"):
            predict(tmp_path, [second, first], overwrite=True)
        assert not (tmp_path / second.name).exists()
        predict(tmp_path, second)
        return segment(*arguments, **options)

    monkeypatch.setattr(Model, "predict", with_rivals)
    predict(tmp_path, first)
    assert len(predict(tmp_path, overwrite=True)) == 2


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")], ids=repr)
def test_a_scan_that_runs_out_of_memory_does_not_end_the_batch(predict, phantom, tmp_path, monkeypatch, error):
    def fail_on_the_first(self, runner, case, record, real=Predictor._predict_with):
        if first.name.startswith(case.name):
            raise error
        real(self, runner, case, record)

    first, second = sorted((phantom / "imagesTs").iterdir())
    monkeypatch.setattr(Predictor, "_predict_with", fail_on_the_first)
    with pytest.raises(ValueError, match=r"(?s)1 of 2 scans failed.*out of memory, even in small tiles"):
        predict(tmp_path)
    assert [(tmp_path / scan.name).exists() for scan in (first, second)] == [False, True]


def test_a_folder_holds_one_models_results(predict, phantom, tmp_path, monkeypatch):
    first, second = sorted((phantom / "imagesTs").iterdir())

    def with_a_rival(*arguments, segment=Model.predict, **options):
        monkeypatch.undo()
        with pytest.raises(FileExistsError, match="Another command is making"):
            predict(tmp_path, second, crf=False)
        return segment(*arguments, **options)

    monkeypatch.setattr(Model, "predict", with_a_rival)
    predict(tmp_path, first)
    with pytest.raises(FileExistsError, match=f"another model.*{first.name}"):
        predict(tmp_path, second, crf=False, overwrite=True)
    predict(tmp_path, [first, second], crf=False, overwrite=True)
