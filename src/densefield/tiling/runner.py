"""What one command's tiled cases share: the options, the cluster and the progress display."""

import math
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Self

from densefield.devices import affordable_jobs, choose_device_name, device_memory
from densefield.engine.threads import thread_count
from densefield.images.lazy import Window
from densefield.images.memory import memory_limit
from densefield.outputs.progress import CountDisplay
from densefield.tiling.cluster import Cluster, Result, Work, run_here
from densefield.tiling.limits import checked_tile

# The memory for all the tiles that are in work at once.
USUAL_BYTES = 1.5e9
# A fifth of a tile's work is serial, so more threads than this would mostly wait.
_MOST_THREADS_A_TILE = 4


class Runner:
    """Runs tiles on this machine or, inside its `with` block, on a cluster.

    Attributes:
        device: The device of this process. With a cluster it is the CPU, as the machine that submits may have no GPU.
        worker_device: The device as the user named it. Each worker resolves it for itself.
    """

    def __init__(self, tile: int | None, scheduler: str | None, device: str | None, *, progress: bool) -> None:
        self.tile = checked_tile(tile)
        self.worker_device = device
        self.progress = progress
        if scheduler is not None:
            device = "cpu"
        self.device = choose_device_name(device)
        self._scheduler = scheduler
        self._cluster: Cluster | None = None

    def __enter__(self) -> Self:
        if self._scheduler is not None:
            self._cluster = Cluster(self._scheduler)
        return self

    def __exit__(self, *_: object) -> None:
        if self._cluster:
            self._cluster.close()

    def with_tile(self, side: int) -> Self:
        """Return a runner on the same device or cluster, with tiles of this side."""
        other = copy(self)
        other.tile = side
        return other

    @property
    def is_forced(self) -> bool:
        """Whether the options ask for tiles, even for an image that would fit in memory."""
        return self.tile is not None or self._scheduler is not None

    @property
    def memory(self) -> int:
        """The most that a whole image, or one tile, should be planned to take. Estimates are rough."""
        return min(memory_limit(), device_memory(self.device)) // 2

    @property
    def tiles_at_once(self) -> int:
        """How many tiles can be in work, if memory allows. A cluster's workers are unknown, and count as one."""
        if self.device == "cpu" and self._scheduler is None:
            return thread_count()
        return 1

    def run(
        self, work: Work[Result], windows: Sequence[Window], display: CountDisplay, *, folder: Path, bytes_each: int
    ) -> list[Result]:
        """Return the result of `work` for each window, in their order. Workers must be able to see `folder`."""
        if not windows:
            return []
        if self._cluster is None:
            return run_here(work, windows, self._jobs(len(windows), bytes_each), display.advance)
        if not self._cluster.has_workers:
            display.note(f"Waiting for a worker. Start one with: dask worker {self._scheduler}")
        return self._cluster.run(work, windows, folder, display.advance)

    def _jobs(self, tasks: int, bytes_each: int) -> int:
        """Return how many tiles to run at once. Where they outgrow the usual memory, several threads share each."""
        cores = self.tiles_at_once
        wanted = max(round(USUAL_BYTES / bytes_each), math.ceil(cores / _MOST_THREADS_A_TILE))
        affordable = affordable_jobs(min(tasks, cores, wanted), bytes_each)
        threads_a_tile = math.ceil(cores / affordable)
        return cores // threads_a_tile
