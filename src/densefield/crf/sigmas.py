"""A kernel's sigmas: how training moves them, and how they turn a reference map into a filter's features.

A learned sigma is its starting value times a bounded factor, and the parameter is the factor's logarithm. A step then
means the same in millimetres as in Hounsfield units, and weight decay pulls a sigma towards its starting value.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from densefield.crf.kernel import Kernel
from densefield.engine.features import SMALLEST_SIGMA, posterior_projection
from densefield.filtering.checks import working_dtype

# Without a bound, one wild step of the optimiser overflows the exponential.
_LARGEST_LOG_FACTOR = math.log(1000)


def sigma_names(kernel: Kernel) -> tuple[str, ...]:
    """The sigmas that the kernel uses."""
    if kernel.reference is None:
        return ("position_sigma",)
    return ("position_sigma", "feature_sigma")


def zero_log_factors(kernels: Sequence[Kernel]) -> nn.ParameterDict:
    """One parameter for each number given, so a sigma that the axes or channels share stays shared."""
    log_factors = nn.ParameterDict()
    for index, kernel in enumerate(kernels):
        for name in sigma_names(kernel):
            count = np.size(getattr(kernel, name))
            log_factors[f"{name}_{index}"] = nn.Parameter(torch.zeros(count))
    return log_factors


def clamp_log_factor(log_factor: Tensor) -> Tensor:
    return log_factor.to(working_dtype(log_factor)).clamp(-_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR)


def current_sigmas(starting: float | Sequence[float], clamped_log_factors: Tensor | None = None) -> np.ndarray:
    """The starting sigmas times their learned factors, if they have any."""
    sigmas = np.atleast_1d(starting)
    if clamped_log_factors is not None:
        sigmas = sigmas * np.exp(clamped_log_factors.tolist())
    return np.maximum(sigmas, SMALLEST_SIGMA)


def scale_reference(reference: Tensor, sigmas: np.ndarray) -> Tensor:
    """Divide each channel of a (B, R, N) map by its sigma."""
    return reference * _as_tensor_like(reference, 1 / sigmas).unsqueeze(1)


def scale_posterior(posterior: Tensor, sigmas: np.ndarray, *, full: bool) -> Tensor:
    """The features of C probabilities with these sigmas. The first class is never read, and may be left out."""
    table = _as_tensor_like(posterior, posterior_projection(sigmas, full=full))
    other_classes = posterior[:, 1 - len(sigmas) :]
    return torch.baddbmm(table[:, :1], table[:, 1:].expand(len(posterior), -1, -1), other_classes)


def pull_back_to_posterior(gradient: Tensor, sigmas: np.ndarray, *, full: bool) -> Tensor:
    """Turn a gradient in the result of `scale_posterior` into one in all C probabilities."""
    table = posterior_projection(sigmas, full=full)
    table[:, 0] = 0  # as the first class is never read
    return _as_tensor_like(gradient, table).T @ gradient


def _as_tensor_like(field: Tensor, table: np.ndarray) -> Tensor:
    """A small table with the field's dtype and device. Unlike `new_tensor`, this does not wait for a GPU."""
    return torch.from_numpy(table).to(field.dtype).to(field.device, non_blocking=field.is_cuda)
