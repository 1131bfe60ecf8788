"""How far a voxel's evidence travels in a CRF, which is the halo that a tile needs."""

import math
from collections.abc import Sequence

import numpy as np

from densefield.crf.kernel import Numbers, one_each

# These are sigmas of the Gaussian that all the iterations add up to. On noisy rock, a cut this far off moves logits
# by about 1e-5, where one at two sigmas already changes labels.
_REACH_IN_SIGMAS = 4


def reach(position_sigmas: Sequence[Numbers], iterations: int, spacing: Sequence[float]) -> tuple[int, ...]:
    """The reach in voxels along each axis, for kernels of these sigmas."""
    sigmas = [one_each("position_sigma", sigma, len(spacing), "axis") for sigma in position_sigmas]
    widest = np.reshape(sigmas, (-1, len(spacing))).max(0, initial=0) / spacing
    # Each iteration blurs once more, and variances add.
    return tuple(math.ceil(_REACH_IN_SIGMAS * math.sqrt(iterations) * sigma) for sigma in widest)
