"""Train plain U-Nets, and write their probabilities for scans that they have not seen.

DENSEFIELD_DATA=FOLDER python benchmarks/cnn_outputs.py WORK

Each WORK/validation/NAME and WORK/test/NAME gets probabilities/, images/ and labels/. The two halves of the lesions
patients take turns: a network trained on the first predicts the validation cases, and one on the second the test cases.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from real_data import data_folder

import densefield
from densefield.cli.allocator import keep_freed_memory
from densefield.datasets.cases import Case
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case
from densefield.images.files import write_image

# A short run is less sure of itself, and so gives a CRF more to change.
STEPS = {"long": 1500, "short": 150}


def write_cases(cases: Sequence[Case], folder: Path) -> Path:
    for case in cases:
        loaded = load_case(case)
        for part, content in (("images", loaded.image), ("labels", loaded.labels)):
            (folder / part).mkdir(parents=True, exist_ok=True)
            write_image(folder / part / f"{case.name}.nii.gz", content, overwrite=True)
    return folder


def train(dataset: Path, run: Path, steps: int, patch_size: tuple[int, ...]) -> Path:
    densefield.train(dataset, run, crf="none", steps=steps, patch_size=patch_size, filters=8, patience=100, resume=True)
    return run


def predict(run: Path, cases: Sequence[Case], folder: Path) -> None:
    densefield.predict(run, write_cases(cases, folder) / "images", out=folder, probabilities=True, overwrite=True)


def main() -> None:
    keep_freed_memory()
    data, work = data_folder("lesions/ and hippocampus/"), Path(sys.argv[1])
    patients = open_dataset(data / "lesions").cases
    first, second = patients[:7], patients[7:]
    hippocampus = data / "hippocampus"
    test_cases = open_dataset(hippocampus).test_cases
    for length, steps in reversed(STEPS.items()):
        run = train(hippocampus, work / "runs" / f"hippocampus-{length}", steps, (32, 48, 32))
        held_out = json.loads((run / "training.json").read_text())["validation_cases"]
        validation_cases = [case for case in open_dataset(hippocampus).cases if case.name in held_out]
        predict(run, validation_cases, work / "validation" / f"hippocampus-{length}")
        predict(run, test_cases, work / "test" / f"hippocampus-{length}")
        for part, seen, unseen in (("validation", first, second), ("test", second, first)):
            dataset = write_cases(seen, work / "runs" / f"lesions-for-{part}")
            run = train(dataset, work / "runs" / f"lesions-{length}-for-{part}", steps, (8, 80, 80))
            predict(run, unseen, work / part / f"lesions-{length}")


if __name__ == "__main__":
    main()
