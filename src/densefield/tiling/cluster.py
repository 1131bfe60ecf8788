"""Where tasks run: on Dask's threads in this process, which open no port, or on a Dask cluster.

A task reads its own voxels and writes its own result, so neither passes through Dask. This module imports no torch,
as a cluster's scheduler has to import it.

Dask's `map_overlap` is not used: it would send halos between workers, and could not resume.
"""

import gc
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from densefield.extras import import_extra
from densefield.images.lazy import Window

Result = TypeVar("Result")
Work = Callable[[Window], Result]


def run_here(work: Work[Result], windows: Sequence[Window], jobs: int, advance: Callable[[], None]) -> list[Result]:
    """Call `work` on each window, on `jobs` threads of this process. `advance` is called after each."""
    import dask.threaded
    from dask.callbacks import Callback

    from densefield.devices import SharedCores

    # Dask takes the last key first, and neighbouring tiles find each other's voxels still in the system's cache.
    graph = {("tile", -index): (partial(work, window),) for index, window in enumerate(windows)}
    counter = Callback(posttask=lambda *_: advance())
    with SharedCores(jobs) as pool:
        return list(dask.threaded.get(graph, list(graph), pool=pool, callbacks=[counter._callback]))


class Cluster:
    """A connection to a scheduler. It listens on no port itself."""

    def __init__(self, address: str) -> None:
        from dask import config
        from dask.utils import parse_timedelta

        distributed = import_extra("distributed", "--scheduler")
        self._address = address
        # The connection is made on a thread with our own deadline, as Dask waits for ever on a port that is
        # open but is not a scheduler's.
        connecting: Future[Any] = Future()

        def connect() -> None:
            try:
                connecting.set_result(distributed.Client(address, set_as_default=False))
                return
            except Exception as error:
                reason = str(error)
            gc.collect()  # a half-built client that is collected only at exit blocks it for a minute
            connecting.set_exception(ConnectionError(reason))

        Thread(target=connect, daemon=True).start()
        try:
            self._client = connecting.result(parse_timedelta(config.get("distributed.comm.timeouts.connect")))
        except Exception as error:
            message = (
                f"No Dask scheduler answers at {address!r}. Give the address that `dask scheduler` printed, such as "
                "tcp://127.0.0.1:8786, or leave --scheduler out to run on this machine."
            )
            if address.startswith("tls"):
                message += " For tls://, Dask's configuration must name the certificates."
            raise ValueError(message) from error

    def close(self) -> None:
        self._client.close()

    @property
    def has_workers(self) -> bool:
        with suppress(OSError):
            if self._client.status == "running":
                return bool(self._client.nthreads())
        raise self._connection_lost()

    def run(
        self, work: Work[Result], windows: Sequence[Window], folder: Path, advance: Callable[[], None]
    ) -> list[Result]:
        """Call `work` on each window, on workers that can see `folder`. A lost worker's tasks go to the others."""
        from distributed import KilledWorker, as_completed

        # As bytes, or the scheduler would import torch to unpack the task.
        task = partial(_on_worker, pickle.dumps(work), folder, version("densefield"))
        results: list[Any] = [None] * len(windows)
        futures = self._client.map(task, [_as_bounds(window) for window in windows], key="tile", pure=False)
        places = {future: place for place, future in enumerate(futures)}
        try:
            for future in as_completed(futures, loop=self._client.loop):
                results[places.pop(future)] = future.result()
                future.release()  # or it would be computed again if its worker were lost
                advance()
        except KilledWorker as error:
            raise OSError(
                f"One tile ended several workers of {self._address}, which usually means that they ran out of memory. "
                "Give each more memory or fewer threads, or start again with a smaller --tile."
            ) from error
        except CancelledError as error:
            raise self._connection_lost() from error
        finally:
            for future in places:
                future.release()
        return results

    def _connection_lost(self) -> ConnectionError:
        return ConnectionError(f"The scheduler at {self._address} has gone, or has cancelled the job.")


def _as_bounds(window: Window) -> tuple[tuple[int, int], ...]:
    return tuple((side.start, side.stop) for side in window)


def _on_worker(work: bytes, folder: Path, expected_version: str, bounds: Sequence[tuple[int, int]]) -> Any:
    worker_version = version("densefield")
    if worker_version != expected_version:
        raise ValueError(
            f"A worker has densefield {worker_version}, but this is {expected_version}. Install one version everywhere."
        )
    if not folder.is_dir():
        raise FileNotFoundError(
            f"A worker cannot see {folder}. The inputs, the model and --out must lie on a file system that all the "
            "workers share, under the same paths."
        )
    window = tuple(slice(start, stop) for start, stop in bounds)
    return pickle.loads(work)(window)
