"""Pages to test, and ways to read them."""

import base64
import html
import io
import re

import numpy as np
import PIL.Image

from densefield.comparison.report import arm_pictures
from densefield.reports.evolution import Evolution
from densefield.reports.overlays import CaseView
from densefield.reports.plots import Paired
from densefield.reports.tables import TextTable

ODD_NAME = "</script><b id=\"odd\">'$x^$' & \udce9"


def decoded(url, mode="RGBA"):
    return np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert(mode))


def texts(page, tag):
    """Of the elements that hold nothing but text. `tag` may have attributes."""
    return [html.unescape(text) for text in re.findall(rf"<{tag}[^>]*>([^<]*)</", page)]


def history(*dice):
    return [{"step": 10 * epoch, "training_loss": 1 - one, "validation_dice": one} for epoch, one in enumerate(dice, 1)]


def evolution(attached, name="lesion"):
    """The CNN is sure of class 1 everywhere, and the CRF of the background."""
    cnn = np.tile(np.array([1, 255], np.uint8)[:, None, None], (len(attached), 1, 4, 6))
    return Evolution(
        truth=np.eye(4, 6, dtype=np.uint8),
        steps=range(1, len(attached) + 1),
        cnn=cnn,
        crf=cnn * (cnn == 1),
        crf_attached=attached,
        label_values=(0, 7),
        label_names=("background", name),
    )


def comparison(name):
    """With every part, and `name` wherever a user's text can go. Only slice 3 of 5 has errors."""
    truth = np.zeros((5, 8, 10), np.uint8)
    truth[1:4, 2:6, 2:6] = 1
    guess = truth.copy()
    guess[3] = 0
    image = np.random.default_rng(0).random((1, *truth.shape))
    case = CaseView(caption=name, image=image, truth=truth, predictions={name: guess}, label_names={1: name})
    weight = {"step": 0, "parameter": "weight", "kernel": "1", "of": name, "from": None, "value": 1}
    table = TextTable(name, [name, name], [[name, name]], name)
    return {
        "title": name,
        "verdict": "There is no detectable difference.",
        "remarks": [name],
        "tables": [table],
        "pairs": [Paired(arm=name, baseline=name, metric=name, before=[0.8, 0.9], after=[0.81, 0.89])],
        "cases": iter([case, case]),
        "pictures": arm_pictures({name: [history(0.5, 0.6)]}, {name: [weight]}),
        "evolutions": {name: evolution([False, True], name)},
        "details": [table],
    }
