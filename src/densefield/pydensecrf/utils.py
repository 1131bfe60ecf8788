"""pydensecrf's helpers, which make unary energies and pairwise features."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from densefield.engine.memory import aligned_empty
from densefield.engine.threads import for_blocks
from densefield.pydensecrf.arguments import as_count, as_real, as_sigmas, check_finite
from densefield.pydensecrf.terms import divide_by_sigmas, positions

# Cubic resizing takes probabilities some way outside 0 to 1. Logits and grey levels go further.
_OVERSHOOT = 0.5


def unary_from_softmax(sm: ArrayLike, scale: float | None = None, clip: float | None = 1e-5) -> np.ndarray:
    """−log p as (labels, points), from (labels, *S) probabilities. They need not sum to one.

    `scale` blends them with the uniform distribution, of which it leaves 1 − scale. Then they are held between
    `clip` and 1. With `clip=None` a zero becomes an infinite energy, which rules its label out.

    Scores far outside 0 to 1 are clipped with a warning, or refused if that would make them all alike.

    >>> unary_from_softmax([[[0.5, 1.0]], [[0.5, 0.0]]]).shape
    (2, 2)
    """
    probabilities = np.atleast_1d(as_real("sm", sm))
    probabilities = probabilities.astype(np.result_type(probabilities, np.float32), copy=False)
    if scale is not None and not 0 < scale <= 1:
        raise ValueError(f"scale is {scale!r}; expected a number above 0 and up to 1, or None.")
    if clip is not None and not 0 <= clip < 1:
        raise ValueError(f"clip is {clip!r}; expected a number from 0 up to, but not including, 1, or None.")
    energy = aligned_empty(probabilities.shape, np.float32)

    def fill(labels: slice) -> tuple[float, float]:
        """Returns the range of these labels' probabilities before clipping."""
        block = probabilities[labels]
        if scale is not None:
            block = scale * block + np.float64((1 - scale) / len(probabilities))
        extremes = block.min(), block.max()
        if clip is not None:
            block = block.clip(clip, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            np.log(block, out=energy[labels])
        np.negative(energy[labels], out=energy[labels])
        return extremes

    extremes = np.array(for_blocks(fill, len(energy), energy.size))
    check_finite("sm", extremes)
    _check_probabilities(sm, extremes.min(), extremes.max(), clip)
    return energy.reshape(len(energy), -1)


def _check_probabilities(sm: ArrayLike, least: float, greatest: float, clip: float | None) -> None:
    """Warn of scores that are no probabilities, or refuse them if no order of the labels would be left."""
    if clip is None:
        overshoots = False
        is_unusable = least < 0
    else:
        overshoots = least < -_OVERSHOOT or greatest > 1 + _OVERSHOOT
        clipped_alike = greatest <= clip or least >= 1
        is_unusable = 0 < greatest <= clip or (overshoots and clipped_alike)
    if overshoots or is_unusable:
        message = (
            f"sm runs from {np.min(sm):.3g} to {np.max(sm):.3g}; expected probabilities, from 0 to 1. "
            "Take the softmax of logits, and divide other scores by their sum over the labels."
        )
        if is_unusable:
            raise ValueError(message)
        warnings.warn(f"{message} They are clipped, as in pydensecrf.", stacklevel=3)


def unary_from_labels(labels: ArrayLike, n_labels: int, gt_prob: float, zero_unsure: bool = True) -> np.ndarray:
    """−log p as (n_labels, points), where a point's own label has `gt_prob` and the others share the rest.

    With `zero_unsure` the labels run from 1 to `n_labels`, and 0 gives them all the same probability.

    >>> unary_from_labels([[1, 2, 0]], n_labels=2, gt_prob=0.7).shape
    (2, 3)
    """
    flat_labels = as_real("labels", labels).ravel()
    count = as_count("n_labels", n_labels)
    if not 0 < gt_prob < 1:
        raise ValueError(f"gt_prob is {gt_prob!r}; expected a number above 0 and below 1.")
    first = 1 if zero_unsure else 0
    last = first + count - 1
    in_range = 0 <= flat_labels.min() <= flat_labels.max() <= last
    if not in_range or (flat_labels.dtype.kind == "f" and (flat_labels % 1).any()):
        raise ValueError(
            f"labels run from {flat_labels.min()} to {flat_labels.max()}; expected whole numbers from 0 to {last}. "
            "Renumber them, for example with np.unique(labels, return_inverse=True)."
        )
    energy_by_label = np.full((count, last + 1), math.log(count), np.float32)
    other_prob = (1 - gt_prob) / max(count - 1, 1)
    energy_by_label[:, first:] = -np.log(np.where(np.eye(count, dtype=bool), gt_prob, other_prob))
    return energy_by_label.take(flat_labels.astype(np.intp), axis=1)


def softmax_to_unary(sm: ArrayLike, GT_PROB: float = 1) -> np.ndarray:
    """The older name of `unary_from_softmax`, which does not clip."""
    scale = None if GT_PROB == 1 else GT_PROB
    return unary_from_softmax(sm, scale, clip=None)


def compute_unary(labels: ArrayLike, M: int, GT_PROB: float = 0.5) -> np.ndarray:
    """The older name of `unary_from_labels`."""
    return unary_from_labels(labels, M, GT_PROB)


def create_pairwise_gaussian(sdims: ArrayLike, shape: Sequence[int]) -> np.ndarray:
    """(axes, points) positions over their sigmas. `sdims` is in voxels, and in the order of `shape`.

    >>> create_pairwise_gaussian((1, 2), (2, 3)).tolist()
    [[0.0, 0.0, 0.0, 1.0, 1.0, 1.0], [0.0, 0.5, 1.0, 0.0, 0.5, 1.0]]
    """
    grid = [as_count("A length in shape", length) for length in as_real("shape", shape, axes=1).tolist()]
    return divide_by_sigmas(positions(grid), as_sigmas("sdims", sdims, len(grid)), grid)


def create_pairwise_bilateral(sdims: ArrayLike, schan: ArrayLike, img: ArrayLike, chdim: int = -1) -> np.ndarray:
    """(axes + channels, points) positions and channels over their sigmas, in voxels and in the image's units.

    `chdim` is the image's axis of channels. −1 means that it has none, and not that it is the last.

    >>> create_pairwise_bilateral((80, 80), 13, np.zeros((4, 5, 3)), chdim=2).shape
    (5, 20)
    """
    image = as_real("img", img)
    fewest_axes = 1 if chdim == -1 else 2
    if image.ndim < fewest_axes or not -image.ndim <= chdim < image.ndim:
        raise ValueError(f"chdim is {chdim} but img has shape {image.shape}; give its channels' axis, or -1 for none.")
    check_finite("img", image)
    if chdim == -1:
        image = image[None]
        chdim = 0
    channels = np.moveaxis(image, chdim, 0)
    grid = channels.shape[1:]
    position_sigmas = as_sigmas("sdims", sdims, len(grid), forgive="too few")
    channel_sigmas = as_sigmas("schan", schan, len(channels), forgive="too few")
    sigmas = np.append(position_sigmas, channel_sigmas)
    return divide_by_sigmas([*positions(grid), *channels], sigmas, grid)
