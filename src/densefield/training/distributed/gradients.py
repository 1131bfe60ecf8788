"""Averages gradients over the ranks.

The learning rate is not scaled with their number. The Dice loss and batch normalisation see a rank's own batch alone.
"""

import warnings

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from densefield.training.distributed.group import Ranks


def with_averaged_gradients(module: nn.Module, device: torch.device, ranks: Ranks) -> nn.Module:
    """Wrap a module in DDP.

    Only its backward pass communicates, so an error in the forward pass can still be told to the other ranks.
    """
    # Channels-last gradients differ in the stride of an axis of length one, which changes no address.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    # The CRF's parameters are unused in the warm-up. Told to look for such, DDP complains when it finds none.
    module.register_parameter("never_used", nn.Parameter(torch.zeros(1, device=device)))
    ranks.gather(None)  # the last moment at which a rank can say that it has failed
    with ranks.in_step(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)  # torch 2.10 lacks its successor
        return DistributedDataParallel(module, find_unused_parameters=True, broadcast_buffers=False)
