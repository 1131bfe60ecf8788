import errno
from pathlib import Path

import numpy as np
import pytest
import torch
from run_folders import contents
from untrained import blobs, saved, untrained

import densefield
from densefield.outputs.locks import locked

MODEL_FILES = ["model.json", "weights.safetensors"]


@pytest.fixture
def model(tmp_path):
    return densefield.load(untrained(tmp_path / "source", (16, 16)))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("exists", [False, True])
def test_a_saved_model_loads_and_predicts_files(model, tmp_path, exists):
    folder = tmp_path / "models/new"
    if exists:
        folder.mkdir(parents=True)
    model.save(str(folder))
    assert names(folder) == MODEL_FILES
    picture = blobs((20, 24))[None]
    expected = model.predict(picture, probabilities=True)
    found = densefield.load(folder).predict(picture, probabilities=True)
    np.testing.assert_array_equal(found.probabilities.data, expected.probabilities.data)
    (path,) = densefield.predict(folder, saved(tmp_path / "in/a.tif", picture), out=tmp_path / "out", progress=False)
    np.testing.assert_array_equal(densefield.read_image(path).data, expected.labels.data)


@pytest.mark.parametrize(
    ("files", "overwrite", "message"),
    [
        (MODEL_FILES, False, "overwrite=True"),
        (["checkpoint.safetensors"], False, "overwrite=True"),
        (["history.csv", "model.json"], True, "your own work"),
    ],
)
def test_a_model_or_a_run_is_not_replaced_unasked_nor_a_users_files_at_all(model, tmp_path, files, overwrite, message):
    (tmp_path / "run").mkdir()
    for name in files:
        (tmp_path / "run" / name).write_text("old")
    with pytest.raises(FileExistsError, match=message):
        model.save(tmp_path / "run", overwrite=overwrite)
    assert contents(tmp_path / "run") == {tmp_path / "run" / name: b"old" for name in files}


def test_overwriting_leaves_nothing_of_the_run_and_all_of_the_users_files(model, phantom, tmp_path):
    run = tmp_path / "run"
    densefield.train(phantom, run, steps=2, filters=4, test_share=0.2, progress=False)
    (run / "notes.txt").write_text("mine")
    model.save(run, overwrite=True)
    assert names(run) == sorted([*MODEL_FILES, "notes.txt"])
    assert densefield.load(run).description == model.description


def test_nothing_is_written_while_another_command_holds_the_folder(model, tmp_path):
    with locked(tmp_path / "run"):
        with pytest.raises(FileExistsError, match="Another command is writing"):
            model.save(tmp_path / "run", overwrite=True)
        assert not list((tmp_path / "run").glob("[!.]*"))


def test_a_full_disk_leaves_the_old_model(model, tmp_path, monkeypatch):
    run = untrained(tmp_path / "run", (16, 16), seed=1)
    before = contents(run)

    def fail_on_weights(path, data, write=Path.write_bytes):
        if path.suffix == ".safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fail_on_weights)
    with pytest.raises(OSError, match=r"weights\.safetensors.*Free some space"):
        model.save(run, overwrite=True)
    assert contents(run) == before


def test_a_file_in_the_folders_place_and_weights_of_nan_are_refused(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError, match="is a file"):
        model.save(tmp_path / "file")
    next(model.parameters()).data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        model.save(tmp_path / "run")
    assert not (tmp_path / "run").exists()
