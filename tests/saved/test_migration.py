"""version1/ is a run that format version 1 wrote, on the phantom made below, with what it then predicted."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import densefield
from densefield.datasets import write_phantom_dataset
from densefield.model.config import FORMAT_VERSION
from densefield.model.storage import current_description
from densefield.networks.settings import NetworkSettings

STORED = Path(__file__).parent / "version1"


@pytest.fixture
def data(tmp_path):
    write_phantom_dataset(tmp_path / "data", training=2, test=1, shape=(16, 24, 24))
    return tmp_path / "data"


def test_a_version_1_model_predicts_what_it_did(data):
    prediction = densefield.load(STORED).predict(next((data / "imagesTs").iterdir()), probabilities=True)
    expected = np.load(STORED / "probabilities.npy")
    np.testing.assert_allclose(prediction.probabilities.data[:, ::2, ::3, ::3], expected, atol=1e-3)


def test_a_version_1_run_resumes_as_it_would_have(data, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    densefield.train(data, run, resume=True, steps=65, filters=2, position_sigma=2.5, progress=False)
    with (run / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["epoch"], row["step"]) for row in rows] == [("1", "20"), ("2", "40"), ("3", "60"), ("4", "65")]
    losses = [float(rows[-1][name]) for name in ("training_loss", "validation_loss")]
    assert losses == pytest.approx([1.582469, 1.536370], abs=1e-4)
    assert densefield.load(run).description.format_version == FORMAT_VERSION


def test_a_version_1_network_of_one_level_stays_one_level():
    content = json.loads((STORED / "model.json").read_text())
    content["network"] |= {"filters": [2], "kernel_sizes": [[3, 3, 3]], "strides": []}
    assert NetworkSettings(**current_description(content)["network"]).filters == (2,)
