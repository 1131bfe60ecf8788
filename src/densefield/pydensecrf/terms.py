"""The terms of a model's energy, as the engine takes them.

A unary energy becomes logits. A pairwise term becomes a filter, and a matrix that mixes its messages.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from densefield.engine.lattice import ArrayLattice, senders_in_reach
from densefield.engine.mean_field import ArrayFilter
from densefield.engine.memory import aligned_empty
from densefield.engine.normalization import NormalizedFilter
from densefield.engine.threads import for_blocks, thread_count
from densefield.options.crf import Normalization
from densefield.pydensecrf.arguments import as_batch_of_one, as_float32, as_real, check_finite

# A kept filter takes up to about 100 bytes a point.
_MOST_KEPT_POINTS = 2**19


class Unary:
    """What `DenseCRF.setUnary` takes. It holds a copy of its input, and may serve several CRFs."""

    def __init__(self, energy: np.ndarray) -> None:
        self.logits = aligned_empty(energy.shape, np.float32)
        energy = np.atleast_1d(energy)
        logits = np.atleast_1d(self.logits)

        def negate(labels: slice) -> bool:
            with np.errstate(over="ignore", invalid="ignore"):
                np.negative(energy[labels], out=logits[labels], dtype=np.float32)
                return math.isfinite(logits[labels].min()) and math.isfinite(logits[labels].max())

        self._is_finite = all(for_blocks(negate, len(energy), energy.size))

    def check(self) -> None:
        """Require that each point's largest logit is finite. The logits must have the right shape already."""
        if self._is_finite:
            return
        usable = np.isfinite(self.logits.max(0))
        if usable.all():
            return
        raise ValueError(
            f"The unary energy holds NaN, -inf, or +inf for every label, at {np.count_nonzero(~usable):,} of "
            f"{usable.size:,} points. Each point needs a label of finite energy: replace NaN, and clip "
            "probabilities as utils.unary_from_softmax does."
        )


class ConstUnary(Unary):
    """The energy `u`, (labels, points): −log p. It may be +inf, for a label that is ruled out.

    For example, `crf.setUnary(ConstUnary(-np.log(probabilities)))`.
    """

    def __init__(self, u: ArrayLike) -> None:
        super().__init__(as_real("The unary energy", u))


class LogisticUnary(Unary):
    """The energy `L @ f`, from (labels, K) weights and (K, points) features.

    `crf.setUnary(LogisticUnary(L, f))` is the same as `crf.setUnaryEnergy(L, f)`.
    """

    def __init__(self, L: ArrayLike, f: ArrayLike) -> None:
        weights = as_float32("L", L, axes=2)
        features = as_float32("f", f)
        if features.ndim < 2 or len(features) != weights.shape[1]:
            raise ValueError(
                f"L has shape {weights.shape} and f has shape {features.shape}; expected (labels, K) and (K, points)."
            )
        check_finite("L", weights)
        check_finite("f", features)
        with np.errstate(over="ignore", invalid="ignore"):
            super().__init__(np.tensordot(weights, features, axes=1))


class KernelType(IntEnum):
    """Which of a kernel's parameters pydensecrf's C++ could learn. Inference is the same for all."""

    CONST_KERNEL = 0
    DIAG_KERNEL = 1
    FULL_KERNEL = 2


class NormalizationType(IntEnum):
    """With n = K(1), in order: K(Q), K(Q/n), K(Q)/n and K(Q/√n)/√n."""

    NO_NORMALIZATION = 0
    NORMALIZE_BEFORE = 1
    NORMALIZE_AFTER = 2
    NORMALIZE_SYMMETRIC = 3


_ENGINE_NAMES: dict[NormalizationType, Normalization] = {
    NormalizationType.NO_NORMALIZATION: "none",
    NormalizationType.NORMALIZE_AFTER: "mean",
    NormalizationType.NORMALIZE_SYMMETRIC: "symmetric",
}


def build_position_filter(grid: tuple[int, int], sigmas: np.ndarray, normalization: NormalizationType) -> ArrayFilter:
    """An image's filter over position alone. The latest two are kept, as most programs ask for the same again."""
    if math.prod(grid) > _MOST_KEPT_POINTS:
        return build_image_filter(grid, [], sigmas, normalization)
    return _kept_position_filter(grid, tuple(sigmas.tolist()), normalization, thread_count())


@lru_cache(maxsize=2)
def _kept_position_filter(
    grid: tuple[int, int], sigmas: tuple[float, ...], normalization: NormalizationType, threads: int
) -> ArrayFilter:
    """`threads` only tells filters apart, as their last bits depend on it."""
    return build_image_filter(grid, [], np.array(sigmas), normalization)


def build_image_filter(
    grid: tuple[int, int], channels: list[np.ndarray], sigmas: np.ndarray, normalization: NormalizationType
) -> ArrayFilter:
    # x comes first, as in pydensecrf: the lattice's approximation depends on the features' order.
    features = divide_by_sigmas([*positions(grid)[::-1], *channels], sigmas, grid)
    steps = 1 / sigmas[:2].astype(float)
    return build_filter(features, normalization, senders_in_reach(grid[::-1], steps.tolist()), x_first=True)


def build_filter(
    features: np.ndarray, normalization: NormalizationType, most_senders: float = math.inf, x_first: bool = False
) -> ArrayFilter:
    """A filter on pydensecrf's own lattice, from finite float32 (D, N) features. It keeps no reference to them."""
    channels = as_batch_of_one(features)
    lattice = ArrayLattice.build(channels, np.float32, most_senders=most_senders, classic=True, x_first=x_first)
    if normalization != NormalizationType.NORMALIZE_BEFORE:
        return NormalizedFilter.build(lattice, _ENGINE_NAMES[normalization], None, channels)
    # This is the mean's scale, but applied before K, and so the result is no mean.
    mean = NormalizedFilter.build(lattice, "mean", None, channels)
    return replace(mean, normalize="none", before=mean.after, after=None)


def mixing_matrix(compat: ArrayLike, labels: int) -> np.ndarray:
    """The engine's matrix, whose entries attract. So does a number as `compat`, but a vector or a matrix is a cost."""
    array = as_float32("compat", compat)
    if array.shape not in ((), (labels,), (labels, labels)):
        raise ValueError(f"compat has shape {array.shape}; expected a number, {(labels,)} or {(labels, labels)}.")
    check_finite("compat", array)
    if array.ndim == 0:
        return array * np.eye(labels, dtype=np.float32)
    if array.ndim == 1:
        return np.diag(-array)
    return -(array / 2 + array.T / 2)


def positions(shape: Sequence[int]) -> list[np.ndarray]:
    """Each axis's indices, ready to broadcast."""
    return list(np.indices(shape, np.float32, sparse=True))


def divide_by_sigmas(fields: Sequence[np.ndarray], sigmas: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Make (D, N) features from D finite fields that broadcast to `shape`.

    They are divided in float32, to get pydensecrf's last bits.
    """
    features = aligned_empty((len(fields), *shape), np.float32)
    try:
        with np.errstate(all="raise", under="ignore"):
            for feature, field, sigma in zip(features, fields, sigmas.astype(np.float32), strict=True):
                np.divide(field.astype(np.float32, copy=False), sigma, out=feature)
    except FloatingPointError:
        raise ValueError(
            f"With sigmas of {sigmas.tolist()} the features overflow float32: use sigmas on the scale of the image."
        ) from None
    return features.reshape(len(fields), -1)
