"""Time the whole CRF (lattice build, both kernels, five iterations) beside pydensecrf.

    DENSEFIELD_DATA=FOLDER python benchmarks/whole_crf.py [--threads N] [--repeats N]

Both start from arrays in memory and end with probabilities. pydensecrf is handed its features ready made,
while densefield's time includes making them and checking its input.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from pydensecrf import densecrf
from workloads import APPEARANCE_WEIGHT, ITERATIONS, SMOOTHNESS_WEIGHT, Workload, load_workloads

import densefield


def with_densefield(workload: Workload) -> Callable[[], np.ndarray]:
    crf = densefield.DenseCRF(
        len(workload.logits),
        reference="posterior" if workload.image is None else "image",
        appearance_weight=APPEARANCE_WEIGHT,
        position_sigma=workload.position_sigma,
        feature_sigma=workload.feature_sigma,
        smoothness_weight=SMOOTHNESS_WEIGHT,
        smoothness_sigma=workload.smoothness_sigma,
        iterations=ITERATIONS,
    )
    logits = torch.from_numpy(workload.logits)[None]
    image = None if workload.image is None else torch.from_numpy(workload.image)[None]

    @torch.no_grad()
    def run() -> np.ndarray:
        return crf(logits, image).softmax(1)[0].numpy()

    return run


def with_pydensecrf(workload: Workload) -> Callable[[], np.ndarray]:
    classes = len(workload.logits)
    kernels = [
        (workload.features(), APPEARANCE_WEIGHT),
        (workload.positions() / workload.smoothness_sigma, SMOOTHNESS_WEIGHT),
    ]
    energy = -workload.logits.reshape(classes, -1)

    def run() -> np.ndarray:
        crf = densecrf.DenseCRF(energy.shape[1], classes)
        crf.setUnaryEnergy(energy)
        for features, weight in kernels:
            crf.addPairwiseEnergy(features, compat=weight, normalization=densecrf.NORMALIZE_AFTER)
        return np.asarray(crf.inference(ITERATIONS)).reshape(workload.logits.shape)

    return run


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    print(f"Median of {options.repeats} alternating runs; densefield on {options.threads} thread(s)\n")
    print("| workload | voxels | classes | pydensecrf | densefield | speed-up | same label | mean ΔQ |")
    print("|---|---|---|---|---|---|---|---|")
    gains = []
    for workload in load_workloads():
        peer, ours = with_pydensecrf(workload), with_densefield(workload)
        expected, found = peer(), ours()  # also compiles, which is not timed
        times = [(seconds(peer), seconds(ours)) for _ in range(options.repeats)]
        peer_time, our_time = map(statistics.median, zip(*times, strict=True))
        gains.append(peer_time / our_time)
        print(
            f"| {workload.name} | {'×'.join(map(str, found.shape[:0:-1]))} | {len(found)} "
            f"| {1000 * peer_time:.0f} ms | {1000 * our_time:.0f} ms | {gains[-1]:.1f}× "
            f"| {np.mean(expected.argmax(0) == found.argmax(0)):.3%} | {np.abs(expected - found).mean():.0e} |",
            flush=True,
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(gains):.1f}×")


if __name__ == "__main__":
    main()
