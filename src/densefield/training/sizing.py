"""Chooses the patch and the network from the shape of the data, the device and the time budget."""

import math
from dataclasses import dataclass, fields

import numpy as np
import torch

from densefield.images.orientation import THICK_SLICE_RATIO
from densefield.networks.settings import NetworkSettings
from densefield.options.network import PUBLISHED_LEVELS, Architecture
from densefield.training.settings import DEFAULT_MINUTES, TrainingSettings

# (filters, voxels in a 3D patch, of which a 2D one has half), from the cheapest up.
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
_BATCH_SIZES = {2: 8, 3: 2}
# Roughly, the filters of a U-Net that takes as long.
_VGG_COSTS_LIKE, _RESNET_COSTS_LIKE = 64, 24
# Five poolings must leave several voxels.
_SMALLEST_DEEP_PATCH = {2: 2**15, 3: 2**18}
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
) -> tuple[tuple[int, ...], NetworkSettings]:
    """The largest patch and U-Net that the budget affords, for images of this typical shape.

    Another encoder has its published width, so only its patch is chosen.
    """
    axes, seconds = len(shape), 60 * (settings.minutes or DEFAULT_MINUTES)
    candidates, affordable = [], []
    for filters, voxels in _SIZES:
        if settings.encoder != "unet":
            filters = _VGG_COSTS_LIKE if settings.is_plain else _RESNET_COSTS_LIKE
            voxels = max(voxels, _SMALLEST_DEEP_PATCH[axes])
        filters = settings.filters[0] if settings.filters else filters
        voxels //= 2 if axes == 2 else 1
        wanted = np.array(settings.patch_size) if settings.patch_size else _fit_patch(shape, spacing, voxels)
        layout = _lay_out(wanted, spacing, settings)
        candidates.append((filters, layout))
        if _affords(device, seconds, filters, batch_size(settings, axes) * math.prod(layout.patch_size), axes):
            affordable.append((filters, layout))
    filters, layout = affordable[-1] if affordable else candidates[0]

    options = {field.name: getattr(settings, field.name) for field in fields(Architecture)}
    if not settings.timm_name:
        levels = len(layout.kernel_sizes) - (not settings.is_plain)
        options |= {"levels": levels, "kernel_sizes": layout.kernel_sizes, "strides": layout.strides}
        if settings.encoder == "unet" and not settings.filters:
            options["filters"] = tuple(min(filters << level, _MOST_FILTERS) for level in range(levels))
    return layout.patch_size, NetworkSettings(
        in_channels=channels,
        num_classes=classes,
        axes=2 if axes == 2 else 3,
        feature_level=settings.feature_level,
        **options,
    )


def batch_size(settings: TrainingSettings, axes: int) -> int:
    return settings.batch_size or _BATCH_SIZES[axes]


def scales_for(level: str) -> int:
    """The fewest that a U-Net with this feature level has. A decoder's level needs another below it."""
    return int(level[1]) + level.startswith("d")


def _affords(device: torch.device, seconds: float, filters: int, voxels: int, axes: int) -> bool:
    # A formula, fitted to one core of a 2.6 GHz Xeon, and not a trial run: timings vary, and the same
    # seed must give the same model.
    seconds_per_step = voxels * (0.15 * filters + 0.007 * filters**2) * 1e-6 / 3 ** (3 - axes)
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


def _scale_range(settings: TrainingSettings) -> tuple[int, int]:
    """The fewest and the most scales, counting the image's own, which is no level of a ResNet."""
    if settings.levels or settings.encoder != "unet" or settings.decoder == "fcn8":
        scales = (settings.levels or PUBLISHED_LEVELS) + (not settings.is_plain)
        return scales, scales
    return (scales_for(settings.feature_level) if settings.feature_level else 1), _MOST_LEVELS


def _lay_out(patch: np.ndarray, spacing: np.ndarray, settings: TrainingSettings) -> _Shape:
    """Pool the fine axes first. A thick axis is neither pooled nor convolved until the others catch up."""
    fewest, most = _scale_range(settings)
    as_published = settings.in_voxels or settings.encoder != "unet"
    shrunk = np.ones(len(patch), int)
    kernel_sizes, strides = [], []
    while True:
        voxel = spacing * (1 if settings.in_voxels else shrunk)
        fine = voxel <= THICK_SLICE_RATIO * voxel.min()
        kernel_sizes.append(tuple(np.where(fine, 3, 1).tolist()))
        poolable = patch / shrunk >= 2 * _SMALLEST_POOLED_SIZE
        if len(kernel_sizes) == most or (len(kernel_sizes) >= fewest and not poolable.any()):
            break
        if as_published or not poolable.any():
            poolable = np.ones_like(poolable)
        stride = np.where(poolable & (voxel < THICK_SLICE_RATIO * voxel[poolable].min()), 2, 1)
        strides.append(tuple(stride.tolist()))
        shrunk *= stride
    # The last level looks along every axis, so that even the thickest slices inform each other.
    kernel_sizes[-1] = (3,) * len(patch)
    whole = patch if settings.patch_size or as_published else -(-patch // shrunk) * shrunk
    return _Shape(tuple(whole.tolist()), tuple(kernel_sizes), tuple(strides))
