"""Default weights and sigmas, from the look of the prediction itself.

No fixed weight will do. One that clears speckle also erases the small lesions that a network was unsure of, and
close up the two look the same. What tells them apart is their number: specks are everywhere, and findings are few.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.special import softmax

# A speck is a connected piece of one label, no larger than a cube of this side.
_SPECK_SIDE = 3
# Specks for each voxel: from where they begin to count as noise, to where they surely are.
_SPECKLED = (5e-4, 2e-3)
# Neighbours must outweigh most specks by this much, and more would wear down the true shapes.
_HEADROOM, _MOST_SPECKS, _HEAVIEST = 1.3, 0.9, 8.0
# Against each rival, as a logit. A speck that the network is surer of is a finding, however many there are.
_SUREST_SPECK = 2.0
# In voxels, the radii between which structures become thick enough to be drawn to the image's edges.
_THICK = (3.0, 8.0)
_GENTLE_WEIGHT, _EDGE_WEIGHT = 0.025, 3.0
_REACH_IN_RADII = 0.15
_POSITION_SIGMA, _WIDEST_POSITION_SIGMA, _SMOOTHNESS_SIGMA = 1.5, 20.0, 1.0
_FEATURE_SIGMA, _EDGE_FEATURE_SIGMA = 1.0, 0.2
_SAMPLED_VOXELS = 2**18


@dataclass(frozen=True)
class Defaults:
    """Position sigmas are in typical voxels, and `feature_sigma` in probability or standard deviations."""

    appearance_weight: float
    position_sigma: float
    feature_sigma: float
    smoothness_weight: float
    smoothness_sigma: float = _SMOOTHNESS_SIGMA


def typical_voxel(shape: tuple[int, ...], spacing: np.ndarray) -> float:
    """The side of a voxel in the plane where they are finest."""
    sizes = np.sort(spacing[np.greater(shape, 1)] if max(shape) > 1 else spacing)[:2]
    return float(np.exp(np.log(sizes).mean()))


def choose_defaults(logits: np.ndarray, image_channels: int) -> Defaults:
    """For (C, *S) logits, with no `image_channels` if the reference is the posterior."""
    labels = most_likely_class(logits)
    in_speck, specks, radius = _survey(labels)
    noisy = float(np.interp(specks / labels.size, _SPECKLED, (0, 1)))
    against_speckle = noisy * _weight_against_speckle(logits, in_speck) / 2 if noisy else 0.0
    thick = (1 - noisy) * float(np.interp(radius, _THICK, (0, 1))) if image_channels else 0.0
    reach = min(max(radius * _REACH_IN_RADII, _POSITION_SIGMA), _WIDEST_POSITION_SIGMA)
    return Defaults(
        appearance_weight=max(_GENTLE_WEIGHT, against_speckle, thick * _EDGE_WEIGHT),
        position_sigma=_POSITION_SIGMA + thick * (reach - _POSITION_SIGMA),
        # Squared distances add up over the channels, and with many of them no two voxels would look alike.
        feature_sigma=(_FEATURE_SIGMA + thick * (_EDGE_FEATURE_SIGMA - _FEATURE_SIGMA)) * max(image_channels, 1) ** 0.5,
        smoothness_weight=max(_GENTLE_WEIGHT, against_speckle),
    )


def most_likely_class(logits: np.ndarray) -> np.ndarray:
    """`argmax(0)` as uint8, and several times faster, since it reads the memory in order."""
    winner, best = np.zeros(logits.shape[1:], np.uint8), logits[0].copy()
    for index, scores in enumerate(logits[1:], start=1):
        np.maximum(winner, (scores > best) * np.uint8(index), out=winner)
        np.maximum(best, scores, out=best)
    return winner


def _survey(labels: np.ndarray) -> tuple[np.ndarray, int, float]:
    """Which voxels lie in specks, how many specks there are, and the radius of the finest foreground label."""
    axes = max(sum(size > 1 for size in labels.shape), 1)
    in_speck, specks, radii = np.zeros(labels.shape, bool), 0, []
    for index, box in enumerate([(...,), *ndimage.find_objects(labels)]):
        if box is None:
            continue
        inside = labels[box] == index
        pieces = ndimage.label(inside)[0][inside]
        sizes = np.bincount(pieces, minlength=1)[1:]
        is_speck = sizes <= _SPECK_SIDE**axes
        in_speck[box][inside] = is_speck[pieces - 1]
        specks += int(is_speck.sum())
        if index:
            padded = np.pad(inside, [(int(size > 1),) * 2 for size in labels.shape])
            faces = sum(int(np.count_nonzero(np.diff(padded, axis=axis))) for axis in range(labels.ndim))
            # A label is fine if it is thin, like a vessel, or if half its pieces are small, like lesions.
            radii += [axes * len(pieces) / max(faces, 1), float(np.median(sizes)) ** (1 / axes) / 2]
    return in_speck, specks, min(radii, default=0.0)


def _weight_against_speckle(logits: np.ndarray, in_speck: np.ndarray) -> float:
    """The two kernels' total at which typical neighbours just overturn a speck."""
    flat = logits.reshape(len(logits), -1)
    specks, anywhere = (np.sort(_sample(flat, where), axis=0) for where in (np.flatnonzero(in_speck), None))
    lead = min(float(np.quantile(specks[-1] - specks[-2], _MOST_SPECKS)), _SUREST_SPECK + math.log(len(logits) - 1))
    second, first = softmax(anywhere, axis=0)[-2:].mean(1).tolist()
    # Each speck among the neighbours cancels the vote of another.
    vote = (first - second) * max(1 - 2 * float(in_speck.mean()), 0.5)
    return min(_HEADROOM * lead / max(vote, 1e-9), _HEAVIEST)


def _sample(flat: np.ndarray, voxels: np.ndarray | None) -> np.ndarray:
    count = flat.shape[1] if voxels is None else len(voxels)
    chosen = np.random.default_rng(0).integers(count, size=_SAMPLED_VOXELS) if count > _SAMPLED_VOXELS else slice(None)
    return flat[:, chosen if voxels is None else voxels[chosen]]
