"""Which implementation filters on which device.

Numba and Triton are imported only when they are used: each takes a while to load, and a machine may lack one.
"""

from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

from densefield.filtering.checks import check_choice
from densefield.filtering.exact import ExactGaussian
from densefield.filtering.grid import Grid, gaussian_taps
from densefield.filtering.lattice import TorchLattice
from densefield.filtering.operator import FeatureOperator, Lattice, Tables
from densefield.filtering.points import Points

Backend = Literal["numba", "triton", "torch", "exact"]

_HAS_TRITON = find_spec("triton") is not None


def check_backend(backend: Backend | None) -> None:
    check_choice("backend", backend, (*get_args(Backend), None))


def choose_backend(backend: Backend | None, device: torch.device) -> Backend:
    """The back end asked for, or the fastest on this device."""
    check_backend(backend)
    if backend == "numba" and device.type != "cpu":
        raise ValueError(f"The numba back end runs on the CPU, but the input is on {device}: leave backend as None.")
    if backend == "triton" and not _HAS_TRITON:
        raise ValueError("The triton back end needs Triton, which comes with CUDA builds of torch on Linux.")
    if backend is not None:
        return backend
    if device.type == "cpu":
        return "numba"
    return "triton" if device.type == "cuda" and _HAS_TRITON else "torch"


def feature_operator(points: Points, mask: Tensor | None, dtype: torch.dtype, backend: Backend) -> FeatureOperator:
    if backend == "exact":
        return ExactGaussian(points.stacked())
    return _lattice_class(backend, points.channels.device).build(points, mask, dtype)


def restore_lattice(tables: Tables, dimensions: int, backend: Backend) -> Lattice:
    return _lattice_class(backend, tables.weights.device)(tables, dimensions)


def grid_operator(shape: tuple[int, ...], steps: tuple[float, ...], backend: Backend, device: torch.device) -> Grid:
    """The Gaussian over position alone. `steps` is a voxel's size in sigmas along each axis."""
    taps = gaussian_taps(shape, steps, truncate=backend != "exact")
    if backend == "numba":
        from densefield.filtering.numba.grid import NumbaGrid

        return NumbaGrid(shape, taps)
    if backend == "triton":
        from densefield.filtering.triton import TritonGrid, check_device

        check_device(device)
        return TritonGrid(shape, taps)
    return Grid(shape, taps)


def _lattice_class(backend: Backend, device: torch.device) -> type[Lattice]:
    if backend == "numba":
        from densefield.filtering.numba.lattice import NumbaLattice

        return NumbaLattice
    if backend == "triton":
        from densefield.filtering.triton import TritonLattice, check_device

        check_device(device)
        return TritonLattice
    return TorchLattice
