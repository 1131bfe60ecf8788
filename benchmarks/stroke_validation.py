"""Whether validation on strokes keeps a model, and a post-processing, whose true Dice is the best.

DENSEFIELD_DATA=FOLDER python benchmarks/stroke_validation.py STEPS

It trains on the heart's scribbles. At each validation it also segments some of the validation cases whole, and scores
them on their full masks, which the run never sees.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from printing import print_header, print_row
from real_data import data_folder
from scipy.stats import spearmanr

from densefield.checking.findings import FROM_FILES
from densefield.cli.allocator import keep_freed_memory
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case
from densefield.metrics.components import keep_largest_components
from densefield.metrics.overlap import count_overlap
from densefield.outputs.progress import TrainingDisplay
from densefield.training.cases import with_ignore_label
from densefield.training.distributed.group import Ranks
from densefield.training.fit import Storage, fit_cases
from densefield.training.loop import Recorder, Trainer
from densefield.training.settings import parse_settings

CASES = 8
LABELS = (1, 2, 3)
NETWORK = {"patch_size": (3, 128, 128), "cell_size": (1, 2, 2), "filters": 32, "levels": 3}


class TrueDice(Storage, Recorder):
    """Notes the score on strokes, and the true Dice without and with the largest components."""

    def __init__(self, dense: Path) -> None:
        self.dense = open_dataset(dense)
        self.rows: list[tuple[int, float, float, float]] = []

    def attach(self, trainer: Trainer) -> Recorder:
        self.trainer = trainer
        cases = [case for case in self.dense.cases if case.name in trainer.run.validation_cases]
        self.cases = [load_case(case) for case in cases[:: len(cases) // CASES]]
        return self

    def on_validation(self) -> None:
        scores = []
        for case in self.cases:
            plain = self.trainer.model.predict(case.image, allow_unusual=True).labels.data[0]
            stages = (plain, keep_largest_components(plain, LABELS, 0))
            overlaps = [count_overlap(stage, case.labels.data[0]) for stage in stages]
            scores.append([np.mean([overlap[label].dice for label in LABELS]) for overlap in overlaps])
        latest = self.trainer.run.progress.history[-1]
        self.rows.append((latest["step"], latest["validation_dice"], *np.mean(scores, axis=0)))
        print_row(latest["step"], *(f"{score:.3f}" for score in self.rows[-1][1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", type=int)
    keep_freed_memory()
    folder = data_folder("heart") / "heart"
    data = open_dataset(folder / "scribbles.csv")
    settings = with_ignore_label(parse_settings({"steps": parser.parse_args().steps, **NETWORK}), data)
    scores = TrueDice(folder / "dense.csv")
    print_header("step", "agreement with strokes", "Dice", "with largest components")
    result = fit_cases(
        data,
        FROM_FILES,
        settings,
        device=torch.device("cpu"),
        precision=None,
        started=time.monotonic(),
        display=TrainingDisplay(show=False),
        storage=scores,
        ranks=Ranks(),
    )
    _, agreement, _, dice = np.transpose(scores.rows)
    print(f"\n{result.summary}. It keeps the largest component of {result.model.description.largest_component}.")
    print(f"Rank correlation of agreement and Dice: {spearmanr(agreement, dice).statistic:.2f}")


if __name__ == "__main__":
    main()
