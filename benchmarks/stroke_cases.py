"""Images with a few strokes and a full mask, for `propagation.py`.

The development sets chose `propagate`'s constants and the peers' settings. The test sets share no strokes with them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

import densefield
from densefield.datasets.strokes import draw_strokes
from densefield.images.labels import read_labels
from densefield.simulation.corruption import Corruption, corrupt

UNLABELLED = 255
UNSCORED = 254
_STROKES_PER_LABEL = 8  # in each slice that has any
_SHORTEST_STROKE = 5
_SLICE_STEP = 8
_TEST_RATS = ("rat4", "rat7", "rat8")


class StrokeCase(NamedTuple):
    """Label 0 is the background, which is not scored."""

    image: np.ndarray  # (C, *S)
    strokes: np.ndarray
    truth: np.ndarray
    spacing: tuple[float, ...] | None = None

    def dice(self, labels: np.ndarray) -> float:
        """The mean over the structures that have strokes."""
        is_scored = self.truth != UNSCORED
        scores = []
        for value in np.setdiff1d(self.strokes, [0, UNLABELLED]):
            found = is_scored & (labels == value)
            wanted = self.truth == value
            scores.append(2 * np.count_nonzero(found & wanted) / (found.sum() + wanted.sum()))
        return float(np.mean(scores))


def few_strokes(truth: np.ndarray, seed: int) -> np.ndarray:
    """Some of the curves that `draw_strokes` gives, on every eighth slice of a volume."""
    random = np.random.default_rng(seed)
    strokes = np.full(truth.shape, UNLABELLED, np.uint8)
    planes = [...]
    if truth.ndim == 3:
        planes = range(_SLICE_STEP // 2, len(truth), _SLICE_STEP)
    for plane in planes:
        curves = draw_strokes(truth[plane], UNLABELLED, random)
        for value in np.setdiff1d(curves, [UNSCORED, UNLABELLED]):
            numbers, _ = ndimage.label(curves == value, np.ones((3, 3)))
            long_enough = np.flatnonzero(np.bincount(numbers.ravel())[1:] >= _SHORTEST_STROKE) + 1
            strokes[plane][np.isin(numbers, random.permutation(long_enough)[:_STROKES_PER_LABEL])] = value
    return strokes


def _drawn(image: Path, scribbles: Path, truth: Path, unlabelled: int) -> StrokeCase:
    scan = densefield.read_image(image)
    strokes = _labels(scribbles)
    strokes[strokes == unlabelled] = UNLABELLED
    return StrokeCase(scan.data, strokes, _labels(truth), scan.spacing)


def _generated(image: np.ndarray, truth: np.ndarray, seed: int, spacing: tuple[float, ...] | None = None) -> StrokeCase:
    return StrokeCase(image, few_strokes(truth, seed), truth, spacing)


def _labels(path: Path) -> np.ndarray:
    return read_labels(path).data[0].astype(np.uint8)


def _people(data: Path, person: int) -> Iterator[StrokeCase]:
    folder = data / "strokes"
    for image in sorted((folder / "images").iterdir()):
        yield _drawn(image, folder / f"scribbles{person}" / image.name, folder / "labels" / image.name, unlabelled=2)


def _heart(data: Path, split: str, step: int) -> Iterator[StrokeCase]:
    folder = data / "heart"
    for image in sorted((folder / f"images{split}").iterdir())[::step]:
        scribbles = folder / f"scribbles{split}" / image.name
        yield _drawn(image, scribbles, folder / f"labels{split}" / image.name, unlabelled=4)


def _rock(data: Path, name: str) -> Iterator[StrokeCase]:
    """Four slices and two blocks, with the noise and rings of `densefield simulate`. The pores are scored."""
    volume = densefield.read_image(data / "rocks" / name).data[0]
    pieces = [volume[index, :256, :256] for index in (20, 90, 160, 230)]
    pieces += [volume[:64, :128, :128], volume[128:192, 128:256, 128:256]]
    for seed, clean in enumerate(pieces):
        scan = corrupt(clean, Corruption(), np.random.default_rng(seed))
        yield _generated(scan[None], (clean == 0).astype(np.uint8), seed)


def _axons(data: Path, test: bool) -> Iterator[StrokeCase]:
    """Two opposite corners of each micrograph, 384 pixels wide."""
    for seed, path in enumerate(sorted((data / "axons" / "images").iterdir())):
        if path.name.startswith(_TEST_RATS) != test:
            continue
        image = densefield.read_image(path).data
        truth = _labels(data / "axons" / "labels" / path.name)
        for side in (slice(384), slice(-384, None)):
            yield _generated(image[:, side, side], truth[side, side], seed)


def _pets(data: Path, split: str, step: int) -> Iterator[StrokeCase]:
    """The band that the data set marks as border is not scored."""
    folder = data / "pets"
    names = [line.split()[0] for line in (folder / "annotations" / f"{split}.txt").read_text().splitlines()]
    for seed, name in enumerate(names[::step]):
        truth = np.array([0, 1, 0, UNSCORED], np.uint8)[_labels(folder / "annotations" / "trimaps" / f"{name}.png")]
        case = _generated(densefield.read_image(folder / "images" / f"{name}.jpg").data, truth, seed)
        if np.isin([0, 1], case.strokes).all():
            yield case


def _arteries(data: Path) -> Iterator[StrokeCase]:
    """The one scan, with three draws of strokes."""
    scan = densefield.read_image(data / "arteries" / "ct.nii.gz")
    truth = _labels(data / "arteries" / "labels.nii.gz")
    for seed in range(3):
        yield _generated(scan.data, truth, seed, scan.spacing)


def _organs(data: Path) -> Iterator[StrokeCase]:
    for name, count in (("headneck", 2), ("hippocampus", 4)):
        for seed, path in enumerate(sorted((data / name / "imagesTr").iterdir())[:count]):
            scan = densefield.read_image(path)
            yield _generated(scan.data, _labels(data / name / "labelsTr" / path.name), seed, scan.spacing)


CaseSource = Callable[[Path], Iterator[StrokeCase]]

DEVELOPMENT_SETS: dict[str, CaseSource] = {
    "scribbles1": partial(_people, person=1),
    "heart": partial(_heart, split="Tr", step=17),
    "rock": partial(_rock, name="berea_400.tif"),
    "axons": partial(_axons, test=False),
    "pets": partial(_pets, split="trainval", step=30),
    "organs": _organs,
}
TEST_SETS: dict[str, CaseSource] = {
    "scribbles2": partial(_people, person=2),
    "scribbles3": partial(_people, person=3),
    "heart": partial(_heart, split="Ts", step=1),
    "rock": partial(_rock, name="ketton_256.tif"),
    "axons": partial(_axons, test=True),
    "pets": partial(_pets, split="test", step=4),
    "arteries": _arteries,
}
