"""Gives each rank a device, and its share of the CPU."""

import os
import socket
from numbers import Integral

import torch

from densefield.cgroups import allowed_cores
from densefield.devices import choose_device
from densefield.training.distributed.group import Ranks
from densefield.training.distributed.placement import Placement


def check_device_count(count: int, name: str | None) -> None:
    """Refuse more ranks than this machine has GPUs or cores for."""
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"devices is {count!r}; expected a whole number above zero.")
    if count == 1:
        return
    if _device_type(name) == "cuda":
        available = torch.cuda.device_count()
        unit = "GPU(s)"
    else:
        available = len(allowed_cores())
        unit = "CPU core(s)"
    if count > available:
        raise ValueError(
            f"--devices is {count}, but only {available} {unit} can be used here. Ask for fewer, or use several "
            "machines with torchrun or srun."
        )


def take_device(name: str | None, placement: Placement, ranks: Ranks) -> torch.device:
    _take_threads(ranks)
    device_types = set(ranks.gather(_device_type(name)))
    if len(device_types) > 1:
        raise ValueError("Some ranks have a GPU and others have none. Give each one, or pass --device cpu.")
    if device_types == {"cpu"}:
        return torch.device("cpu")
    # SLURM may show each task only its own GPU.
    device = torch.device("cuda", placement.local_rank % torch.cuda.device_count())
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    gpus = len(set(ranks.gather(uuid)))
    if gpus < ranks.count:
        raise ValueError(
            f"{placement.launcher} started {ranks.count} processes, but they have {gpus} GPU(s) between them. "
            "Start one for each GPU."
        )
    torch.cuda.set_device(device)
    return device


def _device_type(name: str | None) -> str:
    device = choose_device(name)
    if str(device) not in ("cpu", "cuda"):
        raise ValueError(
            f"--device is {device}, but several ranks need 'cpu' or 'cuda'. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    return device.type


def _take_threads(ranks: Ranks) -> None:
    """Divide the threads between the ranks that have the same cores of the same machine."""
    place = (socket.gethostname(), allowed_cores())
    ranks_here = ranks.gather(place).count(place)
    if "OMP_NUM_THREADS" not in os.environ:
        threads = min(torch.get_num_threads(), len(allowed_cores()))
        torch.set_num_threads(max(1, threads // ranks_here))
        # A script may train again, and must not divide its share a second time.
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
