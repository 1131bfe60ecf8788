"""A kernel's sigmas as training moves them: the starting value times a learned, bounded factor.

The parameter is the factor's logarithm. A step then means the same in millimetres as in Hounsfield units,
and weight decay pulls a sigma towards its starting value.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from densefield.crf.kernel import Kernel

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


def current_sigmas(starting: float | Sequence[float], log_factor: Tensor | None) -> Tensor:
    """1-D, in float64 on the CPU."""
    sigmas = torch.tensor(starting, dtype=torch.float64, device="cpu").reshape(-1)
    if log_factor is not None:
        log_factor = log_factor.cpu().double()
        if log_factor.isnan().any():
            raise ValueError("The CRF's learned sigmas hold NaN: training has diverged.")
        sigmas = sigmas * log_factor.clamp(-_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR).exp()
    return sigmas.clamp(min=_SMALLEST_SIGMA)
