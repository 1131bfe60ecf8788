"""Connects the ranks. On one machine, nothing listens beyond the loopback interface."""

import atexit
import os
import socket
from functools import cache
from typing import cast

import psutil
import torch
from torch import distributed

from densefield.training.distributed.group import Ranks
from densefield.training.distributed.placement import Placement

_LOOPBACK = "127.0.0.1"
# Below the ports that the system hands out.
_PORTS = range(15_000, 30_000)


def meet(placement: Placement) -> Ranks:
    try:
        return Ranks(_control_group(placement))
    except RuntimeError as error:
        raise ConnectionError(
            f"Rank {placement.rank} of {placement.count} could not meet the others: {str(error).splitlines()[0]} "
            "Check that all have started and can reach MASTER_ADDR and MASTER_PORT, and that GLOO_SOCKET_IFNAME "
            "names a network that they share."
        ) from error


@cache  # a script may train more than once, and ranks can meet only once
def _control_group(placement: Placement) -> "distributed.ProcessGroup":
    """A group on the CPU, whose messages never queue behind a GPU's work."""
    if placement.on_one_machine:
        # They would otherwise listen at the address of the machine's name.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _loopback_interface()
    if not distributed.is_initialized():
        has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
        distributed.init_process_group(
            backend, store=_store(placement), rank=placement.rank, world_size=placement.count
        )
        atexit.register(_leave)
    return cast("distributed.ProcessGroup", distributed.new_group(backend="gloo"))


def _leave() -> None:
    _control_group.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _store(placement: Placement) -> "distributed.Store | None":
    """None leaves it to torchrun, which has its own."""
    if placement.meeting_file:
        return distributed.FileStore(str(placement.meeting_file), placement.count)
    if placement.launcher == "torchrun":
        return None
    port = _port()
    host = _LOOPBACK if placement.on_one_machine else os.environ.get("MASTER_ADDR") or _first_node()
    is_first, listener = placement.rank == 0, None
    if is_first and host == _LOOPBACK:
        # Left to itself, the store listens on every interface, whatever the host.
        try:
            listener = socket.create_server((host, port)).detach()
        except OSError as error:
            raise OSError(f"The ranks cannot meet: {error.strerror}. Set MASTER_PORT to a free port.") from error
    return distributed.TCPStore(host, port, placement.count, is_first, master_listen_fd=listener)


def _port() -> int:
    if not (asked := os.environ.get("MASTER_PORT")):
        job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        return _PORTS[(101 * job + step) % len(_PORTS)]
    # With 0, the first rank would wait at a port that no other knows.
    if not (asked.isdecimal() and 0 < int(asked) < 2**16):
        raise ValueError(f"MASTER_PORT is {asked}; expected a number from 1 to 65535.")
    return int(asked)


def _first_node() -> str:
    from lightning_fabric.plugins.environments import SLURMEnvironment

    if not (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        raise ValueError("SLURM_STEP_NODELIST is not set. Set MASTER_ADDR to the node of the first task.")
    return SLURMEnvironment.resolve_root_node_address(nodes)


def _loopback_interface() -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(own.address == _LOOPBACK for own in addresses)), "lo")
