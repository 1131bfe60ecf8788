"""Stores what today's code writes, and what it then computes, for later releases to be held to.

    python tests/saved/store.py tests/saved/release-VERSION

Run it for a release that raises the version of a format. A folder that is committed never changes.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from shutil import copy, copytree, ignore_patterns
from tempfile import TemporaryDirectory

import numpy as np

import densefield
from densefield.datasets import write_phantom_dataset
from densefield.images.files import write_image

BRIEFLY = {"steps": 60, "learning_rate": 0.03, "filters": 2, "levels": 2, "progress": False}


def store_cases(folder, work):
    """Two channels in thick slices, labels with gaps, and a speckled prediction for each case."""
    write_phantom_dataset(work / "phantom", training=4, test=0, shape=(8, 16, 16))
    random = np.random.default_rng(0)
    for path in sorted((work / "phantom" / "imagesTr").iterdir()):
        image, labels = densefield.read_image(path), densefield.read_image(work / "phantom" / "labelsTr" / path.name)
        classes = np.minimum(labels.data, 2)
        chosen = np.where(random.random(classes.shape) < 0.1, random.integers(3, size=classes.shape), classes)
        arrays = {
            "cases/images": np.concatenate([image.data, 500 - image.data]).astype(np.int16) // 8,
            "cases/labels": (5 * classes).astype(np.uint8),
            "predictions": np.where(chosen == np.arange(3)[:, None, None, None], 0.6, 0.2).astype(np.float32),
        }
        grid = {"spacing": (2.0, 1.0, 1.0), "affine": image.affine * [2, 1, 1, 1], "header": None}
        for name, data in arrays.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            write_image(folder / name / path.name, replace(image, data=data, **grid))


def keep(source, target, *names):
    target.mkdir()
    for name in names:
        copy(source / name, target)


def store_ensemble(folder, work, scan):
    """A whole run of two folds, without its pictures, and a folder of its results."""
    model = densefield.train(folder / "cases", work / "ensemble", folds=2, **BRIEFLY)
    copytree(work / "ensemble", folder / "ensemble", ignore=ignore_patterns("*.png", "*.html", ".densefield-lock"))
    np.save(folder / "ensemble" / "expected.npy", model.predict(scan, probabilities=True).probabilities.data)
    densefield.predict(folder / "ensemble", scan, out=work / "results", progress=False)
    copytree(work / "results", folder / "results", ignore=ignore_patterns("*.html", ".densefield-lock"))


def store_regions(folder, work, scan):
    cases = copytree(folder / "cases", work / "with-regions")
    (cases / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "vessels": [5, 10], "vein": 10}}))
    model = densefield.train(cases, work / "regions", **BRIEFLY)
    keep(work / "regions", folder / "regions", "model.json", "weights.safetensors")
    np.save(folder / "regions" / "expected.npy", model.predict(scan, probabilities=True).probabilities.data)


def store(folder, work):
    store_cases(folder, work)
    cases, predictions = folder / "cases", folder / "predictions"
    scan, prediction = min((cases / "images").iterdir()), min(predictions.iterdir())

    model = densefield.train(cases, work / "run", crf="intensity", learn_sigmas=True, **BRIEFLY)
    keep(work / "run", folder / "run", "model.json", "weights.safetensors", "checkpoint.safetensors")
    np.save(folder / "run" / "expected.npy", model.predict(scan, probabilities=True).probabilities.data)

    store_ensemble(folder, work, scan)
    store_regions(folder, work, scan)

    fixed = {"appearance_weight": 2, "balance": 0.5}
    densefield.tune(predictions, cases, cases, out=work / "tuned", trials=40, progress=False, **fixed)
    keep(work / "tuned", folder / "tuned", "settings.toml", "search.json")
    settings = folder / "tuned" / "settings.toml"
    densefield.refine_files(prediction, scan, out=work / "a.nii", settings=settings, probabilities=True)
    np.save(folder / "tuned" / "expected.npy", densefield.read_image(work / "probabilities" / "a.nii").data)

    densefield.compare(cases, work / "comparison", methods=["spatial"], splits=1, steps=2, filters=2, progress=False)
    keep(work / "comparison", folder / "comparison", "comparison.json")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with TemporaryDirectory() as temporary:
        store(Path(sys.argv[1]), Path(temporary))
