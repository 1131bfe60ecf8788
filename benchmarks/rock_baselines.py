"""Score what needs no training on a data set from `densefield simulate`.

    python benchmarks/rock_baselines.py DATASET [--sizes-2d N ...] [--sizes-3d N ...] [--cases N]

Accuracy is pooled over all voxels. Each case is filtered on its own, as a model sees it, and one threshold serves the
whole data set. The default sizes were the best on corrupted Berea sandstone; give several to choose again.
"""

import argparse
from pathlib import Path

import numpy as np
from printing import print_header, print_row
from scipy.ndimage import median_filter

from densefield.datasets.cases import Case
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case

LEVELS = 256


def histograms(cases: list[Case], size: int, axes: int) -> np.ndarray:
    """(2, LEVELS): the grey levels of the dark and the bright phase, after a median over the last `axes` axes."""
    counts = np.zeros(2 * LEVELS, np.int64)
    for case in cases:
        loaded = load_case(case)
        grey = median_filter(loaded.image.data[0].astype(np.uint8), size, axes=tuple(range(-axes, 0)))
        counts += np.bincount(((loaded.labels.data[0] != 0) * LEVELS + grey).ravel(), minlength=2 * LEVELS)
    return counts.reshape(2, LEVELS)


def otsu(histogram: np.ndarray) -> int:
    """The last grey level of the dark class, where the variance between the two classes is greatest."""
    weight = np.cumsum(histogram) / histogram.sum()
    moment = np.cumsum(histogram * np.arange(LEVELS)) / histogram.sum()
    spread = weight * (1 - weight)
    return int(np.argmax((moment[-1] * weight - moment) ** 2 / np.where(spread > 0, spread, np.inf)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--sizes-2d", type=int, nargs="+", default=[3], help="widths of the in-plane median")
    parser.add_argument("--sizes-3d", type=int, nargs="+", default=[3], help="widths of the 3D median")
    parser.add_argument("--cases", type=int, help="use only the first so many cases")
    options = parser.parse_args()
    try:
        cases = list(open_dataset(options.dataset).cases[: options.cases])
    except (ValueError, OSError) as error:
        parser.error(str(error))

    phases = histograms(cases, size=1, axes=2).sum(axis=1)
    print(f"{len(cases)} cases, {phases.sum():,} voxels")
    print_header("method", "threshold", "accuracy")
    print_row("majority class", "", f"{phases.max() / phases.sum():.4f}")
    medians = [(size, 2) for size in options.sizes_2d]
    if load_case(cases[0]).image.data[0].ndim == 3:
        medians += [(size, 3) for size in options.sizes_3d]
    for size, axes in medians:
        dark, bright = histograms(cases, size, axes)
        threshold = otsu(dark + bright)
        accuracy = (dark[: threshold + 1].sum() + bright[threshold + 1 :].sum()) / phases.sum()
        print_row(f"median {'×'.join([str(size)] * axes)}, then Otsu", threshold, f"{accuracy:.4f}")


if __name__ == "__main__":
    main()
