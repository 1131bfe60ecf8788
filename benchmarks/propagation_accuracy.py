"""The Dice of `propagate` and of its peers, from the same strokes.

    DENSEFIELD_DATA=FOLDER python benchmarks/propagation_accuracy.py [SET...] [--choose]

Each peer has the setting that was best on the nearest development set, which --choose shows. `propagate` has none.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from printing import print_header, print_row
from real_data import data_folder
from stroke_cases import DEVELOPMENT_SETS, TEST_SETS, UNLABELLED, StrokeCase
from stroke_peers import forest, nearest, walker, walker_by_slice

import densefield

Method = Callable[[StrokeCase], np.ndarray]

BETAS = (130, 500, 2000, 8000, 32000)
WIDEST_SIGMAS = (2, 4, 8, 16)
# The walker, its beta, and the forest's widest sigma.
CHOSEN = {
    "scribbles2": (walker, 8000, 16),
    "scribbles3": (walker, 8000, 16),
    "heart": (walker_by_slice, 2000, 16),
    "rock": (walker, 500, 2),
    "axons": (walker, 130, 4),
    "pets": (walker, 500, 16),
    "arteries": (walker, 8000, 16),
}


def ours(case: StrokeCase, crf: bool = True) -> np.ndarray:
    result = densefield.propagate(case.image, case.strokes, spacing=case.spacing, unlabelled=UNLABELLED, crf=crf)
    return result.labels.data[0]


def mean_dice(method: Method, cases: list[StrokeCase]) -> str:
    return f"{np.mean([case.dice(method(case)) for case in cases]):.3f}"


def choose(name: str, cases: list[StrokeCase]) -> None:
    walk = walker_by_slice if name == "heart" else walker
    walkers = [mean_dice(partial(walk, beta=beta), cases) for beta in BETAS]
    forests = [mean_dice(partial(forest, widest_sigma=sigma), cases) for sigma in WIDEST_SIGMAS]
    print_row(name, *walkers, *forests, mean_dice(ours, cases))


def score(name: str, cases: list[StrokeCase]) -> None:
    walk, beta, widest_sigma = CHOSEN[name]
    peers = [nearest, partial(walk, beta=130), partial(walk, beta=beta), partial(forest, widest_sigma=widest_sigma)]
    print_row(name, len(cases), *(mean_dice(method, cases) for method in [*peers, partial(ours, crf=False), ours]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", help="all of them, if left out")
    parser.add_argument("--choose", action="store_true", help="try the peers' settings on the development sets")
    options = parser.parse_args()
    data = data_folder("strokes, heart, rocks, axons, pets, arteries, headneck and hippocampus")
    if options.choose:
        walkers = [f"walker, β {beta}" for beta in BETAS]
        print_header("set", *walkers, *(f"forest, σ {sigma}" for sigma in WIDEST_SIGMAS), "propagate")
        for name in options.sets or DEVELOPMENT_SETS:
            choose(name, list(DEVELOPMENT_SETS[name](data)))
    else:
        print_header("set", "cases", "nearest", "walker, β 130", "walker, tuned", "forest", "no CRF", "propagate")
        for name in options.sets or TEST_SETS:
            score(name, list(TEST_SETS[name](data)))


if __name__ == "__main__":
    main()
