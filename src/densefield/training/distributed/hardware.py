"""Gives each rank a device, and its share of the CPU."""

import os
import socket
from numbers import Integral

import torch

from densefield.devices import choose_device
from densefield.training.distributed.group import Ranks
from densefield.training.distributed.placement import Placement


def check_device_count(count: int, name: str | None) -> None:
    """Whether this machine can run that many ranks."""
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"devices is {count!r}; expected a whole number above zero.")
    if count == 1:
        return
    is_gpu = _shared_kind(name) == "cuda"
    found, what = (torch.cuda.device_count(), "GPU(s)") if is_gpu else (len(_cores()), "CPU core(s)")
    if count > found:
        raise ValueError(
            f"--devices is {count}, but only {found} {what} can be used here. Ask for fewer, or use several "
            "machines with torchrun or srun."
        )


def take_device(name: str | None, placement: Placement, ranks: Ranks) -> torch.device:
    _take_threads(ranks)
    kinds = set(ranks.gather(_shared_kind(name)))
    if len(kinds) > 1:
        raise ValueError("Some ranks have a GPU and others have none. Give each one, or pass --device cpu.")
    if kinds == {"cpu"}:
        return torch.device("cpu")
    # SLURM may show each task only its own GPU.
    device = torch.device("cuda", placement.local_rank % torch.cuda.device_count())
    if (gpus := len(set(ranks.gather(str(torch.cuda.get_device_properties(device).uuid))))) < ranks.count:
        raise ValueError(
            f"{placement.launcher} started {ranks.count} processes, but they have {gpus} GPU(s) between them. "
            "Start one for each GPU."
        )
    torch.cuda.set_device(device)
    return device


def _shared_kind(name: str | None) -> str:
    device = choose_device(name)
    if str(device) not in ("cpu", "cuda"):
        raise ValueError(
            f"--device is {device}, but several ranks need 'cpu' or 'cuda'. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    return device.type


def _take_threads(ranks: Ranks) -> None:
    own = (socket.gethostname(), _cores())
    sharing = ranks.gather(own).count(own)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(_cores())) // sharing))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or Fabric would choose again


def _cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
