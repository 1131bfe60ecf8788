import os
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from speckle import speckled

import densefield
from densefield import cli
from densefield.datasets import write_phantom_dataset
from densefield.images.files import write_image
from densefield.images.labels import read_labels

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DENSEFIELD_DATA")
    if not folder:
        pytest.skip("set DENSEFIELD_DATA to the folder of real data sets")
    return Path(folder)


@pytest.fixture
def thread_count():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def command(monkeypatch):
    """Runs the command in this process, without its changes to the process."""
    monkeypatch.setattr(cli, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    return lambda *arguments: cli.main([str(argument) for argument in arguments])


@pytest.fixture(scope="session")
def phantom(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantom") / "data"
    write_phantom_dataset(folder, training=6, test=2, shape=(16, 24, 24))
    return folder


@pytest.fixture(scope="session")
def speckled_phantom(phantom, tmp_path_factory):
    """A folder of noisy probabilities for the phantom's training cases."""
    folder = tmp_path_factory.mktemp("speckled")
    for seed, path in enumerate(sorted((phantom / "labelsTr").iterdir())):
        labels = read_labels(path)
        write_image(folder / path.name, replace(labels, data=speckled(labels.data[0], 4, seed=seed)))
    return folder


@pytest.fixture(scope="session")
def trained_run(phantom, tmp_path_factory):
    """A run that has learned the phantom. Tests must not change it."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    densefield.train(phantom, folder, steps=160, filters=8, device="cpu", progress=False)
    return folder
