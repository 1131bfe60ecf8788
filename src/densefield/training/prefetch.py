"""Cuts and augments the next batches on other threads, while this one trains."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch

from densefield.training.patches import Batch

_MOST_WORKERS = 8


def spare_threads(device: torch.device) -> int:
    """How many threads can prepare batches. On a CPU the network has every core, and would only wait for them."""
    if device.type == "cpu":
        return 0
    return min(torch.get_num_threads(), _MOST_WORKERS)


class Prefetcher:
    """Gives `make_batch(number)`, and starts on the batches that follow at steps of `stride`."""

    def __init__(self, make_batch: Callable[[int], Batch], *, stride: int, workers: int) -> None:
        self._make_batch = make_batch
        self._stride = stride
        self._workers = workers
        self._pool = ThreadPoolExecutor(max(workers, 1), initializer=torch.set_num_threads, initargs=(1,))
        self._pending: dict[int, Future[Batch]] = {}

    def __enter__(self) -> Self:
        self._threads = torch.get_num_threads()
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._workers:
            torch.set_num_threads(self._threads)  # a worker's count becomes the default for new threads

    def __call__(self, number: int) -> Batch:
        if not self._workers:
            return self._make_batch(number)
        for ahead in range(self._workers + 1):
            later = number + ahead * self._stride
            if later not in self._pending:
                self._pending[later] = self._pool.submit(self._make_batch, later)
        return self._pending.pop(number).result()
