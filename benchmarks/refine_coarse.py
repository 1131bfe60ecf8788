"""What `refine`'s defaults do to coarse outputs, against linear upsampling and a guided filter.

python benchmarks/refine_coarse.py WORK/validation|WORK/test    (coarse_outputs.py writes WORK)
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from printing import print_header, print_row
from scipy import ndimage
from scipy.special import softmax
from torch.nn.functional import interpolate

import densefield
from densefield.metrics.overlap import count_overlap
from densefield.metrics.statistics import paired_test

UNLABELLED = 255
# These were the best of a grid on the ResNet's validation cases: a side in strides, and a variance in the image's.
GUIDED_SIDE, GUIDED_EPSILON = 2.0, 1e-4


def upsampled(case: dict) -> np.ndarray:
    shape = case["labels"].shape
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    return interpolate(torch.from_numpy(case["logits"])[None], shape, mode=mode)[0].numpy()


def guided(case: dict, side: float = GUIDED_SIDE, epsilon: float = GUIDED_EPSILON) -> np.ndarray:
    """The guided filter of He, Sun and Tang (2010) on all the image's channels, which is the cheap rival."""
    sides = np.rint(side * np.divide(case["labels"].shape, case["logits"].shape[1:])).astype(int) | 1

    def mean(field: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter(field, sides, axes=range(-len(sides), 0))

    guide = case["image"] / case["image"].std()
    scores = softmax(upsampled(case), 0)
    covariance = mean(guide[:, None] * guide) - mean(guide)[:, None] * mean(guide)
    cross = mean(guide[:, None] * scores) - mean(guide)[:, None] * mean(scores)
    matrices, sides_of_equations = (np.moveaxis(field, (0, 1), (-2, -1)) for field in (covariance, cross))
    slopes = np.moveaxis(np.linalg.solve(matrices + epsilon * np.eye(len(guide)), sides_of_equations), (-2, -1), (0, 1))
    offsets = mean(scores) - (slopes * mean(guide)[:, None]).sum(0)
    return (mean(slopes) * guide[:, None]).sum(0) + mean(offsets)


def refined(case: dict, prediction: np.ndarray, kind: str = "logits") -> np.ndarray:
    return densefield.refine(prediction, case["image"], kind=kind, spacing=case["spacing"])


METHODS: dict[str, Callable[[dict], np.ndarray]] = {
    "guided filter": guided,
    "`refine`": lambda case: refined(case, case["logits"]),
    "if upsampled first": lambda case: refined(case, upsampled(case)),
    "from coarse labels": lambda case: refined(case, case["logits"].argmax(0), "labels"),
}


def iou(scores: np.ndarray, labels: np.ndarray) -> float:
    is_scored = labels != UNLABELLED
    overlaps = count_overlap(scores.argmax(0)[is_scored][None], labels[is_scored][None])
    return float(np.mean([overlap.iou for label, overlap in overlaps.items() if label and overlap.reference]))


def read_cases(folder: Path) -> list[dict]:
    cases = [dict(np.load(path)) for path in sorted(folder.iterdir())]
    return [case for case in cases if np.isin(case["labels"], (0, UNLABELLED), invert=True).any()]


def main() -> None:
    print("Mean IoU of the foreground labels, and its changes with their 95% intervals")
    print_header("network", "cases", "upsampled", *METHODS)
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        cases = read_cases(folder)
        before = np.array([iou(upsampled(case), case["labels"]) for case in cases])
        cells = []
        for method in METHODS.values():
            test = paired_test(np.array([iou(method(case), case["labels"]) for case in cases]) - before)
            margin = 0 if test.interval is None else np.ptp(test.interval) / 2
            cells.append(f"{test.change:+.3f} ± {margin:.3f}")
        print_row(folder.name, len(cases), f"{before.mean():.3f}", *cells)


if __name__ == "__main__":
    main()
