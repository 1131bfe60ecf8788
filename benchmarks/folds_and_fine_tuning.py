"""Whether an ensemble beats its members, and fine-tuning beats training from nothing, on test cases.

DENSEFIELD_DATA=FOLDER python benchmarks/folds_and_fine_tuning.py WORK HEART_RUN

HEART_RUN is a run on heart/dense.csv. Five of its validation cases, with other label values, are the new data set.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from printing import print_header, print_row
from real_data import data_folder

import densefield
from densefield.cli.allocator import keep_freed_memory

NEW_VALUES = np.array([0, 30, 10, 20], np.uint8)
FOLDS = 3


def mean_dice(run: Path, scans: Path, references: Path, out: Path) -> float:
    densefield.predict(run, scans, out=out, progress=False)
    return densefield.evaluate(out, references, progress=False).summary["mean"]["dice"]


def write_renumbered(paths: list[Path], folder: Path) -> Path:
    folder.mkdir(parents=True)
    for path in paths:
        labels = densefield.read_image(path)
        densefield.write_image(folder / path.name, replace(labels, data=NEW_VALUES[labels.data.astype(int)]))
    return folder


def ensemble(hippocampus: Path, work: Path) -> None:
    run = work / "ensemble"
    densefield.train(hippocampus, run, folds=FOLDS, minutes=1.5, progress=False)
    test_set = (hippocampus / "imagesTs", hippocampus / "labelsTs")
    members = [mean_dice(fold, *test_set, work / fold.name) for fold in sorted(run.glob("fold-*"))]
    print_row("each of three folds", ", ".join(f"{dice:.4f}" for dice in members))
    print_row("their mean", f"{fmean(members):.4f}")
    print_row("their ensemble", f"{mean_dice(run, *test_set, work / 'together'):.4f}")


def fine_tuning(heart: Path, source: Path, work: Path) -> None:
    held_out = json.loads((source / "training.json").read_bytes())["validation_cases"]
    names = [f"{name}.nii.gz" for name in held_out[::2][:5]]  # one frame of each patient
    data = work / "five"
    write_renumbered([heart / "labelsTr" / name for name in names], data / "labels")
    (data / "images").mkdir()
    for name in names:
        shutil.copy(heart / "imagesTr" / name, data / "images")
    references = write_renumbered(sorted((heart / "labelsTs").iterdir()), work / "references")
    for name, init in (("from nothing", None), ("fine-tuned", source)):
        densefield.train(data, work / name, init=init, minutes=0.75, progress=False)
        print_row(name, f"{mean_dice(work / name, heart / 'imagesTs', references, work / f'{name} predicted'):.4f}")


def main() -> None:
    keep_freed_memory()
    data = data_folder("heart/ and hippocampus/")
    work, source = map(Path, sys.argv[1:])
    print_header("model", "test Dice")
    fine_tuning(data / "heart", source, work)
    ensemble(data / "hippocampus", work)


if __name__ == "__main__":
    main()
