"""Threads that divide torch's cores between them. The kernels release the GIL, and threads share their memory."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from densefield.images.memory import memory_limit


class SharedCores(ThreadPoolExecutor):
    """Leaving its block drops the work that has not begun."""

    def __init__(self, jobs: int) -> None:
        self._cores = torch.get_num_threads()
        super().__init__(jobs, initializer=torch.set_num_threads, initargs=(max(1, self._cores // jobs),))

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)
        torch.set_num_threads(self._cores)  # a worker's count becomes the default for new threads


def affordable_jobs(tasks: int, bytes_each: int) -> int:
    """One for each core, as far as there is work and memory for them."""
    affordable = min(psutil.virtual_memory().available, memory_limit() // 2) // bytes_each
    return max(1, min(torch.get_num_threads(), tasks, affordable))
