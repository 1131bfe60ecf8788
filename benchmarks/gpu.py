"""Time the triton back end beside the torch one on a GPU, on generated inputs.

    PYTHONPATH=src python benchmarks/gpu.py [--repeats N]

A time is the median wall time of one call, with the GPU idle before and after, so it includes the host's share.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from densefield import DenseCRF
from densefield.crf.sigmas import scale_posterior
from densefield.filtering.backends import feature_operator, grid_operator
from densefield.filtering.points import Points, plan_lattice
from densefield.options.crf import Backend

Stages = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, ...]
    classes: int
    channels: int  # of the image; with none, the posterior is the reference
    position_sigma: float
    feature_sigma: float
    smoothness_sigma: float = 1.0
    noise: float = 0.1  # of each voxel, beside the image's smooth part, which has a deviation of one
    iterations: int = 5


WORKLOADS = [
    Workload("patch, posterior reference", (16, 200, 200), 2, 0, 4.46, 0.3),
    Workload("patch, two noisy channels", (16, 200, 200), 2, 2, 4.46, 0.5, noise=1.0),
    Workload("volume, one channel", (112, 102, 120), 3, 1, 4.09, 0.3),
    Workload("photo, RGB", (375, 500), 21, 3, 80.0, 0.25, smoothness_sigma=3.0),
]


def smooth_noise(channels: int, shape: tuple[int, ...]) -> Tensor:
    """(1, channels, *shape) blobs, about eight voxels across."""
    coarse = torch.randn(1, channels, *(length // 8 + 2 for length in shape))
    field = torch.nn.functional.interpolate(coarse, shape, mode="bilinear" if len(shape) == 2 else "trilinear")
    return field / field.std()


def generate(workload: Workload, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Logits, and an image if the workload has one."""
    torch.manual_seed(0)
    logits = 3 * smooth_noise(workload.classes, workload.shape).to(device)
    if not workload.channels:
        return logits, None
    image = smooth_noise(workload.channels, workload.shape)
    return logits, (image + workload.noise * torch.randn_like(image)).to(device)


def whole_crf(workload: Workload, logits: Tensor, image: Tensor | None, backend: Backend) -> Stages:
    crf = DenseCRF(
        workload.classes,
        reference="posterior" if image is None else "image",
        position_sigma=workload.position_sigma,
        feature_sigma=workload.feature_sigma,
        smoothness_sigma=workload.smoothness_sigma,
        iterations=workload.iterations,
        backend=backend,
    ).to(logits.device)
    leaves, cotangent = [logits.detach().requires_grad_(), *crf.parameters()], torch.randn_like(logits)
    return {
        "forward": torch.no_grad()(lambda: crf(logits, image)),
        "forward and backward": lambda: torch.autograd.grad(crf(leaves[0], image), leaves, cotangent),
    }


def filter_stages(workload: Workload, logits: Tensor, image: Tensor | None, backend: Backend) -> Stages:
    values, shape = logits.softmax(1).flatten(2), workload.shape
    if image is None:
        channels = scale_posterior(values, np.full(workload.classes, workload.feature_sigma), full=False)
    else:
        channels = image.flatten(2) / workload.feature_sigma
    points = Points(channels, shape, (0.0,) * len(shape), (1 / workload.position_sigma,) * len(shape))
    lattice = feature_operator(points, None, values.dtype, backend)
    grid = grid_operator(shape, (1 / workload.smoothness_sigma,) * len(shape), backend, values.device)
    stages: Stages = {
        "lattice build": lambda: feature_operator(points, None, values.dtype, backend),
        "lattice pass": lambda: lattice.multiply(values),
        "grid pass": lambda: grid.multiply(values),
        "reference gradient of a pass": lambda: lattice.source_gradient(channels, values, logits.flatten(2)),
    }
    if backend != "triton":
        return stages

    from densefield.filtering.triton import blur, embedding, slicing, splat

    tables, plan = lattice.tables, plan_lattice(points)
    splatted = splat.splat(tables, values, None)
    return stages | {
        "embedding": lambda: embedding.embed(*plan, values.dtype),
        "splat": lambda: splat.splat(tables, values, None),
        "slice": lambda: slicing.slice_values(tables, points.dimensions, splatted, None, values),
        "blur": lambda: blur.blur(splatted.clone(), tables.neighbours, points.dimensions + 1, adjoint=False),
    }


def measure(run: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The median time in ms, and the peak memory in MiB beyond what was already held."""
    run()  # compiles, and fills the allocator's cache
    torch.cuda.reset_peak_memory_stats()
    held, times = torch.cuda.memory_allocated(), []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times), (torch.cuda.max_memory_allocated() - held) / 2**20


def report(workload: Workload, device: torch.device, repeats: int) -> None:
    inputs = generate(workload, device)
    fast, twin = (
        whole_crf(workload, *inputs, backend) | filter_stages(workload, *inputs, backend)
        for backend in ("triton", "torch")
    )
    difference = (fast["forward"]() - twin["forward"]()).abs().max().item()
    print(f"\n{workload.name}: {'×'.join(map(str, workload.shape[::-1]))}, {workload.classes} classes, ", end="")
    print(f"{workload.iterations} iterations. The back ends' logits differ by at most {difference:.0e}\n")
    print("| stage | triton | torch | speed-up | triton's peak | torch's peak |\n|---|---|---|---|---|---|")
    for stage, run in fast.items():
        ours, our_peak = measure(run, repeats)
        cells = [f"{ours:.2f} ms", "", "", f"{our_peak:.0f} MiB", ""]
        if stage in twin:
            theirs, their_peak = measure(twin[stage], repeats)
            cells[1], cells[2], cells[4] = f"{theirs:.2f} ms", f"{theirs / ours:.1f}×", f"{their_peak:.0f} MiB"
        print(f"| {stage} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not torch.cuda.is_available() or find_spec("triton") is None:
        raise SystemExit("This benchmark needs a CUDA GPU and Triton. On a CPU, use benchmarks/whole_crf.py.")
    import triton

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"Median of {options.repeats} runs. The goal on an H100, for the first forward pass: 5 ms, and 3× torch.")
    for workload in WORKLOADS:
        report(workload, torch.device("cuda"), options.repeats)


if __name__ == "__main__":
    main()
