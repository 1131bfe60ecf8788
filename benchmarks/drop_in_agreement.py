"""The largest differences in Q between the drop-in and pydensecrf, on real photos and on random models.

DENSEFIELD_DATA=FOLDER python benchmarks/drop_in_agreement.py
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image
from printing import print_header, print_row
from pydensecrf import densecrf as original
from real_data import data_folder

from densefield.pydensecrf import densecrf as drop_in
from densefield.pydensecrf import utils

MODELS, TOLERANCE, NOISE = 6000, 1e-3, 1e-6
ROUND_SIGMAS = (0.5, 1, 2, 3, 4, 5, 10, 13, 80)

Model = Callable[[ModuleType, Callable[[np.ndarray], np.ndarray]], Any]


def usual_script(photo: np.ndarray, trimap: np.ndarray, labels: int) -> Model:
    def build(densecrf: ModuleType, disturb: Callable[[np.ndarray], np.ndarray]) -> Any:
        crf = densecrf.DenseCRF2D(photo.shape[1], photo.shape[0], labels)
        crf.setUnaryEnergy(disturb(utils.unary_from_labels(trimap, labels, gt_prob=0.7)))
        crf.addPairwiseGaussian(sxy=3, compat=3)
        crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=photo.copy(), compat=10)
        return crf

    return build


def photo_models() -> Iterator[tuple[str, Model, int]]:
    for path in sorted((data_folder("photos/") / "photos").glob("*.jpg")):
        photo = np.array(Image.open(path).convert("RGB"))
        trimap = np.array(Image.open(path.with_name(f"{path.stem}_trimap.png")))
        height, width = (size // 4 * 4 for size in trimap.shape)
        for name, less in (("photos", 0), ("photos, odd point counts", 1)):
            window = np.s_[: height - less, : width - less]
            for labels in (3, 21):
                for steps in (5, 10):
                    yield name, usual_script(photo[window], trimap[window], labels), steps


def random_model(seed: int) -> tuple[str, Model, int]:
    generator = np.random.default_rng(seed)
    labels, axes = int(generator.choice([2, 3, 5, 21])), int(generator.integers(1, 5))
    shape = [*generator.integers(1, 14, axes - 1).tolist(), 4 * int(generator.integers(1, 5))]
    points, is_tamed = math.prod(shape), generator.random() < 0.5
    energy = generator.normal(0, generator.choice([0.3, 1, 3]), (labels, points)).astype(np.float32)
    terms = []
    for _ in range(generator.integers(1, 4)):
        sigmas = generator.choice([*ROUND_SIGMAS, generator.uniform(0.3, 20)], axes + 1)
        features = utils.create_pairwise_gaussian(sigmas[1:], shape)
        if channels := generator.integers(4):
            image = generator.integers(generator.choice([1, 40, 256]), size=(channels, *shape))
            features = utils.create_pairwise_bilateral(sigmas[1:], sigmas[0], image, chdim=0)
        normalization, compat_axes = int(generator.integers(4)), generator.integers(3)
        weight = float(generator.choice([1, 3, 10])) / (points if is_tamed and not normalization else 1)
        compat = (
            (weight * generator.uniform(-1, 1, (labels,) * compat_axes)).astype(np.float32) if compat_axes else weight
        )
        terms.append((features, compat, normalization))

    def build(densecrf: ModuleType, disturb: Callable[[np.ndarray], np.ndarray]) -> Any:
        crf = densecrf.DenseCRF(points, labels)
        crf.setUnaryEnergy(disturb(energy))
        for features, compat, normalization in terms:
            crf.addPairwiseEnergy(features, compat, normalization=normalization)
        return crf

    is_mild = is_tamed or all(normalization for *_, normalization in terms)
    return "random, mild" if is_mild else "random, unnormalised", build, int(generator.choice([1, 5, 10]))


def posterior(build: Model, densecrf: ModuleType, steps: int, noise: float = 0, seed: int = 0) -> np.ndarray:
    def disturb(energy: np.ndarray) -> np.ndarray:
        return (energy + np.random.default_rng(seed).normal(0, noise, energy.shape)).astype(np.float32)

    return np.array(build(densecrf, disturb).inference(steps))


def main() -> None:
    gaps, unstable = defaultdict(list), defaultdict(int)
    for models in (photo_models(), map(random_model, range(MODELS))):
        for name, build, steps in models:
            expected = posterior(build, original, steps)
            gaps[name].append(np.abs(posterior(build, drop_in, steps) - expected).max())
            if gaps[name][-1] > TOLERANCE:
                moves = (np.abs(posterior(build, original, steps, NOISE, seed) - expected).max() for seed in range(5))
                unstable[name] += int(max(moves) > TOLERANCE)
    print_header("cases", "count", "largest ΔQ", f"above {TOLERANCE}", "of those, unstable in pydensecrf itself")
    for name, found in gaps.items():
        print_row(name, len(found), f"{max(found):.1e}", sum(gap > TOLERANCE for gap in found), unstable[name])


if __name__ == "__main__":
    main()
