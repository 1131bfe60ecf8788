"""Discs and volumes of them, with strokes or painted slices, as users label sparsely."""

import json

import numpy as np
from small_scans import save

from densefield.datasets.strokes import draw_strokes

UNLABELLED = 9


def disc(seed, shape=(48, 48)):
    """A uint8 image of a bright disc, or of a cylinder of such slices, and its mask."""
    generator = np.random.default_rng(seed)
    y, x = np.indices(shape)[-2:]
    centre = generator.uniform(0.4, 0.6, 2) * shape[-2:]
    mask = (np.hypot(y - centre[0], x - centre[1]) < 0.27 * shape[-1]).astype(np.uint8)
    return (60 + 100 * mask + generator.integers(0, 30, shape)).astype(np.uint8), mask


def strokes_of(mask, seed=0, unlabelled=UNLABELLED):
    return draw_strokes(mask, unlabelled, np.random.default_rng(seed), drawn=0.6)


def write_cases(folder, kinds):
    """A case of each kind, "strokes", "dense" or "none", with a dataset.json that names the unlabelled value."""
    for seed, kind in enumerate(kinds):
        image, mask = disc(seed)
        save(folder / f"images/{seed:02}.png", image)
        if kind != "none":
            save(folder / f"masks/{seed:02}.png", mask if kind == "dense" else strokes_of(mask, seed))
    labels = {"background": 0, "disc": 1, "ignore": UNLABELLED}
    (folder / "dataset.json").write_text(json.dumps({"channel_names": {}, "labels": labels}))
    return folder
