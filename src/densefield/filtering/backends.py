"""Which implementation filters on which device."""

from typing import Literal, get_args

import torch
from torch import Tensor

from densefield.filtering.checks import check_choice
from densefield.filtering.exact import ExactGaussian
from densefield.filtering.grid import Grid, gaussian_taps
from densefield.filtering.lattice import TorchLattice
from densefield.filtering.operator import FeatureOperator

Backend = Literal["numba", "torch", "exact"]


def check_backend(backend: Backend | None) -> None:
    check_choice("backend", backend, (*get_args(Backend), None))


def choose_backend(backend: Backend | None, device: torch.device) -> Backend:
    """The back end asked for, or the fastest on this device."""
    check_backend(backend)
    if backend == "numba" and device.type != "cpu":
        raise ValueError(f"The numba back end runs on the CPU, but the input is on {device}: use 'torch'.")
    return backend or ("numba" if device.type == "cpu" else "torch")


def feature_operator(features: Tensor, mask: Tensor | None, dtype: torch.dtype, backend: Backend) -> FeatureOperator:
    if backend == "exact":
        return ExactGaussian(features)
    if backend == "torch":
        return TorchLattice(features, mask, dtype)
    # Imported late, since Numba takes a while to load and a GPU has no use for it.
    from densefield.filtering.numba.lattice import NumbaLattice

    return NumbaLattice(features, mask, dtype)


def grid_operator(shape: tuple[int, ...], steps: Tensor, backend: Backend) -> Grid:
    taps = gaussian_taps(shape, steps.tolist(), truncate=backend != "exact")
    if backend != "numba":
        return Grid(shape, taps)
    from densefield.filtering.numba.grid import NumbaGrid

    return NumbaGrid(shape, taps)
