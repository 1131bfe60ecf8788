"""Fingerprints of cases that were never read, and the plan that `train` makes from them."""

import numpy as np
import torch

from densefield.checking.fingerprint import Fingerprint, Structure
from densefield.checking.labels import label_order
from densefield.datasets.cases import Dataset
from densefield.images.image import Image
from densefield.preprocessing.summary import summarize_scan
from densefield.training.planning import plan
from densefield.training.settings import TrainingSettings

SUMMARY = summarize_scan(Image.from_array(np.arange(500.0).reshape(1, 20, 25)))


def case(name="a", shape=(64, 64, 64), spacing=(1.0, 1.0, 1.0), radius=4.0, labels=(0, 1)):
    structures = {value: Structure(np.linspace(100, 400, 1000)[None], radius, 10 + value) for value in labels}
    return Fingerprint(name, shape, spacing, "mm", np.zeros(1), structures, 0, summary=SUMMARY)


def planned(*cases, channel=None, **settings):
    dataset = Dataset((), (channel,) if channel else (), {})
    if "minutes" not in settings:
        settings.setdefault("steps", 1)  # so that nothing is timed
    return plan(cases, label_order(cases, {}), dataset, TrainingSettings(**settings), torch.device("cpu"))
