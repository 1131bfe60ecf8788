"""The engine's mean-field loop for float32 tensors on the CPU, with the interface of its twin, `mean_field.py`.

Posteriors here are (B, C−1, N), as are all `cotangents` but the last: the engine leaves out the first class.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from densefield.engine import mean_field
from densefield.filtering.cpu import as_array, as_array_filter
from densefield.filtering.gaussian import GaussianFilter


def first_posterior(unary: Tensor) -> Tensor:
    return torch.from_numpy(mean_field.first_posterior(as_array(unary)))


def iterate(
    unary: Tensor,
    posteriors: list[Tensor],
    filters: Sequence[GaussianFilter],
    mixing: Tensor,
    iterations: int,
    keep: bool,
) -> Tensor:
    # Taken out of the caller's list, so that the engine can free it.
    posterior_arrays = [as_array(posteriors.pop())]
    array_filters = [as_array_filter(blur) for blur in filters]
    refined = mean_field.iterate(as_array(unary), posterior_arrays, array_filters, as_array(mixing), iterations, keep)
    posteriors.extend(torch.from_numpy(posterior) for posterior in posterior_arrays)
    return torch.from_numpy(refined)


def iterate_masks(
    unary: Tensor,
    posteriors: list[Tensor],
    filters: Sequence[GaussianFilter],
    gains: Tensor,
    iterations: int,
    keep: bool,
) -> Tensor:
    """The twin of `masks.iterate`."""
    arrays: list[np.ndarray] = []
    array_filters = [as_array_filter(blur) for blur in filters]
    each_mask = as_array(gains.expand(-1, unary.shape[1], -1))
    refined = mean_field.iterate_masks(as_array(unary), arrays, array_filters, each_mask, iterations, keep)
    posteriors.extend(torch.from_numpy(posterior) for posterior in arrays)
    return torch.from_numpy(refined)


def pull_back(
    cotangent: Tensor,
    posteriors: Sequence[Tensor],
    filters: Sequence[GaussianFilter],
    mixing: Tensor,
    cotangents: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    posterior_arrays = [as_array(posterior) for posterior in posteriors]
    array_filters = [as_array_filter(blur) for blur in filters]
    earlier: list[np.ndarray] | None = None if cotangents is None else []
    unary_gradient, mixing_gradient = mean_field.pull_back(
        as_array(cotangent), posterior_arrays, array_filters, as_array(mixing), earlier
    )
    if cotangents is not None:
        cotangents += [*map(torch.from_numpy, earlier or ()), cotangent]
    return torch.from_numpy(unary_gradient), torch.from_numpy(mixing_gradient)
