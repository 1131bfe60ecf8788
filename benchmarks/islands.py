"""What the CRF loss still gains on the heart's scribbles, once false islands are removed without a CRF.

DENSEFIELD_DATA=FOLDER python benchmarks/islands.py COMPARISON

COMPARISON is that of experiments/scribbles.toml, run with `--methods crf-loss --no-postprocess`.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from printing import print_header, print_row
from real_data import data_folder

from densefield.images.labels import read_labels
from densefield.metrics.components import keep_largest_components
from densefield.metrics.overlap import count_overlap
from densefield.metrics.statistics import paired_test

LABELS = (1, 2, 3)
Rule = Callable[[np.ndarray], np.ndarray]


def largest_of_each_label(labels: np.ndarray) -> np.ndarray:
    return keep_largest_components(labels, LABELS, 0)


def largest_of_foreground(labels: np.ndarray) -> np.ndarray:
    foreground = (labels > 0).astype(np.uint8)
    return labels * keep_largest_components(foreground, [1], 0)


RULES = {
    "all": np.copy,
    "each label's largest": largest_of_each_label,
    "the foreground's largest": largest_of_foreground,
}


def dice_by_patient(comparison: Path, arm: str, rule: Rule) -> np.ndarray:
    truths = data_folder("heart/") / "heart"
    by_patient = defaultdict(list)
    for path in sorted(comparison.glob(f"split-*/{arm}/predicted/*.nii.gz")):
        truth = read_labels(next(truths.glob(f"labelsT*/{path.name}"))).data[0]
        overlaps = count_overlap(rule(read_labels(path).data[0]), truth)
        patient = path.name.partition("_")[0]
        by_patient[patient] += [overlaps[label].dice for label in LABELS]
    return np.mean(list(by_patient.values()), axis=1)


def main() -> None:
    comparison = Path(sys.argv[1])
    print_header("components kept", "Dice without a CRF", "with the CRF loss", "gain", "95% interval")
    for name, rule in RULES.items():
        plain = dice_by_patient(comparison, "cnn", rule)
        with_loss = dice_by_patient(comparison, "cnn-crf-loss-5", rule)
        test = paired_test(with_loss - plain)
        gain = test.change
        low, high = test.interval
        print_row(name, f"{plain.mean():.3f}", f"{with_loss.mean():.3f}", f"{gain:+.3f}", f"{low:+.3f} to {high:+.3f}")


if __name__ == "__main__":
    main()
