"""Averages gradients over the ranks, with DDP as Fabric sets it up.

Importing Fabric changes the environment and the warning filters, so a process that trains alone never does.
"""

import logging
import warnings

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.strategies import DDPStrategy
from torch import nn

from densefield.training.distributed.group import Ranks


class _AlreadyMet(LightningEnvironment):
    """To Fabric each rank is a node with one device, so machines may hold any numbers of them."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._rank


def with_averaged_gradients(module: nn.Module, device: torch.device, ranks: Ranks) -> nn.Module:
    """Only its backward pass communicates, so an error in the forward pass can still be told to the others."""
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    # Channels-last gradients differ in the stride of an axis of length one, which changes no address.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    # On a GPU, Fabric builds DDP on a stream of its own. Torch then waits for that stream, and says so.
    warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")
    # The CRF's parameters are unused in the warm-up. Told to look for such, DDP complains when it finds none.
    module.register_parameter("never_used", nn.Parameter(torch.zeros(1, device=device)))
    strategy = DDPStrategy(
        parallel_devices=[device],
        cluster_environment=_AlreadyMet(ranks.rank),
        find_unused_parameters=True,
        broadcast_buffers=False,
    )
    fabric = Fabric(accelerator=device.type, devices=1, num_nodes=ranks.count, strategy=strategy)
    fabric.launch()
    ranks.gather(None)
    with ranks.in_step(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)  # torch 2.10 lacks its successor
        return fabric.setup_module(module, move_to_device=False)
