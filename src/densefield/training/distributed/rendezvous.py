"""Connects the ranks. On one machine, nothing listens beyond the loopback interface.

Ranks trust each other and whatever reaches their ports. Torchrun's own port, and the meeting port of several SLURM
nodes, are open on every interface.
"""

import atexit
import os
import re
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
    if placement.on_one_machine:
        host = _LOOPBACK
    else:
        host = os.environ.get("MASTER_ADDR") or first_node(os.environ.get("SLURM_STEP_NODELIST", ""))
    is_first = placement.rank == 0
    listener = None
    if is_first and host == _LOOPBACK:
        # Left to itself, the store listens on every interface, whatever the host.
        try:
            listener = socket.create_server((host, port)).detach()
        except OSError as error:
            raise OSError(f"The ranks cannot meet: {error.strerror}. Set MASTER_PORT to a free port.") from error
    return distributed.TCPStore(host, port, placement.count, is_first, master_listen_fd=listener)


def _port() -> int:
    port = os.environ.get("MASTER_PORT")
    if not port:
        job = int(os.environ.get("SLURM_JOB_ID", 0))
        step = int(os.environ.get("SLURM_STEP_ID", 0))
        return _PORTS[(101 * job + step) % len(_PORTS)]
    # With 0, the first rank would wait at a port that no other knows.
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"MASTER_PORT is {port}; expected a number from 1 to 65535.")
    return int(port)


def first_node(node_list: str) -> str:
    """The first host in a SLURM node list: gpu03 in "gpu[03-05,9],login1"."""
    if not node_list:
        raise ValueError("SLURM_STEP_NODELIST is not set. Set MASTER_ADDR to the node of the first task.")
    first_of_each_range = re.sub(r"\[(\d+).*?\]", r"\1", node_list)
    return re.split("[, ]", first_of_each_range)[0]


def _loopback_interface() -> str:
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == _LOOPBACK for entry in addresses):
            return interface
    return "lo"
