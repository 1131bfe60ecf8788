"""A pairwise term as the engine takes it: a filter, and a matrix that mixes its messages."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.numba.lattice import NumbaLattice
from densefield.filtering.points import Points
from densefield.options.crf import Normalization
from densefield.pydensecrf.arguments import as_float32, check_finite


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


@dataclass(frozen=True)
class _SharingFilter(GaussianFilter):
    """An unnormalised filter of each point's value times its share. It has no gradient in the features."""

    shares: Tensor

    @property
    def before(self) -> Tensor:
        return self.shares


def build_filter(features: np.ndarray, normalization: NormalizationType, most_senders: float) -> GaussianFilter:
    """From finite (D, N) features, of which it keeps nothing."""
    # Torch warns about memory that it could not write to.
    channels = torch.from_numpy(np.require(features, np.float32, ["C", "A", "W"]).reshape(1, len(features), -1))
    lattice = NumbaLattice.build(Points(channels), None, torch.float32, classic=True, most_senders=most_senders)
    if normalization == NormalizationType.NORMALIZE_BEFORE:
        return _SharingFilter(lattice, "none", None, None, lattice.row_sums(None, channels).reciprocal_())
    return GaussianFilter.build(lattice, _ENGINE_NAMES[normalization], None, channels)


def mixing_matrix(compat: ArrayLike, labels: int) -> np.ndarray:
    """The engine's entries attract, and so does a number. A vector or a matrix is a cost."""
    given = as_float32("compat", compat)
    if given.shape not in ((), (labels,), (labels, labels)):
        raise ValueError(f"compat has shape {given.shape}; expected a number, {(labels,)} or {(labels, labels)}.")
    check_finite("compat", given)
    if given.ndim == 0:
        return given * np.eye(labels, dtype=np.float32)
    return np.diag(-given) if given.ndim == 1 else -(given / 2 + given.T / 2)
