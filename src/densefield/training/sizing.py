"""Chooses the patch and the network from the shape of the data, the device and the time budget."""

import math
from dataclasses import dataclass, fields
from typing import Literal, cast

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
_VGG_COSTS_LIKE = 64
_RESNET_COSTS_LIKE = 24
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
class _Topology:
    """A patch, and each level's kernel size and pooling stride."""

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
    axes = len(shape)
    seconds = 60 * (settings.minutes or DEFAULT_MINUTES)
    candidates = []
    affordable = []
    for filters, voxels in _SIZES:
        if settings.encoder != "unet":
            filters = _VGG_COSTS_LIKE if settings.is_plain else _RESNET_COSTS_LIKE
            voxels = max(voxels, _SMALLEST_DEEP_PATCH[axes])
        if settings.filters:
            filters = settings.filters[0]
        if axes == 2:
            voxels //= 2
        if settings.patch_size:
            patch = np.array(settings.patch_size)
        else:
            patch = _fit_patch(shape, spacing, voxels)
        topology = _plan_topology(patch, spacing, settings)
        candidates.append((filters, topology))
        voxels_in_batch = batch_size(settings, axes) * math.prod(topology.patch_size)
        if _affords(device, seconds, filters, voxels_in_batch, axes):
            affordable.append((filters, topology))
    if affordable:
        filters, topology = affordable[-1]
    else:
        filters, topology = candidates[0]

    options = {field.name: getattr(settings, field.name) for field in fields(Architecture)}
    if not settings.timm_name:
        levels = len(topology.kernel_sizes)
        if not settings.is_plain:
            levels -= 1  # the image's own scale is no level of a ResNet
        options |= {"levels": levels, "kernel_sizes": topology.kernel_sizes, "strides": topology.strides}
        if settings.encoder == "unet" and not settings.filters:
            options["filters"] = tuple(min(filters * 2**level, _MOST_FILTERS) for level in range(levels))
    network = NetworkSettings(
        in_channels=channels,
        num_classes=classes,
        axes=cast(Literal[2, 3], axes),
        feature_level=settings.feature_level,
        **options,
    )
    return topology.patch_size, network


def batch_size(settings: TrainingSettings, axes: int) -> int:
    return settings.batch_size or _BATCH_SIZES[axes]


def scales_for(level: str) -> int:
    """The fewest scales that a U-Net with this feature level, such as "e3", can have."""
    depth = int(level[1])
    if level.startswith("d"):
        return depth + 1  # a decoder's level needs another below it
    return depth


def _affords(device: torch.device, seconds: float, filters: int, voxels: int, axes: int) -> bool:
    # A formula, fitted to one core of a 2.6 GHz Xeon, and not a trial run: timings vary, and the same
    # seed must give the same model.
    seconds_per_step = voxels * (0.15 * filters + 0.007 * filters**2) * 1e-6 / 3 ** (3 - axes)
    if device.type == "cpu":
        speed = torch.get_num_threads() ** 0.9
    else:
        speed = _GPU_IN_CPU_THREADS
    if device.type == "cuda":
        bytes_per_voxel = 100 * filters + 1000  # the network's activations, and the CRF's lattice
        if voxels * bytes_per_voxel > 0.8 * torch.cuda.get_device_properties(device).total_memory:
            return False
    return _WANTED_STEPS * seconds_per_step / speed <= seconds


def _fit_patch(shape: np.ndarray, spacing: np.ndarray, voxels: int) -> np.ndarray:
    """Trim the physically longest side until the patch is small enough."""
    patch = np.ceil(shape).astype(int)
    while patch.prod() > voxels:
        lengths = np.where(patch > 1, patch * spacing, 0)
        longest = np.argmax(lengths)
        patch[longest] -= max(1, patch[longest] // 32)
    return patch


def _scale_range(settings: TrainingSettings) -> tuple[int, int]:
    """The fewest and the most scales, counting the image's own, which is no level of a ResNet."""
    if settings.levels or settings.encoder != "unet" or settings.decoder == "fcn8":
        scales = settings.levels or PUBLISHED_LEVELS
        if not settings.is_plain:
            scales += 1
        return scales, scales
    if settings.feature_level:
        return scales_for(settings.feature_level), _MOST_LEVELS
    return 1, _MOST_LEVELS


def _plan_topology(patch: np.ndarray, spacing: np.ndarray, settings: TrainingSettings) -> _Topology:
    """Pool the fine axes first. A thick axis is neither pooled nor convolved until the others catch up."""
    fewest, most = _scale_range(settings)
    as_published = settings.in_voxels or settings.encoder != "unet"
    reduction = np.ones(len(patch), int)
    kernel_sizes = []
    strides = []
    while True:
        voxel_size = spacing
        if not settings.in_voxels:
            voxel_size = spacing * reduction
        is_fine = voxel_size <= THICK_SLICE_RATIO * voxel_size.min()
        kernel_sizes.append(tuple(np.where(is_fine, 3, 1).tolist()))
        can_pool = patch / reduction >= 2 * _SMALLEST_POOLED_SIZE
        if len(kernel_sizes) == most or (len(kernel_sizes) >= fewest and not can_pool.any()):
            break
        if as_published or not can_pool.any():
            can_pool = np.ones_like(can_pool)
        is_pooled = can_pool & (voxel_size < THICK_SLICE_RATIO * voxel_size[can_pool].min())
        stride = np.where(is_pooled, 2, 1)
        strides.append(tuple(stride.tolist()))
        reduction *= stride
    # The last level looks along every axis, so that even the thickest slices inform each other.
    kernel_sizes[-1] = (3,) * len(patch)
    if not settings.patch_size and not as_published:
        patch = np.ceil(patch / reduction).astype(int) * reduction
    return _Topology(tuple(patch.tolist()), tuple(kernel_sizes), tuple(strides))
