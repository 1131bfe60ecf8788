"""Unary energies, kept as the logits that the engine takes."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from densefield.filtering.numba.memory import aligned_empty
from densefield.pydensecrf.arguments import as_float32, as_real, check_finite


class Unary:
    """What `DenseCRF.setUnary` takes. It holds a copy of its input, and may serve several CRFs."""

    def __init__(self, energy: np.ndarray) -> None:
        self.logits: Tensor = torch.from_numpy(aligned_empty(energy.shape, np.float32))
        with np.errstate(over="ignore"):
            np.negative(energy, out=self.logits.numpy(), dtype=np.float32)

    def check(self) -> None:
        """For logits of the right shape. A sum is the quickest way to see that all of them are finite."""
        if self.logits.sum().isfinite() or (usable := self.logits.amax(0).isfinite()).all():
            return
        raise ValueError(
            f"The unary energy holds NaN, -inf, or +inf for every label, at {int((~usable).sum()):,} of "
            f"{usable.numel():,} points. Each point needs a label of finite energy: replace NaN, and clip "
            "probabilities as utils.unary_from_softmax does."
        )


class ConstUnary(Unary):
    """The energy `u`, (labels, points): −log p. It may be +inf, for a label that is ruled out."""

    def __init__(self, u: ArrayLike) -> None:
        super().__init__(as_real("The unary energy", u))


class LogisticUnary(Unary):
    """The energy `L @ f`, from (labels, K) weights and (K, points) features."""

    def __init__(self, L: ArrayLike, f: ArrayLike) -> None:
        weights, features = as_float32("L", L, axes=2), as_float32("f", f)
        if features.ndim < 2 or len(features) != weights.shape[1]:
            raise ValueError(
                f"L has shape {weights.shape} and f has shape {features.shape}; expected (labels, K) and (K, points)."
            )
        check_finite("L", weights)
        check_finite("f", features)
        with np.errstate(over="ignore", invalid="ignore"):
            super().__init__(np.tensordot(weights, features, axes=1))
