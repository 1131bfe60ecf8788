"""Split the whole CRF's time by stage, beside the time that memory needs to move each stage's data once.

    DENSEFIELD_DATA=FOLDER python benchmarks/stages.py [--threads N] [--repeats N]

A stage's floor is the bytes that its kernels must read and write, over the speed of a copy that is far larger
than the caches. A stage whose data stay in a cache can beat it.
"""

import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from printing import print_header, print_row
from solvers import with_densefield
from timing import median_seconds, ms, parse_options, seconds
from workloads import Workload, load_workloads

from densefield.engine.kernels import runtime

EMBED, NUMBER, FIRST = "embed", "number and link vertices", "normaliser and first splat"
BLUR, SMOOTH, STEP = "merge and blur", "smoothness kernel", "slice, update and splat"
OUTSIDE = "checks, features, Python and the last softmax"


def size(*values: Any) -> int:
    """The bytes of the arrays among these values, and inside those that are tuples."""
    return sum(size(*value) if isinstance(value, tuple) else getattr(value, "nbytes", 0) for value in values)


# Each kernel's stage, and the bytes that it moves, from its arguments. A * takes those that are small.
KERNELS: dict[str, tuple[str, Callable[..., int]]] = {
    "_embed": (EMBED, lambda source, *rest: size(source, *rest[-3:])),
    "_mark_in_pages": (NUMBER, lambda pages, marks, keys: size(pages, marks, keys, keys)),
    "_count": (NUMBER, size),
    "_renumber": (NUMBER, lambda bitmap, vertices, _: size(bitmap, vertices, vertices)),
    "_link": (NUMBER, size),
    "splat": (FIRST, lambda values, scale, tables, sums, *_: size(values, scale, tables, sums)),
    "slice_": (FIRST, lambda blurred, tables, scale, result, *_: size(blurred, tables, scale, result)),
    "merge": (BLUR, size),
    "blur": (BLUR, lambda runs, buffers, neighbours, passes: len(passes) * size(buffers, neighbours[0])),
    "correlate_strip": (SMOOTH, size),
    "correlate_bands": (SMOOTH, lambda run, field, before, y, x, after, *rest: size(field, before, after, rest[-1])),
    "forward_step": (STEP, lambda messages, tables, scratch, *rest: size(messages, tables, *rest)),
}


def bandwidth() -> float:
    """Bytes read and written in a second."""
    source, target = (torch.from_numpy(np.ones(2**27, np.float32)) for _ in range(2))
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source), repeats=9)[0]


def one_run(run: Callable[[], object]) -> tuple[Counter, Counter]:
    """Seconds and bytes, by stage."""
    times, moved, run_jobs = Counter(), Counter(), runtime.run_jobs

    def timed(compiled: Any, jobs: int, arguments: tuple[Any, ...], max_threads: int | None) -> None:
        stage, count_bytes = KERNELS[compiled.py_func.__name__]
        times[stage] += seconds(lambda: run_jobs(compiled, jobs, arguments, max_threads))
        moved[stage] += count_bytes(*arguments)

    with patch.object(runtime, "run_jobs", timed):
        times[OUTSIDE] = seconds(run) - times.total()
    return times, moved


def column(workload: Workload, repeats: int, speed: float) -> list[str]:
    run = with_densefield(workload)
    _, moved = one_run(run)
    runs = [one_run(run)[0] for _ in range(repeats)]
    times = Counter({stage: statistics.median(times[stage] for times in runs) for stage in runs[0]})
    rows = [(times[stage], moved[stage]) for stage in (EMBED, NUMBER, FIRST, BLUR, SMOOTH, STEP, OUTSIDE)]
    rows.append((times.total(), moved.total()))
    return [f"{ms(time)}, {time * speed / count:.1f}×" if count else ms(time) for time, count in rows]


def main() -> None:
    options, workloads, speed = parse_options(__doc__, repeats=21), load_workloads(), bandwidth()
    print(f"A copy moves {speed / 1e9:.0f} GB/s on {options.threads} thread(s). Cells are time, and time over floor.")
    columns = [column(workload, options.repeats, speed) for workload in workloads]
    print_header("stage", *(workload.name for workload in workloads))
    for row in zip((EMBED, NUMBER, FIRST, BLUR, SMOOTH, STEP, OUTSIDE, "all"), *columns, strict=True):
        print_row(*row)


if __name__ == "__main__":
    main()
