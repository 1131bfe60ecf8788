"""Finds and reads the real scans."""

import os
from pathlib import Path

import numpy as np

from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case


def data_folder(holding: str) -> Path:
    if "DENSEFIELD_DATA" not in os.environ:
        raise SystemExit(f"Set DENSEFIELD_DATA to the folder that holds {holding}.")
    return Path(os.environ["DENSEFIELD_DATA"])


def read_scan(folder: Path, label: str, *channels: str) -> tuple[np.ndarray, np.ndarray]:
    """The image, (channels, *S), and its labels, (*S)."""
    case = load_case(Case(folder.name, tuple(folder / name for name in channels), folder / label))
    return np.ascontiguousarray(case.image.data), case.labels.data[0]


def z_scores(image: np.ndarray) -> np.ndarray:
    return (image - image.mean((1, 2, 3), keepdims=True)) / image.std((1, 2, 3), keepdims=True)
