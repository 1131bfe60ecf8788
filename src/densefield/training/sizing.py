"""Chooses the patch and the network from the shape of the data, the device's speed and the time budget."""

import math
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple, cast

import numpy as np
import torch

from densefield.devices import device_memory, is_out_of_memory
from densefield.images.orientation import THICK_SLICE_RATIO
from densefield.networks.settings import NetworkSettings
from densefield.options.base import Precision
from densefield.options.network import PUBLISHED_LEVELS, Architecture
from densefield.training.costs import assumed_speed, measured_speed, step_bytes, step_operations
from densefield.training.settings import DEFAULT_MINUTES, TrainingSettings

# (filters, voxels in a 3D patch, of which a 2D one has half), from the cheapest up.
_SIZES = (
    (8, 2**14),
    (16, 2**14),
    (16, 2**15),
    (16, 3 * 2**14),
    (16, 2**16),
    (16, 3 * 2**15),
    (16, 2**17),
    (16, 3 * 2**16),
    (32, 3 * 2**15),
    (32, 2**17),
    (32, 2**18),
    (32, 2**19),
    (32, 2**20),
    (32, 2**21),
)
_BATCH_SIZES = {2: 8, 3: 2}
# Five poolings must leave several voxels.
_SMALLEST_DEEP_PATCH = {2: 2**15, 3: 2**18}
# A step is as large as this many operations for each step of the run. So four times the budget buys twice the
# steps, each twice as large.
_OPERATIONS_PER_STEP_SQUARED = 2e7
_TIMED_SIZES = 2
_MOST_SHARE_OF_MEMORY = 0.8
_MOST_LEVELS = 6
_MOST_WIDENING = 8
_SMALLEST_POOLED_SIZE = 4
# The network then sees all of its patch. Another level would double the weights to update, for little.
_LONGEST_DEEPEST_SIDE = 10
# In voxels. With a thinner structure, a first level at the image's own scale pays for itself.
_THINNEST_RADIUS_FOR_CELLS = 2.0
# The next thick slice tells less than a wider view does, so a patch is this many times shorter across them.
_THICK_AXIS_WEIGHT = 6
_FEWEST_SLICES = 3
# Thick slices are pooled and convolved once their thickness is within this factor of the pooled voxels' width.
_CAUGHT_UP = 1.5


class Size(NamedTuple):
    patch_size: tuple[int, ...]
    network: NetworkSettings


@dataclass(frozen=True, kw_only=True)
class TypicalCase:
    """What sizing needs to know of the data, on the model's grid."""

    shape: np.ndarray
    spacing: np.ndarray
    channels: int
    classes: int
    thinnest_radius: float  # of any label, in the unit of `spacing`


@dataclass(frozen=True)
class _Topology:
    """A patch, and each level's kernel size and pooling stride."""

    patch_size: tuple[int, ...]
    kernel_sizes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]


def size_network(
    case: TypicalCase,
    settings: TrainingSettings,
    device: torch.device,
    precision: Precision | None = None,
    trained: NetworkSettings | None = None,
) -> Size:
    """The largest patch and U-Net that the budget affords.

    Another encoder has its published width, and a `trained` network stays as it is, so only their patch is chosen.
    """
    batch = batch_size(settings, len(case.shape))
    sizes = [_size(case, filters, voxels, settings, trained) for filters, voxels in _SIZES]
    sizes = list(dict.fromkeys(sizes))  # a small scan, or the user's options, can make several alike
    memory = _MOST_SHARE_OF_MEMORY * device_memory(device)
    sizes = [size for size in sizes if step_bytes(*size, batch) <= memory] or sizes[:1]
    seconds = 60 * (settings.minutes or DEFAULT_MINUTES)

    def largest_at(speed: float) -> Size:
        most_operations = math.sqrt(_OPERATIONS_PER_STEP_SQUARED * speed * seconds)
        affordable = [size for size in sizes if step_operations(*size, batch) <= most_operations]
        if affordable:
            return affordable[-1]
        return sizes[0]

    chosen = largest_at(assumed_speed(device))
    if settings.steps or len(sizes) == 1:  # timings vary, and a run by steps must repeat
        return chosen
    # A device is faster on a larger network, so the first measurement may lead to a second.
    for _ in range(_TIMED_SIZES):
        timed = chosen
        try:
            chosen = largest_at(measured_speed(*timed, batch, device, precision))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return sizes[sizes.index(timed) // 2]
        if chosen == timed:
            break
    return chosen


def batch_size(settings: TrainingSettings, axes: int) -> int:
    return settings.batch_size or _BATCH_SIZES[axes]


def scales_for(level: str) -> int:
    """The fewest scales that a U-Net with this feature level, such as "e3", can have."""
    depth = int(level[1])
    if level.startswith("d"):
        return depth + 1  # a decoder's level needs another below it
    return depth


def _size(
    case: TypicalCase, filters: int, voxels: int, settings: TrainingSettings, trained: NetworkSettings | None
) -> Size:
    """The patch and the network for one row of `_SIZES`, with all that the user has set."""
    axes = len(case.shape)
    most_filters = _MOST_WIDENING * filters
    if (trained or settings).encoder != "unet":
        voxels = max(voxels, _SMALLEST_DEEP_PATCH[axes])
    if axes == 2:
        voxels //= 2
    if trained:
        cell = np.array(trained.cell)
    else:
        cell = _cell_size(case, voxels, settings)
    if cell.prod() > 1:  # cells save about enough work to double both
        filters *= 2
        voxels *= 2

    if settings.patch_size:
        patch = np.array(settings.patch_size)
    else:
        patch = _fit_patch(case.shape, case.spacing, voxels)
    topology = _plan_topology(patch, cell, case.spacing, settings)
    counts = {"in_channels": case.channels, "num_classes": case.classes, "feature_level": settings.feature_level}
    if trained:
        return Size(topology.patch_size, replace(trained, **counts))

    options = {field.name: getattr(settings, field.name) for field in fields(Architecture)}
    options["cell_size"] = tuple(cell.tolist())
    if not settings.timm_name:
        levels = len(topology.kernel_sizes)
        if not settings.is_plain:
            levels -= 1  # the image's own scale is no level of a ResNet
        options |= {"levels": levels, "kernel_sizes": topology.kernel_sizes, "strides": topology.strides}
        if settings.encoder == "unet" and not settings.filters:
            options["filters"] = tuple(min(filters * 2**level, most_filters) for level in range(levels))
    return Size(topology.patch_size, NetworkSettings(axes=cast(Literal[2, 3], axes), **counts, **options))


def _cell_size(case: TypicalCase, voxels: int, settings: TrainingSettings) -> np.ndarray:
    """Two voxels along each fine axis, if a patch of `voxels` would miss context and no structure is too thin.

    The network takes a cell's voxels as the channels of one. The work that this saves buys more filters and context.
    """
    if settings.cell_size:
        return np.array(settings.cell_size)
    one_voxel = np.ones(len(case.shape), int)
    is_set_by_user = settings.filters or settings.levels or settings.feature_level or settings.in_voxels
    if is_set_by_user or settings.encoder != "unet" or settings.decoder != "unet":
        return one_voxel
    is_fine = ~_is_thick(case.spacing)
    is_thin = case.thinnest_radius < _THINNEST_RADIUS_FOR_CELLS * case.spacing[is_fine].max()
    if is_thin or math.prod(settings.patch_size or case.shape) <= voxels:
        return one_voxel
    can_pool = np.array(settings.patch_size or case.shape) >= 2 * _SMALLEST_POOLED_SIZE
    return np.where(is_fine & can_pool, 2, 1)


def _is_thick(spacing: np.ndarray) -> np.ndarray:
    return spacing > THICK_SLICE_RATIO * spacing.min()


def _fit_patch(shape: np.ndarray, spacing: np.ndarray, voxels: int) -> np.ndarray:
    """Trim the physically longest side until the patch is small enough."""
    patch = np.ceil(shape).astype(int)
    weights = np.where(_is_thick(spacing), _THICK_AXIS_WEIGHT, 1)
    while patch.prod() > voxels:
        lengths = np.where(patch > _FEWEST_SLICES, patch * spacing * weights, 0)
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


def _plan_topology(patch: np.ndarray, cell: np.ndarray, spacing: np.ndarray, settings: TrainingSettings) -> _Topology:
    """Pool the fine axes first. A thick axis is neither pooled nor convolved until the others catch up."""
    fewest, most = _scale_range(settings)
    as_published = settings.in_voxels or settings.encoder != "unet"
    reduction = cell.copy()
    kernel_sizes = []
    strides = []
    while True:
        voxel_size = spacing
        if not settings.in_voxels:
            voxel_size = spacing * reduction
        is_fine = ~_is_thick(voxel_size)
        if not as_published:
            # Across slices a convolution costs three times as much, which the finer levels would spend on little.
            is_fine = ~_is_thick(spacing) | (voxel_size <= _CAUGHT_UP * voxel_size[spacing.argmin()])
        kernel_sizes.append(tuple(np.where(is_fine, 3, 1).tolist()))
        can_pool = patch / reduction >= 2 * _SMALLEST_POOLED_SIZE
        is_deep_enough = not can_pool.any() or (patch / reduction).max() <= _LONGEST_DEEPEST_SIDE
        if len(kernel_sizes) == most or (len(kernel_sizes) >= fewest and is_deep_enough):
            break
        if as_published or not can_pool.any():
            can_pool = np.ones_like(can_pool)
        is_pooled = can_pool & (voxel_size < THICK_SLICE_RATIO * voxel_size[can_pool].min())
        if not as_published and (is_pooled & is_fine).any():
            is_pooled &= is_fine
        stride = np.where(is_pooled, 2, 1)
        strides.append(tuple(stride.tolist()))
        reduction *= stride
    # The last level looks along every axis, so that even the thickest slices inform each other.
    kernel_sizes[-1] = (3,) * len(patch)
    if not settings.patch_size and not as_published:
        # An odd size may reach the deepest level, whose voxels are too large to round a patch to.
        multiple = np.maximum(reduction // 2, cell)
        patch = np.ceil(patch / multiple).astype(int) * multiple
    return _Topology(tuple(patch.tolist()), tuple(kernel_sizes), tuple(strides))
