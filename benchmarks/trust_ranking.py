"""How well `predict`'s trust ranks scans by their true Dice, when degraded ones are mixed in.

    python benchmarks/trust_ranking.py RUN DATASET [--split test|validation]

Each scan is predicted as it is, and once more with a fault of random kind and strength.
"""

import argparse
import csv
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from printing import print_header, print_row
from scipy import ndimage, stats

import densefield
from densefield.datasets.layouts import open_dataset
from densefield.datasets.splits import cases_of
from densefield.evaluation.report import dice_by_case
from densefield.prediction.training_scans import TrainingScans


def with_noise(scan: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    return scan + random.normal(0, 1.5 * strength * scan.std(), scan.shape)


def blurred(scan: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    return ndimage.gaussian_filter(scan, 4 * strength, axes=(-2, -1))


def with_ghosts(scan: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    moved = np.roll(scan, random.integers(6, 20), axis=-2)
    return scan + 0.6 * strength * (moved - scan)


def with_lost_slices(scan: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    is_lost = random.random(scan.shape[1]) < 0.5 * strength
    return np.where(is_lost[:, None, None], scan.min(), scan)


FAULTS = (with_noise, blurred, with_ghosts, with_lost_slices)


def write_scans(run: Path, source: Path, split: str, folder: Path) -> None:
    random = np.random.default_rng(0)
    dataset = TrainingScans(run, axes=None).with_run_splits(open_dataset(source))
    for part in ("images", "labels"):
        (folder / part).mkdir()
    for index, case in enumerate(cases_of(dataset, split, source)):
        scan = densefield.read_image(case.images[0])
        fault = FAULTS[index % len(FAULTS)]
        degraded = fault(scan.data.astype(np.float32), random.uniform(0.2, 1), random).astype(np.float32)
        for name, data in ((f"clean{index}.nii", scan.data), (f"degraded{index}.nii", degraded)):
            densefield.write_image(folder / "images" / name, replace(scan, data=data))
            densefield.write_image(folder / "labels" / name, densefield.read_image(case.label))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_scans(options.run, options.dataset, options.split, folder)
        densefield.predict(options.run, folder / "images", out=folder / "out", allow_unusual=True, progress=False)
        dice = dice_by_case(densefield.evaluate(folder / "out", folder / "labels", split="all", progress=False).rows)
        with (folder / "out" / "measurements.csv").open(encoding="utf-8") as file:
            trust = {row["case"]: float(row["trust"]) for row in csv.DictReader(file)}

    groups = defaultdict(list)
    for case in dice:
        groups["all"].append(case)
        groups[case.rstrip("0123456789")].append(case)
    print_header("scans", "number", "lowest Dice", "highest Dice", "Spearman correlation")
    for title, cases in groups.items():
        scores = [dice[case] for case in cases]
        correlation = stats.spearmanr(scores, [trust[case] for case in cases]).statistic
        print_row(title, len(cases), f"{min(scores):.3f}", f"{max(scores):.3f}", f"{correlation:.2f}")


if __name__ == "__main__":
    main()
