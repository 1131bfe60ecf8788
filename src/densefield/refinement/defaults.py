"""Default weights and sigmas, from the look of the prediction itself.

No fixed weight will do. One that clears speckle also erases the small lesions that a network was unsure of, and
close up the two look the same. What tells them apart is their number: specks are everywhere, and findings are few.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from densefield.preprocessing.resampling import most_likely
from densefield.refinement.components import THICK_RADIUS, in_specks, survey

# Specks for each voxel: from where they begin to count as noise, to where they surely are.
_SPECKLED = (5e-4, 2e-3)
# The mean lead of a voxel's likeliest class. A network is sure of most voxels, so below these any speck is noise.
_UNSURE = (0.4, 0.6)
# Neighbours must outweigh most specks by this much, and more would wear down the true shapes.
_HEADROOM, _MOST_SPECKS, _HEAVIEST = 1.3, 0.9, 10.0
# Against each rival, as a logit. A speck that the network is surer of is a finding, however many there are.
_SUREST_SPECK = 2.2
# For thin structures: a sigma that reaches only the nearest voxels, and the weights to try with it.
_NARROW_SIGMA, _NARROW_FACTORS = 0.8, (1.4, 1.2, 1.0, 0.85, 0.7)
# Of a label's voxels outside its specks. Some of those are errors too: clumps, and specks that touch a true piece.
_TOLERATED_LOSS = 0.4
# In voxels, the radii between which structures become thick enough to be drawn to the image's edges.
_THICK = (3.0, THICK_RADIUS)
_EDGE_WEIGHT, _EDGE_FEATURE_SIGMA, _REACH_IN_RADII, _WIDEST_REACH = 3.0, 0.2, 0.15, 20.0
# A lattice over more probabilities than this takes many times longer than all the rest.
_MOST_COMPARED_CLASSES = 8
_SAMPLED_VOXELS = 2**18


@dataclass(frozen=True)
class Defaults:
    """Position sigmas are in typical voxels, and `feature_sigma` in probability or standard deviations."""

    appearance_weight: float = 0.025
    position_sigma: float = 1.5
    feature_sigma: float = 1.0
    smoothness_weight: float = 0.025
    smoothness_sigma: float = 1.0


@dataclass(frozen=True)
class WholeImage:
    """What blocks from the places that are not empty cannot tell of their image.

    Attributes:
        sample: (C, n) logits from all over it.
        share: How much of it is not empty.
        radius: Gives its `Survey.radius`, for which one small finding anywhere counts.
    """

    sample: np.ndarray
    share: float
    radius: Callable[[], float]


def typical_voxel(shape: tuple[int, ...], spacing: np.ndarray) -> float:
    """The side of a voxel in the plane where they are finest."""
    sizes = np.sort(spacing[np.greater(shape, 1)] if max(shape) > 1 else spacing)[:2]
    return float(np.exp(np.log(sizes).mean()))


def choose_defaults(
    logits: np.ndarray,
    image_channels: int,
    refine: Callable[[Defaults], np.ndarray],
    whole: WholeImage | None = None,
) -> Defaults:
    """For (C, *S) logits, with no `image_channels` if the reference is the posterior. `refine` gives new logits.

    The logits may be only some blocks of a `whole` image.
    """
    # Squared distances add up over the channels, and with many of them no two voxels would look alike.
    gentle = Defaults(feature_sigma=math.sqrt(max(image_channels, 1)))
    if not image_channels and len(logits) > _MOST_COMPARED_CLASSES:
        gentle = replace(gentle, appearance_weight=0.0)
    if len(logits) == 1:
        return gentle
    labels, flat = most_likely(logits), logits.reshape(len(logits), -1)
    anywhere, share = (whole.sample, whole.share) if whole else (_sample(flat, None), 1.0)
    found = survey(labels, share)
    if found.specks is not None:
        second, first = softmax(np.sort(anywhere, axis=0), axis=0)[-2:].mean(1).tolist()
        noisy = max(np.interp(found.specks, _SPECKLED, (0, 1)), np.interp(first - second, _UNSURE, (1, 0)))
        if noisy:
            # Where specks abound, those that touch a piece at a corner are specks too, and not its oblique part.
            wrong = in_specks(labels, through_corners=found.specks <= _SPECKLED[0] and not found.is_crowded)
            weight = float(noisy) * _weight_against(wrong, flat, first - second, share)
            if found.is_crowded:
                return _weighted(gentle, weight)
            return _tried_out(gentle, weight, labels, wrong, lambda one: most_likely(refine(one)) != labels)
    return _towards_edges(gentle, whole.radius() if whole else found.radius) if image_channels else gentle


def _towards_edges(gentle: Defaults, radius: float) -> Defaults:
    def blend(thin: float, thick: float) -> float:
        return float(np.interp(radius, _THICK, (thin, thick)))

    return replace(
        gentle,
        appearance_weight=blend(gentle.appearance_weight, _EDGE_WEIGHT),
        position_sigma=min(max(radius * _REACH_IN_RADII, gentle.position_sigma), _WIDEST_REACH),
        feature_sigma=gentle.feature_sigma * blend(1, _EDGE_FEATURE_SIGMA),
    )


def _weight_against(wrong: np.ndarray, flat: np.ndarray, margin: float, share: float) -> float:
    """The two kernels' total at which neighbours of a typical `margin` just overturn a speck."""
    specks = np.sort(_sample(flat, np.flatnonzero(wrong)), axis=0)
    lead = min(float(np.quantile(specks[-1] - specks[-2], _MOST_SPECKS)), _SUREST_SPECK + math.log(len(flat) - 1))
    # Each speck among the neighbours cancels the vote of another.
    vote = margin * max(1 - 2 * share * float(wrong.mean()), 0.5)
    return min(_HEADROOM * lead / max(vote, 1e-9), _HEAVIEST)


def _weighted(base: Defaults, total: float) -> Defaults:
    share = 0.5 if base.appearance_weight else 0.0
    return replace(base, appearance_weight=share * total, smoothness_weight=(1 - share) * total)


def _tried_out(
    gentle: Defaults, weight: float, labels: np.ndarray, wrong: np.ndarray, changes: Callable[[Defaults], np.ndarray]
) -> Defaults:
    """The weight, unless it erases thin structures with the specks. Then whatever best removes the specks alone."""
    usual = _weighted(gentle, weight)
    changed = changes(usual)
    had, lost = (np.bincount(labels[voxels & ~wrong], minlength=int(labels.max()) + 1) for voxels in (True, changed))
    if (lost <= _TOLERATED_LOSS * had).all():
        return usual
    narrow = replace(gentle, position_sigma=_NARROW_SIGMA, smoothness_sigma=_NARROW_SIGMA)
    others = (gentle, *(_weighted(narrow, factor * weight) for factor in _NARROW_FACTORS))
    mistakes = {
        one: int(np.count_nonzero((changed if one is usual else changes(one)) != wrong)) for one in (*others, usual)
    }
    return min(mistakes, key=mistakes.__getitem__)


def _sample(flat: np.ndarray, voxels: np.ndarray | None) -> np.ndarray:
    count = flat.shape[1] if voxels is None else len(voxels)
    chosen = np.random.default_rng(0).integers(count, size=_SAMPLED_VOXELS) if count > _SAMPLED_VOXELS else slice(None)
    return flat[:, chosen if voxels is None else voxels[chosen]]
