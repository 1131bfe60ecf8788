"""What a training step costs in operations and memory, and how fast a device gets through them."""

import math
import time

import torch

from densefield.networks.encoders import reduced_further
from densefield.networks.loss import segmentation_loss
from densefield.networks.network import Network
from densefield.networks.precision import autocast, fastest_precision, without_tf32
from densefield.networks.settings import NetworkSettings
from densefield.options.base import Precision
from densefield.training.objective import SEEDING_LOCK

# In operations a second: a core without bfloat16, and a GPU, which is an estimate.
_CORE_SPEED = 5e10
_GPU_SPEED = 2e13
_TIMED_STEPS = 3
# A multiplication and an addition for each weight, once forwards and twice backwards.
_OPERATIONS_PER_WEIGHT = 6
# A level's four convolutions have inputs of half, one, two and one times its width. The deepest has only the first two.
_INPUTS_OF_LEVEL = 4.5
_INPUTS_OF_DEEPEST_LEVEL = 1.5
# Roughly, the filters of a U-Net that takes as long as each other kind of encoder.
_VGG_COSTS_LIKE = 64
_RESNET_COSTS_LIKE = 24
# For each voxel and class, as many operations as the loss and the CRF take the time of.
_OPERATIONS_PER_LOGIT = 5000


def step_operations(patch_size: tuple[int, ...], network: NetworkSettings, batch_size: int) -> float:
    """An estimate of the floating-point operations in one step."""
    voxels = batch_size * math.prod(patch_size)
    weights_per_voxel = 0.0
    unet = _unet_like(network)
    strides = unet.strides or ()
    reduction = network.cell
    for level, (filters, kernel_size) in enumerate(zip(unet.filters or (), unet.kernel_sizes or (), strict=True)):
        if level > 0:
            reduction = reduced_further(reduction, strides[level - 1])
        inputs = _INPUTS_OF_DEEPEST_LEVEL if level == len(strides) else _INPUTS_OF_LEVEL
        weights_per_voxel += inputs * filters**2 * math.prod(kernel_size) / math.prod(reduction)
    return voxels * (_OPERATIONS_PER_WEIGHT * weights_per_voxel + _OPERATIONS_PER_LOGIT * network.num_classes)


def step_bytes(patch_size: tuple[int, ...], network: NetworkSettings, batch_size: int) -> float:
    """An estimate of the memory that one step takes."""
    filters = _unet_like(network).filters
    assert filters
    activations = 100 * filters[0] / network.cell_voxels
    # The loss and the CRF's iterations hold several copies of the logits, and its lattice more on each vertex.
    loss_and_crf = 500 + 250 * network.num_classes
    return batch_size * math.prod(patch_size) * (activations + loss_and_crf)


def assumed_speed(device: torch.device) -> float:
    """Operations a second, without a measurement."""
    if device.type == "cpu":
        return _CORE_SPEED * torch.get_num_threads() ** 0.9
    return _GPU_SPEED


def measured_speed(
    patch_size: tuple[int, ...],
    settings: NetworkSettings,
    batch_size: int,
    device: torch.device,
    precision: Precision | None,
) -> float:
    """Operations a second, in the fastest of a few passes of this network over noise."""
    precision = precision or fastest_precision(device)
    gpus = [device] if device.type == "cuda" else []
    durations = []
    with SEEDING_LOCK, torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad(), without_tf32():
        network = Network(**vars(settings)).to(device)
        images = torch.randn(batch_size, settings.in_channels, *patch_size).to(device)
        classes = torch.zeros(batch_size, *patch_size, dtype=torch.long, device=device)
        for _ in range(_TIMED_STEPS):
            started = time.perf_counter()
            with autocast(precision, device):
                logits = network(images)
            loss = segmentation_loss(logits, classes)
            loss.backward()
            loss.item()  # which waits for the device
            durations.append(time.perf_counter() - started)
    return step_operations(patch_size, settings, batch_size) / min(durations)


def _unet_like(network: NetworkSettings) -> NetworkSettings:
    """The network itself if it has the U-Net's encoder, and otherwise one that costs about as much."""
    if network.encoder == "unet":
        return network
    filters = _VGG_COSTS_LIKE if network.is_plain else _RESNET_COSTS_LIKE
    return NetworkSettings(in_channels=1, num_classes=1, axes=network.axes, filters=(filters,))
