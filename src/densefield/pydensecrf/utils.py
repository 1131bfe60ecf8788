"""pydensecrf's helpers, which make unary energies and pairwise features."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from densefield.pydensecrf.arguments import as_count, as_real, as_sigmas, check_finite
from densefield.pydensecrf.features import over_sigmas, positions

# Cubic resizing takes probabilities some way outside 0 to 1. Logits and grey levels go further.
_OVERSHOOT = 0.5


def unary_from_softmax(sm: ArrayLike, scale: float | None = None, clip: float | None = 1e-5) -> np.ndarray:
    """−log p as (labels, points), from (labels, *S) probabilities. They need not sum to one.

    `scale` blends them with the uniform distribution, of which it leaves 1 − scale. Then they are held between
    `clip` and 1. With `clip=None` a zero becomes an infinite energy, which rules its label out.
    """
    probabilities = np.atleast_1d(as_real("sm", sm))
    probabilities = probabilities.astype(np.result_type(probabilities, np.float32), copy=False)
    check_finite("sm", probabilities)
    if scale is not None:
        if not 0 < scale <= 1:
            raise ValueError(f"scale is {scale!r}; expected a number above 0 and up to 1, or None.")
        probabilities = scale * probabilities + np.float64((1 - scale) / len(probabilities))
    if clip is not None and not 0 <= clip < 1:
        raise ValueError(f"clip is {clip!r}; expected a number from 0 up to, but not including, 1, or None.")
    least, greatest = probabilities.min(), probabilities.max()
    overshoots = clip is not None and (least < -_OVERSHOOT or greatest > 1 + _OVERSHOOT)
    is_lost = (
        least < 0 if clip is None else 0 < greatest <= clip or (overshoots and not (clip < greatest and least < 1))
    )
    if overshoots or is_lost:
        message = (
            f"sm runs from {np.min(sm):.3g} to {np.max(sm):.3g}; expected probabilities, from 0 to 1. "
            "Take the softmax of logits, and divide other scores by their sum over the labels."
        )
        if is_lost:
            raise ValueError(message)
        warnings.warn(f"{message} They are clipped, as in pydensecrf.", stacklevel=2)
    with np.errstate(divide="ignore"):
        logarithms = np.log(probabilities if clip is None else probabilities.clip(clip, 1))
    return np.negative(logarithms, dtype=np.float32, order="C").reshape(len(probabilities), -1)


def unary_from_labels(labels: ArrayLike, n_labels: int, gt_prob: float, zero_unsure: bool = True) -> np.ndarray:
    """−log p as (n_labels, points), where a point's own label has `gt_prob` and the others share the rest.

    With `zero_unsure` the labels run from 1 to `n_labels`, and 0 gives them all the same probability.
    """
    given, count, first = as_real("labels", labels).ravel(), as_count("n_labels", n_labels), int(bool(zero_unsure))
    if not 0 < gt_prob < 1:
        raise ValueError(f"gt_prob is {gt_prob!r}; expected a number above 0 and below 1.")
    last = count - 1 + first
    if not 0 <= given.min() <= given.max() <= last or (given.dtype.kind == "f" and (given % 1).any()):
        raise ValueError(
            f"labels run from {given.min()} to {given.max()}; expected whole numbers from 0 to {last}. "
            "Renumber them, for example with np.unique(labels, return_inverse=True)."
        )
    by_label = np.full((count, last + 1), math.log(count), np.float32)
    other = (1 - gt_prob) / max(count - 1, 1)
    by_label[:, first:] = -np.log(np.where(np.eye(count, dtype=bool), gt_prob, other))
    return by_label.take(given.astype(np.intp), axis=1)


def softmax_to_unary(sm: ArrayLike, GT_PROB: float = 1) -> np.ndarray:
    """The older name of `unary_from_softmax`, which does not clip."""
    return unary_from_softmax(sm, None if GT_PROB == 1 else GT_PROB, None)


def compute_unary(labels: ArrayLike, M: int, GT_PROB: float = 0.5) -> np.ndarray:
    """The older name of `unary_from_labels`."""
    return unary_from_labels(labels, M, GT_PROB)


def create_pairwise_gaussian(sdims: ArrayLike, shape: Sequence[int]) -> np.ndarray:
    """(axes, points) positions over their sigmas, both in the order of `shape`."""
    grid = [as_count("A length in shape", length) for length in as_real("shape", shape, axes=1).tolist()]
    return over_sigmas(positions(grid), as_sigmas("sdims", sdims, len(grid)), grid)


def create_pairwise_bilateral(sdims: ArrayLike, schan: ArrayLike, img: ArrayLike, chdim: int = -1) -> np.ndarray:
    """(axes + channels, points) positions and channels over their sigmas.

    `chdim` is the image's axis of channels. −1 means that it has none, and not that it is the last.
    """
    image = as_real("img", img)
    if image.ndim < (1 if chdim == -1 else 2) or not -image.ndim <= chdim < image.ndim:
        raise ValueError(f"chdim is {chdim} but img has shape {image.shape}; give its channels' axis, or -1 for none.")
    check_finite("img", image)
    channels = image[None] if chdim == -1 else np.moveaxis(image, chdim, 0)
    grid = channels.shape[1:]
    in_position = as_sigmas("sdims", sdims, len(grid), forgive="too few")
    sigmas = np.append(in_position, as_sigmas("schan", schan, len(channels), forgive="too few"))
    return over_sigmas([*positions(grid), *channels], sigmas, grid)
