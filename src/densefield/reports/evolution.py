"""What the CNN and the CRF make of one slice as training goes on, as in Posterior-CRF's figure 9."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_rgb

from densefield.reports.figures import GREY, PAGE_PALETTE, evenly, label_colours, page_legend
from densefield.reports.pages import as_png_url

_MOST_EPOCHS = 6


@dataclass(frozen=True, kw_only=True)
class Evolution:
    """`truth` is (y, x) class indices, and `aspect` a voxel's height over its width.

    `cnn` and `crf` are uint8 (epochs, 2, y, x): the likeliest foreground class, and the probability of any
    foreground, from 0 to 255.
    """

    truth: np.ndarray
    steps: Sequence[int]
    cnn: np.ndarray
    crf: np.ndarray
    crf_attached: Sequence[bool]
    label_values: Sequence[int]
    label_names: Sequence[str]
    aspect: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Frames:
    """Each row has a data URL for each step, or None before the CRF was attached. `shape` is width over height."""

    truth: str
    steps: Sequence[int]
    rows: dict[str, list[str | None]]
    shape: float
    labels: Sequence[tuple[str, str]]


def draw_evolution(evolution: Evolution) -> Frames:
    colours = label_colours(evolution.label_values[1:], PAGE_PALETTE)
    # Ignored voxels have an index beyond the classes', which is clipped to the grey.
    palette = np.array([(0, 0, 0), *(colour[:3] for colour in colours.values()), to_rgb(GREY)])

    def frame(classes: np.ndarray, certainty: np.ndarray) -> str:
        shaded = palette.take(classes, axis=0, mode="clip") * certainty[..., None]
        return as_png_url(np.rint(shaded).astype(np.uint8))

    epochs = _epochs_to_show(evolution.crf_attached)
    rows: dict[str, list[str | None]] = {"CNN": [frame(*evolution.cnn[epoch]) for epoch in epochs]}
    if any(evolution.crf_attached):
        rows["CRF"] = []
        for epoch in epochs:
            url = None
            if evolution.crf_attached[epoch]:
                url = frame(*evolution.crf[epoch])
            rows["CRF"].append(url)
    height, width = evolution.truth.shape
    return Frames(
        truth=frame(evolution.truth, np.array(255)),
        steps=[evolution.steps[epoch] for epoch in epochs],
        rows=rows,
        shape=width / (height * evolution.aspect),
        labels=page_legend(colours, dict(zip(evolution.label_values, evolution.label_names, strict=True))),
    )


def _epochs_to_show(attached: Sequence[bool]) -> list[int]:
    """The first, the first with the CRF, the last, and some between."""
    first_with_crf = int(np.argmax(attached))
    with_crf = range(first_with_crf, len(attached))
    most_before = max(_MOST_EPOCHS // 2, _MOST_EPOCHS - len(with_crf))
    before = evenly(range(first_with_crf), most_before)
    return before + evenly(with_crf, _MOST_EPOCHS - len(before))
