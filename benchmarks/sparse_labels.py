"""What `train` reaches from sparse labels, by default and with the loss on labelled voxels alone.

DENSEFIELD_DATA=FOLDER python benchmarks/sparse_labels.py NAME... --out DIR [--minutes M] [--arms ARM...]

Each data set is written to DIR/NAME, with its runs. The scores are on test cases with full masks.
With no --arms it is only written, as for `compare`.
"""

import argparse
import csv
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from printing import print_header, print_row
from real_data import data_folder

import densefield
from densefield.cli.allocator import keep_freed_memory
from densefield.datasets.layouts import open_dataset
from densefield.datasets.strokes import draw_strokes, write_sparse_dataset
from densefield.training.options import LABELLED_ONLY

ARMS = {"labelled-only": {"crf": "none", **LABELLED_ONLY}, "no-crf": {"crf": "none", "crf_loss": 0}, "default": {}}
TEST_RATS = ("rat4", "rat7", "rat8")
LABELLED_PATIENTS = ("patient001", "patient021", "patient041", "patient061", "patient081")  # one of each diagnosis


def with_strokes(source: Path, folder: Path) -> Path:
    random = np.random.default_rng(0)
    dense = open_dataset(source)
    if not dense.test_cases:
        test_cases = tuple(case for case in dense.cases if case.name.startswith(TEST_RATS))
        dense = replace(
            dense, cases=tuple(case for case in dense.cases if case not in test_cases), test_cases=test_cases
        )
    return write_sparse_dataset(dense, folder, lambda labels, unlabelled: draw_strokes(labels, unlabelled, random))


def with_every_fifth_slice(source: Path, folder: Path) -> Path:
    random = np.random.default_rng(0)

    def keep_slices(labels: np.ndarray, unlabelled: int) -> np.ndarray:
        kept = slice(random.integers(5), None, 5)
        sparse = np.full_like(labels, unlabelled)
        sparse[kept] = labels[kept]
        return sparse

    return write_sparse_dataset(open_dataset(source), folder, keep_slices)


def heart_table(source: Path, folder: Path, labels_of: Callable[[str], str | None]) -> Path:
    """List the heart's cases. `labels_of` gives a patient's folder of label maps, or None for an unlabelled scan."""
    rows = [("case", "cine", "label", "subject", "split")]
    for split, scans in (("train", "imagesTr"), ("test", "imagesTs")):
        for scan in sorted((source / scans).iterdir()):
            patient = scan.name.split("_")[0]
            labels = "labelsTs" if split == "test" else labels_of(patient)
            label = str(source / labels / scan.name) if labels else ""
            rows.append((scan.name.split(".")[0], str(scan), label, patient, split))
    folder.mkdir(parents=True)
    shutil.copyfile(source / "dataset.json", folder / "dataset.json")
    with (folder / "cases.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "cases.csv"


def with_scribbles(source: Path, folder: Path) -> Path:
    return heart_table(source, folder, lambda patient: "scribblesTr")


def with_five_patients(source: Path, folder: Path) -> Path:
    return heart_table(source, folder, dict.fromkeys(LABELLED_PATIENTS, "labelsTr").get)


# The folder of each, and how its sparse labels are made.
DATA_SETS = {
    "heart": ("heart", with_scribbles),
    "five-hearts": ("heart", with_five_patients),
    "axons": ("axons", with_strokes),
    "headneck": ("headneck", with_strokes),
    "pets": ("pets", with_strokes),
    "hippocampus": ("hippocampus", with_every_fifth_slice),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=DATA_SETS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=[])
    options = parser.parse_args()
    keep_freed_memory()
    print_header("data", "arm", "Dice", "H95")
    for name in options.names:
        source, make = DATA_SETS[name]
        folder = options.out / name
        table = folder / "data" / "cases.csv"
        if not table.exists():
            make((data_folder("the real data sets") / source).resolve(), table.parent)
        for arm in options.arms:
            run = folder / arm
            predicted = folder / f"predicted-{arm}"
            densefield.train(table, run, minutes=options.minutes, **ARMS[arm])
            densefield.predict(run, table, out=predicted, progress=False)
            means = densefield.evaluate(predicted, table, progress=False).summary["mean"]
            print_row(name, arm, f"{means['dice']:.4f}", f"{means['h95']:.1f}")


if __name__ == "__main__":
    main()
