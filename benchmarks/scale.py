"""Time and peak memory as volumes grow, up to a whole CT. Each measurement has a fresh process. Linux only.

    DENSEFIELD_DATA=FOLDER python benchmarks/scale.py [time | memory | ct] [--threads N] [--repeats N]

A volume of any size is a real one, mirrored at its faces as often as needed.
"""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from printing import print_header, print_row
from solvers import with_densefield, with_pydensecrf
from timing import median_seconds, ms, parse_options, seconds
from workloads import Workload, load_workloads

SMALL, LARGE = (29, 200, 176), (72, 400, 352)
SHAPES = [(SMALL, LARGE), (SMALL, LARGE), ((112, 102, 88), (224, 204, 220))]
WHOLE_CT = (336, 512, 512)


def resized(workload: Workload, shape: tuple[int, ...]) -> Workload:
    def mirror(field: np.ndarray) -> np.ndarray:
        padding = [(0, 0), *((0, max(0, new - old)) for new, old in zip(shape, field.shape[1:], strict=True))]
        return np.pad(field, padding, "symmetric")[:, *map(slice, shape)].copy()

    return replace(
        workload, logits=mirror(workload.logits), image=None if workload.image is None else mirror(workload.image)
    )


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (torch.get_num_threads(),)) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def one_call(solver: Callable[[Workload], Any], workload: Workload, shape: tuple[int, ...]) -> tuple[float, int]:
    """Seconds, and the peak bytes beyond those of the inputs."""
    solver(resized(workload, (16, 32, 32)))()  # loads the kernels
    run = solver(resized(workload, shape))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident_bytes("VmRSS")
    return seconds(run), resident_bytes("VmHWM") - before


def nanoseconds_per_voxel(workload: Workload, shapes: tuple[tuple[int, ...], ...], repeats: int) -> np.ndarray:
    times = median_seconds(*(with_densefield(resized(workload, shape)) for shape in shapes), repeats=repeats)
    return 1e9 * np.array(times) / np.prod(shapes, axis=1)


def time_per_voxel(workloads: list[Workload], repeats: int) -> None:
    print_header("workload", "voxels", "time a voxel", "voxels", "time a voxel", "ratio")
    for workload, shapes in zip(workloads, SHAPES, strict=False):
        small, large = in_fresh_process(nanoseconds_per_voxel, workload, shapes, repeats)
        sizes = [f"{np.prod(shape) / 1e6:.1f} million" for shape in shapes]
        print_row(workload.name, sizes[0], f"{small:.0f} ns", sizes[1], f"{large:.0f} ns", f"{large / small:.2f}")


def memory_per_voxel(workloads: list[Workload], repeats: int) -> None:
    print_header("workload", "voxels", "densefield", "pydensecrf")
    for workload in workloads[:2]:
        for shape in (SMALL, LARGE):
            peaks = [
                in_fresh_process(one_call, solver, workload, shape)[1] for solver in (with_densefield, with_pydensecrf)
            ]
            voxels = np.prod(shape)
            print_row(
                workload.name, f"{voxels / 1e6:.1f} million", *(f"{peak / voxels:.0f} bytes a voxel" for peak in peaks)
            )


def whole_ct(workloads: list[Workload], repeats: int) -> None:
    print_header("512×512×336, 3 classes", "time", "peak memory")
    ct = workloads[2]
    for name, workload in (("the CT as reference", ct), ("the posterior", replace(ct, image=None, feature_sigma=0.3))):
        duration, peak = in_fresh_process(one_call, with_densefield, workload, WHOLE_CT)
        print_row(name, ms(duration), f"{peak / 1e9:.1f} GB")


def main() -> None:
    parts = {"time": time_per_voxel, "memory": memory_per_voxel, "ct": whole_ct}
    options, workloads = parse_options(__doc__, repeats=9, parts=parts), load_workloads()
    for name in [options.part] if options.part else parts:
        parts[name](workloads, options.repeats)


if __name__ == "__main__":
    main()
