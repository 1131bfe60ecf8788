"""Where work runs: which device, and how the cores are shared.

Torch takes seconds to load and `refine` needs none on a CPU, so each function here imports it only when it must.
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil

from densefield.cgroups import cpu_quota
from densefield.engine.threads import loaded_torch, set_thread_count, thread_count
from densefield.images.memory import memory_limit

if TYPE_CHECKING:
    import torch

# What the drivers of NVIDIA, AMD and Windows' Linux subsystem provide.
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def choose_device(name: "str | torch.device | None") -> "torch.device":
    """The device asked for or, with none, a CUDA GPU if there is one and else the CPU."""
    import torch

    return torch.device(choose_device_name(name))


def choose_device_name(name: "str | torch.device | None") -> str:
    """`choose_device` for a job that needs no torch on a CPU.

    Every job starts here, so this is also where torch's threads are brought within a container's quota.
    """
    if loaded_torch() is None and _surely_means_cpu(name):
        return "cpu"
    import torch

    quota = cpu_quota()
    # Torch starts a thread for each of the machine's cores, and under a quota they use it up by waiting.
    if quota is not None and torch.get_num_threads() > quota:
        torch.set_num_threads(quota)
    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    known = ["cpu"]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        known.append(accelerator.type)
        for index in range(torch.accelerator.device_count()):
            known.append(f"{accelerator.type}:{index}")
    if str(name).lower() not in known:
        raise ValueError(f"There is no device {str(name)!r} here; choose from {', '.join(known)}.")
    return str(name).lower()


def _surely_means_cpu(name: object) -> bool:
    if name is not None:
        return str(name).lower() == "cpu"
    return sys.platform != "win32" and not any(Path(file).exists() for file in _GPU_FILES)


def device_memory(device: "str | torch.device") -> int:
    """The bytes that work on this device can count on, at most."""
    if not str(device).startswith("cuda"):
        return memory_limit()
    import torch

    return torch.cuda.get_device_properties(device).total_memory


def device_of_job(device: "torch.device", job: int) -> "torch.device":
    """The device for one of several jobs that run side by side. They take the GPUs in turn, unless one is named."""
    import torch

    if device.type != "cuda" or device.index is not None:
        return device
    return torch.device("cuda", job % torch.cuda.device_count())


def is_out_of_memory(error: BaseException) -> bool:
    # Torch has no exception of its own for a failed allocation on the CPU.
    if isinstance(error, RuntimeError):
        return re.search("allocate|out of memory", str(error)) is not None
    return isinstance(error, MemoryError)


def as_numpy(values: object) -> np.ndarray:
    """An array of a tensor on any device, or of whatever NumPy takes. It shares their memory where it can."""
    torch = loaded_torch()
    if torch is None or not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if values.dtype == torch.bfloat16:  # which NumPy lacks
        values = values.float()
    return values.numpy(force=True)


class SharedCores(ThreadPoolExecutor):
    """Threads that divide the cores between them. The kernels release the GIL, and threads share their memory.

    Leaving its block drops the work that has not begun.
    """

    def __init__(self, jobs: int) -> None:
        self._cores = thread_count()
        cores_each = max(1, self._cores // jobs)
        super().__init__(jobs, initializer=set_thread_count, initargs=(cores_each,))

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)
        torch = loaded_torch()
        if torch is not None:
            torch.set_num_threads(self._cores)  # a worker's count becomes the default for new threads


def affordable_jobs(tasks: int, bytes_each: int) -> int:
    """How many jobs to run at once: one for each core, as far as there is work and memory for them."""
    memory = min(psutil.virtual_memory().available, memory_limit() // 2)
    return max(1, min(thread_count(), tasks, memory // bytes_each))
