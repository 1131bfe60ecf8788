"""Which implementation filters on which device.

Numba and Triton are imported only when they are used: each takes a while to load, and a machine may lack one.
"""

import math
import warnings
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from densefield.engine.features import gaussian_taps
from densefield.filtering.exact import ExactGaussian
from densefield.filtering.grid import TorchGrid
from densefield.filtering.lattice import TorchLattice
from densefield.filtering.operator import FeatureOperator, Tables
from densefield.filtering.points import Points
from densefield.options.crf import Backend


def choose_backend(backend: Backend | None, device: torch.device) -> Backend:
    """The back end asked for, or the fastest that works on this device."""
    if backend == "numba" and device.type != "cpu":
        raise ValueError(f"The numba back end runs on the CPU, but the input is on {device}: leave backend as None.")
    if backend == "triton" and find_spec("triton") is None:
        raise ValueError("The triton back end needs Triton, which comes with CUDA builds of torch on Linux.")
    if backend is not None:
        return backend
    if device.type == "cpu":
        return "numba"
    if device.type == "cuda" and _triton_works(device):
        return "triton"
    return "torch"


@cache
def _triton_works(device: torch.device) -> bool:
    if find_spec("triton") is None or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    import triton

    try:
        triton.runtime.driver.active.get_current_target()  # which compiles a C module the first time
    except Exception as error:  # of several types, for a missing compiler, Python header or driver library
        warnings.warn(f"Triton cannot start, so densefield uses its torch back end: {error}", stacklevel=1)
        return False
    return passes_self_test("triton", device)


def passes_self_test(backend: Backend, device: torch.device) -> bool:
    """Whether a back end gives the results of the torch one on a small problem. If not, a warning says so."""
    expected = _small_problem("torch", device)
    try:
        for result, twin in zip(_small_problem(backend, device), expected, strict=True):
            torch.testing.assert_close(result, twin, rtol=1e-3, atol=1e-3 * float(twin.abs().max()))
    except Exception as error:  # a kernel can also fail to compile or to launch
        message = f"The {backend} back end failed its self-test on {device}, so densefield uses its torch back end"
        warnings.warn(f"{message}, which is slower: {error}", stacklevel=1)
        return False
    return True


def _small_problem(backend: Backend, device: torch.device) -> list[Tensor]:
    """The results of every kind of kernel: both filters, their adjoints, and the gradient in the features."""
    shape = (3, 6, 7)
    noise = torch.rand(2, 9, math.prod(shape), generator=torch.Generator().manual_seed(0), device="cpu")
    values, cotangent, features = (part.contiguous() for part in noise.to(device, torch.float32).chunk(3, dim=1))
    features = 4 * features
    lattice = feature_operator(Points(features), None, torch.float32, backend)
    grid = grid_operator(shape, (1.0, 0.7, 0.5), backend, device)
    return [
        lattice.multiply(values),
        lattice.multiply(values, adjoint=True),
        lattice.source_gradient(features, values, cotangent),
        grid.multiply(values),
    ]


def feature_operator(points: Points, mask: Tensor | None, dtype: torch.dtype, backend: Backend) -> FeatureOperator:
    """The Gaussian over the points' features."""
    return _feature_class(backend, points.channels.device).build(points, mask, dtype)


def restore_feature_operator(tables: Tables, dimensions: int, backend: Backend) -> FeatureOperator:
    return _feature_class(backend, tables.weights.device)(tables, dimensions)


def grid_operator(
    shape: tuple[int, ...], steps: tuple[float, ...], backend: Backend, device: torch.device
) -> TorchGrid:
    """The Gaussian over position alone. `steps` is a voxel's size in sigmas along each axis."""
    taps = gaussian_taps(shape, steps, truncate=backend != "exact")
    if backend == "numba":
        from densefield.filtering.cpu import NumbaGrid

        return NumbaGrid(shape, taps)
    if backend == "triton":
        from densefield.filtering.triton.grid import TritonGrid
        from densefield.filtering.triton.runtime import check_device

        check_device(device)
        return TritonGrid(shape, taps)
    return TorchGrid(shape, taps)


def _feature_class(backend: Backend, device: torch.device) -> type[FeatureOperator]:
    if backend == "numba":
        from densefield.filtering.cpu import NumbaLattice

        return NumbaLattice
    if backend == "triton":
        from densefield.filtering.triton.lattice import TritonLattice
        from densefield.filtering.triton.runtime import check_device

        check_device(device)
        return TritonLattice
    if backend == "exact":
        return ExactGaussian
    return TorchLattice
