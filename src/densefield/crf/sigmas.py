"""A kernel's sigmas as training moves them: the starting value times a learned, bounded factor.

The parameter is the factor's logarithm. A step then means the same in millimetres as in Hounsfield units,
and weight decay pulls a sigma towards its starting value.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from densefield.crf.kernel import Kernel
from densefield.filtering.checks import working_dtype

# Anything smaller separates the same voxels, and its reciprocal could overflow float32 features.
_SMALLEST_SIGMA = 1e-20
# Without a bound, one wild step of the optimiser overflows the exponential.
_LARGEST_LOG_FACTOR = math.log(1000)


def sigma_names(kernel: Kernel) -> tuple[str, ...]:
    return ("position_sigma", "feature_sigma") if kernel.reference else ("position_sigma",)


def zero_log_factors(kernels: Sequence[Kernel]) -> nn.ParameterDict:
    """One parameter for each number given, so a sigma that the axes or channels share stays shared."""
    log_factors = nn.ParameterDict()
    for index, kernel in enumerate(kernels):
        for name in sigma_names(kernel):
            count = torch.tensor(getattr(kernel, name)).numel()
            log_factors[f"{name}_{index}"] = nn.Parameter(torch.zeros(count))
    return log_factors


def bounded(log_factor: Tensor) -> Tensor:
    return log_factor.to(working_dtype(log_factor)).clamp(-_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR)


def current_sigmas(starting: float | Sequence[float], bounded_log_factors: Tensor | None) -> np.ndarray:
    factors = 1 if bounded_log_factors is None else np.exp(bounded_log_factors.tolist())
    return np.maximum(np.atleast_1d(starting) * factors, _SMALLEST_SIGMA)
