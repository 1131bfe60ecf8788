"""Chooses the patch and the U-Net from the shape of the data, the device and the time budget."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from densefield.datasets.augmentation import THICK_SLICE_RATIO
from densefield.networks import UNetSettings
from densefield.workflows.training.settings import DEFAULT_MINUTES, TrainingSettings

# (filters, voxels in a patch), from the cheapest up.
_SIZES = (
    (8, 2**15),
    (8, 2**16),
    (16, 2**16),
    (16, 2**17),
    (16, 2**18),
    (32, 2**18),
    (32, 2**20),
    (32, 2**21),
)
# A small network that gets this many steps beats a larger one that gets fewer.
_WANTED_STEPS = 2000
_MOST_LEVELS = 6
_MOST_FILTERS = 256
_SMALLEST_POOLED_SIZE = 4
# An estimate: it has not been measured on a GPU.
_GPU_IN_CPU_THREADS = 100


@dataclass(frozen=True)
class _Shape:
    patch_size: tuple[int, ...]
    kernel_sizes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]


def size_network(
    shape: np.ndarray,
    spacing: np.ndarray,
    channels: int,
    classes: int,
    settings: TrainingSettings,
    device: torch.device,
) -> tuple[tuple[int, ...], UNetSettings]:
    """The largest patch and U-Net that the budget affords, for images of this typical shape."""
    seconds = 60 * (settings.minutes or DEFAULT_MINUTES)
    candidates = []
    for filters, voxels in _SIZES:
        wanted = np.array(settings.patch_size) if settings.patch_size else _fit_patch(shape, spacing, voxels)
        candidates.append((settings.filters or filters, _lay_out(wanted, spacing, settings)))
    affordable = [
        (filters, layout)
        for filters, layout in candidates
        if _affords(device, seconds, filters, settings.batch_size * math.prod(layout.patch_size))
    ]
    filters, layout = affordable[-1] if affordable else candidates[0]
    widest = max(filters, _MOST_FILTERS)
    return layout.patch_size, UNetSettings(
        in_channels=channels,
        num_classes=classes,
        filters=tuple(min(filters << level, widest) for level in range(len(layout.kernel_sizes))),
        kernel_sizes=layout.kernel_sizes,
        strides=layout.strides,
        norm=settings.norm,
    )


def _affords(device: torch.device, seconds: float, filters: int, voxels: int) -> bool:
    # A formula, fitted to one core of a 2.6 GHz Xeon, and not a trial run: timings vary, and the same
    # seed must give the same model.
    seconds_per_step = voxels * (0.15 * filters + 0.007 * filters**2) * 1e-6
    speed = torch.get_num_threads() ** 0.9 if device.type == "cpu" else _GPU_IN_CPU_THREADS
    if device.type == "cuda":
        bytes_per_voxel = 100 * filters + 1000  # the network's activations, and the CRF's lattice
        if voxels * bytes_per_voxel > 0.8 * torch.cuda.get_device_properties(device).total_memory:
            return False
    return _WANTED_STEPS * seconds_per_step / speed <= seconds


def _fit_patch(shape: np.ndarray, spacing: np.ndarray, voxels: int) -> np.ndarray:
    """Trim the physically longest side until the patch is small enough."""
    patch = np.ceil(shape).astype(int)
    while patch.prod() > voxels:
        longest = np.argmax(patch * spacing * (patch > 1))
        patch[longest] -= max(1, patch[longest] // 32)
    return patch


def _lay_out(patch: np.ndarray, spacing: np.ndarray, settings: TrainingSettings) -> _Shape:
    """Pool the fine axes first. A thick axis is neither pooled nor convolved until the others catch up."""
    shrunk = np.ones(len(patch), int)
    kernel_sizes, strides = [], []
    while True:
        voxel = spacing * shrunk
        fine = voxel <= THICK_SLICE_RATIO * voxel.min()
        kernel_sizes.append(tuple(np.where(fine, 3, 1).tolist()))
        long_enough = patch / shrunk >= 2 * _SMALLEST_POOLED_SIZE
        if not long_enough.any() or len(kernel_sizes) == (settings.levels or _MOST_LEVELS):
            break
        stride = np.where(long_enough & (voxel < THICK_SLICE_RATIO * voxel[long_enough].min()), 2, 1)
        strides.append(tuple(stride.tolist()))
        shrunk *= stride
    # The last level looks along every axis, so that even the thickest slices inform each other.
    kernel_sizes[-1] = (3,) * len(patch)
    whole = settings.patch_size or tuple((-(-patch // shrunk) * shrunk).tolist())
    return _Shape(whole, tuple(kernel_sizes), tuple(strides))
