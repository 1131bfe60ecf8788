"""Choose default weights and sigmas from the look of the prediction itself.

No fixed weight will do. One that clears speckle also erases the small lesions that a network was unsure of, and
close up the two look the same. What tells them apart is their number: specks are everywhere, and findings are few.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from densefield.preprocessing.resampling import most_likely
from densefield.refinement.blur import blur_of
from densefield.refinement.components import THICK_RADIUS, component_statistics, speck_mask
from densefield.refinement.options import USUAL_ITERATIONS

# Specks for each voxel: from where they begin to count as noise, to where they surely are.
_NOISY_DENSITIES = (5e-4, 2e-3)
# The mean margin of a voxel's likeliest class. A network is sure of most voxels, so below these any speck is noise.
_UNSURE_MARGINS = (0.4, 0.6)

# Neighbours must outweigh this share of the specks, by this factor. More would wear down the true shapes.
_OVERTURNED_SHARE = 0.9
_HEADROOM = 1.3
_HEAVIEST = 10.0
# Against each rival, as a logit. A speck that the network is surer of is a finding, however many there are.
_SUREST_SPECK = 2.2

# For thin structures: a sigma that reaches only the nearest voxels, and the factors on the weight to try with it.
_NARROW_SIGMA = 0.8
_NARROW_FACTORS = (1.4, 1.2, 1.0, 0.85, 0.7)
# The share of a label's voxels outside its specks that may change. Some of those are errors too: clumps, and specks
# that touch a true structure.
_TOLERATED_LOSS = 0.4

# In voxels, the radii between which structures become thick enough to be drawn to the image's edges.
_THICK_RADII = (3.0, THICK_RADIUS)
_EDGE_WEIGHT = 3.0
_EDGE_FEATURE_SIGMA = 0.2
_POSITION_SIGMA_IN_RADII = 0.15
_WIDEST_POSITION_SIGMA = 20.0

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
    balance: float | None = None
    iterations: int = USUAL_ITERATIONS


# Their position sigmas are in widths of the prediction's blur.
_COARSE_IN_COLOUR = Defaults(
    appearance_weight=8.0,
    position_sigma=4.0,
    feature_sigma=0.07,
    smoothness_weight=7.0,
    smoothness_sigma=0.3,
    balance=1.0,
    iterations=8,
)
_COARSE_IN_GREY = Defaults(
    appearance_weight=2.5,
    position_sigma=2.5,
    feature_sigma=0.05,
    smoothness_weight=2.75,
    smoothness_sigma=0.11,
    balance=1.0,
    iterations=8,
)


@dataclass(frozen=True)
class WholeImage:
    """What blocks from the places that are not empty cannot tell of their image.

    Attributes:
        sample: (C, n) logits from all over it.
        share: How much of it is not empty.
        radius: Measures its `ComponentStatistics.radius`, for which one small finding anywhere counts.
    """

    sample: np.ndarray
    share: float
    radius: Callable[[], float]


def choose_defaults(
    logits: np.ndarray,
    image_channels: int,
    refine: Callable[[Defaults], np.ndarray],
    whole: WholeImage | None,
    fine_axes: Sequence[int],
    stride: float,
) -> Defaults:
    """Choose the defaults for (C, *S) logits, which may be only some blocks of a `whole` image.

    Args:
        image_channels: 0 if the appearance kernel does not compare the image.
        refine: Returns the logits that some defaults lead to.
        fine_axes, stride: As for `blur_of`.
    """
    # Squared distances add up over the channels, and with many of them no two voxels would look alike.
    gentle = Defaults(feature_sigma=math.sqrt(max(image_channels, 1)))
    if image_channels == 0 and len(logits) > _MOST_COMPARED_CLASSES:
        gentle = replace(gentle, appearance_weight=0.0)
    if len(logits) == 1:
        return gentle

    classes = most_likely(logits)
    if image_channels:
        blur = blur_of(logits, classes, fine_axes, stride)
        if blur:
            return _against_blur(blur, image_channels)

    flat_logits = logits.reshape(len(logits), -1)
    if whole is None:
        sample = flat_logits[:, _sampled_indices(classes.size)]
        share = 1.0
    else:
        sample = whole.sample
        share = whole.share
    statistics = component_statistics(classes, share)

    density = statistics.speck_density
    if density is not None:
        margin = _mean_margin(sample)
        noisiness = max(np.interp(density, _NOISY_DENSITIES, (0, 1)), np.interp(margin, _UNSURE_MARGINS, (1, 0)))
        if noisiness > 0:
            # Where specks abound, those that touch a structure at a corner are specks too, and not its oblique part.
            specks_abound = density > _NOISY_DENSITIES[0] or statistics.is_crowded
            specks = speck_mask(classes, through_corners=not specks_abound)
            weight = float(noisiness) * _weight_against(specks, flat_logits, margin, share)
            if statistics.is_crowded:
                return _with_total_weight(gentle, weight)
            return _best_by_trial(gentle, weight, classes, specks, refine)

    if image_channels == 0:
        return gentle
    if whole is None:
        return _towards_edges(gentle, statistics.radius)
    return _towards_edges(gentle, whole.radius())


def typical_voxel(shape: tuple[int, ...], spacing: np.ndarray) -> float:
    """The side of a voxel in the plane where they are finest."""
    if max(shape) > 1:
        spacing = spacing[np.greater(shape, 1)]
    finest = np.sort(spacing)[:2]
    return float(np.exp(np.log(finest).mean()))


def _sampled_indices(count: int) -> np.ndarray | slice:
    if count <= _SAMPLED_VOXELS:
        return slice(None)
    return np.random.default_rng(0).integers(count, size=_SAMPLED_VOXELS)


def _mean_margin(logits: np.ndarray) -> float:
    """How much more probable a voxel's likeliest class is than the next, on average over (C, n) logits."""
    ascending = softmax(np.sort(logits, axis=0), axis=0)
    second, first = ascending[-2:].mean(1).tolist()
    return first - second


def _weight_against(specks: np.ndarray, flat_logits: np.ndarray, margin: float, share: float) -> float:
    """The total weight of the two kernels at which neighbours of a typical `margin` just overturn a speck."""
    voxels = np.flatnonzero(specks)
    ascending = np.sort(flat_logits[:, voxels[_sampled_indices(len(voxels))]], axis=0)
    speck_margin = float(np.quantile(ascending[-1] - ascending[-2], _OVERTURNED_SHARE))
    speck_margin = min(speck_margin, _SUREST_SPECK + math.log(len(flat_logits) - 1))
    # Each speck among the neighbours cancels the vote of another.
    vote = margin * max(1 - 2 * share * float(specks.mean()), 0.5)
    return min(_HEADROOM * speck_margin / max(vote, 1e-9), _HEAVIEST)


def _with_total_weight(defaults: Defaults, total: float) -> Defaults:
    """Share a weight evenly among the kernels that act."""
    if defaults.appearance_weight == 0:
        return replace(defaults, smoothness_weight=total)
    return replace(defaults, appearance_weight=total / 2, smoothness_weight=total / 2)


def _best_by_trial(
    gentle: Defaults, weight: float, classes: np.ndarray, specks: np.ndarray, refine: Callable[[Defaults], np.ndarray]
) -> Defaults:
    """Take the weight, unless it erases thin structures with the specks. Then take what best removes specks alone."""

    def changed_by(defaults: Defaults) -> np.ndarray:
        return most_likely(refine(defaults)) != classes

    usual = _with_total_weight(gentle, weight)
    changed = changed_by(usual)
    class_count = int(classes.max()) + 1
    structure_voxels = np.bincount(classes[~specks], minlength=class_count)
    lost_voxels = np.bincount(classes[changed & ~specks], minlength=class_count)
    if (lost_voxels <= _TOLERATED_LOSS * structure_voxels).all():
        return usual

    narrow = replace(gentle, position_sigma=_NARROW_SIGMA, smoothness_sigma=_NARROW_SIGMA)
    candidates = [gentle] + [_with_total_weight(narrow, factor * weight) for factor in _NARROW_FACTORS]
    mistakes = {candidate: np.count_nonzero(changed_by(candidate) != specks) for candidate in candidates}
    mistakes[usual] = np.count_nonzero(changed != specks)
    return min(mistakes, key=lambda candidate: mistakes[candidate])


def _against_blur(blur: float, image_channels: int) -> Defaults:
    """Let each voxel follow those around it that look the same. Colours tell more of that than greys do."""
    defaults = _COARSE_IN_GREY if image_channels == 1 else _COARSE_IN_COLOUR
    return replace(
        defaults,
        position_sigma=defaults.position_sigma * blur,
        feature_sigma=defaults.feature_sigma * math.sqrt(image_channels),
        smoothness_sigma=defaults.smoothness_sigma * blur,
    )


def _towards_edges(gentle: Defaults, radius: float) -> Defaults:
    """The thicker the structures are, the more the appearance kernel draws them to the image's edges."""

    def by_radius(thin: float, thick: float) -> float:
        return float(np.interp(radius, _THICK_RADII, (thin, thick)))

    position_sigma = max(radius * _POSITION_SIGMA_IN_RADII, gentle.position_sigma)
    return replace(
        gentle,
        appearance_weight=by_radius(gentle.appearance_weight, _EDGE_WEIGHT),
        position_sigma=min(position_sigma, _WIDEST_POSITION_SIGMA),
        feature_sigma=gentle.feature_sigma * by_radius(1, _EDGE_FEATURE_SIGMA),
    )
