"""What `train` reaches on a real data set's test cases in a given time, with default settings.

DENSEFIELD_DATA=FOLDER python benchmarks/training_accuracy.py NAME MINUTES --out DIR [--checkout OTHER_CHECKOUT]

The run, its predictions and their scores stay in DIR. Another checkout trains and predicts, and this one scores.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from printing import print_header, print_row
from real_data import data_folder

# What to train on, what to predict, and its references.
DATA_SETS = {
    "heart": ("heart/dense.csv", "heart/imagesTs", "heart/labelsTs"),
    "scribbles": ("heart/scribbles.csv", "heart/imagesTs", "heart/labelsTs"),
    "headneck": ("headneck", "headneck/imagesTs", "headneck/labelsTs"),
    "hippocampus": ("hippocampus", "hippocampus/imagesTs", "hippocampus/labelsTs"),
    "pets": ("pets", "pets/annotations/test.txt", "pets/annotations/test.txt"),
}
HERE = Path(__file__).resolve().parent.parent


def timed_command(checkout: Path, *arguments: object) -> float:
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "densefield", *map(str, arguments)], env=environment, check=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=DATA_SETS)
    parser.add_argument("minutes", type=float)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--checkout", type=Path, default=HERE)
    options = parser.parse_args()
    data = data_folder("the real data sets")
    training, scans, references = (data / part for part in DATA_SETS[options.name])
    run = options.out / "run"
    predicted = options.out / "predicted"
    scores = options.out / "scores"

    training_seconds = timed_command(options.checkout, "train", training, "--out", run, "--minutes", options.minutes)
    predicting_seconds = timed_command(options.checkout, "predict", run, scans, "--out", predicted)
    timed_command(HERE, "evaluate", predicted, references, "--out", scores)

    steps = json.loads((run / "training.json").read_bytes())["step"]
    means = json.loads((scores / "summary.json").read_bytes())["mean"]
    print_header("data", "train", "steps", "predict", "Dice", "H95")
    times = (f"{training_seconds:.0f} s", f"{steps:,}", f"{predicting_seconds:.1f} s")
    print_row(options.name, *times, f"{means['dice']:.4f}", f"{means['h95']:.2f}")


if __name__ == "__main__":
    main()
