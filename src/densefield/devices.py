"""Where work runs: which device, and how the cores are shared."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import torch

from densefield.cgroups import cpu_quota
from densefield.images.memory import memory_limit


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device asked for or, with none, a CUDA GPU if there is one and else the CPU.

    Every job starts here, so this is also where torch's threads are brought within a container's quota.
    """
    _keep_to_cpu_quota()
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.device(name)
    known = ["cpu"]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        known.append(accelerator.type)
        for index in range(torch.accelerator.device_count()):
            known.append(f"{accelerator.type}:{index}")
    if str(name).lower() not in known:
        raise ValueError(f"There is no device {str(name)!r} here; choose from {', '.join(known)}.")
    return torch.device(str(name).lower())


def _keep_to_cpu_quota() -> None:
    """Torch starts a thread for each of the machine's cores, and under a quota they use it up by waiting."""
    quota = cpu_quota()
    if quota is not None and torch.get_num_threads() > quota:
        torch.set_num_threads(quota)


def device_memory(device: torch.device) -> int:
    """The bytes that work on this device can count on, at most."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_limit()


def device_of_job(device: torch.device, job: int) -> torch.device:
    """The device for one of several jobs that run side by side. They take the GPUs in turn, unless one is named."""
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
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if values.dtype == torch.bfloat16:  # which NumPy lacks
        values = values.float()
    return values.numpy(force=True)


class SharedCores(ThreadPoolExecutor):
    """Threads that divide torch's cores between them. The kernels release the GIL, and threads share their memory.

    Leaving its block drops the work that has not begun.
    """

    def __init__(self, jobs: int) -> None:
        self._cores = torch.get_num_threads()
        cores_each = max(1, self._cores // jobs)
        super().__init__(jobs, initializer=torch.set_num_threads, initargs=(cores_each,))

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)
        torch.set_num_threads(self._cores)  # a worker's count becomes the default for new threads


def affordable_jobs(tasks: int, bytes_each: int) -> int:
    """How many jobs to run at once: one for each core, as far as there is work and memory for them."""
    memory = min(psutil.virtual_memory().available, memory_limit() // 2)
    return max(1, min(torch.get_num_threads(), tasks, memory // bytes_each))
