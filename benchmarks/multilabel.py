"""Sixteen masks in one call, against a call for each.

DENSEFIELD_DATA=FOLDER python benchmarks/multilabel.py
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from printing import print_header, print_row
from real_data import data_folder
from scipy.special import expit
from torch.nn.functional import interpolate

import densefield
from densefield.cli.allocator import keep_freed_memory

MASKS = 16
SETTINGS = {
    "appearance_weight": 4,
    "position_sigma": 20,
    "feature_sigma": 10,
    "smoothness_weight": 1,
    "smoothness_sigma": 1,
}


def best_time(call: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    times = []
    for _ in range(7):
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
    return min(times), result


def compare(title: str, run: Callable[[np.ndarray, bool], np.ndarray], masks: np.ndarray) -> None:
    apart, expected = best_time(lambda: np.concatenate([run(mask[None], False) for mask in masks]))
    together, found = best_time(lambda: run(masks, True))
    cells = f"{1000 * apart:.1f}", f"{1000 * together:.1f}", f"{apart / together:.1f}×"
    print_row(title, masks.shape[-1], *cells, f"{np.abs(found - expected).max():.0e}")


def compare_on(photo: np.ndarray, side: int) -> None:
    image = interpolate(torch.from_numpy(photo).float()[None], (side, side), mode="bilinear", antialias=True)
    coarse = 3 * torch.randn(1, MASKS, 8, 8, generator=torch.Generator().manual_seed(0))
    logits = interpolate(coarse, (side, side), mode="bicubic")[0].numpy()
    layers = [densefield.DenseCRF(1, reference="image", multilabel=shares, **SETTINGS) for shares in (False, True)]

    def layer(masks: np.ndarray, together: bool) -> np.ndarray:
        with torch.no_grad():
            return layers[together](torch.from_numpy(masks)[None], image)[0].numpy()

    def refine_with(**settings: float) -> Callable[[np.ndarray, bool], np.ndarray]:
        return lambda masks, together: densefield.refine(masks, image[0], multilabel=together, **settings)

    compare("the layer", layer, logits)
    compare("`refine` with settings", refine_with(**SETTINGS), expit(logits))
    compare("`refine` with its defaults", refine_with(), expit(logits))


def main() -> None:
    keep_freed_memory()
    photo = densefield.read_image(data_folder("formats/") / "formats/jpeg/Landscape_1.jpg").data
    print_header("interface", "side", "sixteen calls (ms)", "one call (ms)", "speed-up", "largest difference")
    for side in (128, 512, 1024):
        compare_on(photo, side)


if __name__ == "__main__":
    main()
