"""Time the pydensecrf drop-in beside pydensecrf, through the same calls, and compare their Q.

DENSEFIELD_DATA=FOLDER python benchmarks/drop_in.py [--threads N] [--repeats N]
"""

from collections.abc import Callable
from types import ModuleType

import numpy as np
from printing import print_header, print_row
from pydensecrf import densecrf as original
from solvers import through_interface
from timing import median_seconds, ms, parse_options
from workloads import ITERATIONS, Workload, load_workloads

from densefield.pydensecrf import densecrf as drop_in

Solver = Callable[[ModuleType, Workload], Callable[[], np.ndarray]]


def usual_script(densecrf: ModuleType, photo: Workload) -> Callable[[], np.ndarray]:
    """The 2D calls with the customary weights and the default, symmetric normalisation. They make the features too."""
    classes, height, width = photo.logits.shape
    energy = -photo.logits.reshape(classes, -1)
    image = np.ascontiguousarray(photo.reference().transpose(1, 2, 0), np.uint8)

    def run() -> np.ndarray:
        crf = densecrf.DenseCRF2D(width, height, classes)
        crf.setUnaryEnergy(energy)
        crf.addPairwiseGaussian(sxy=photo.smoothness_sigma, compat=3)
        crf.addPairwiseBilateral(sxy=photo.position_sigma, srgb=photo.feature_sigma, rgbim=image, compat=10)
        return np.asarray(crf.inference(ITERATIONS)).reshape(photo.logits.shape)

    return run


def compare(name: str, solver: Solver, workload: Workload, repeats: int) -> None:
    peer, ours = solver(original, workload), solver(drop_in, workload)
    difference = np.abs(peer() - ours()).max()
    peer_time, our_time = median_seconds(peer, ours, repeats=repeats)
    classes, size = len(workload.logits), "×".join(map(str, workload.logits.shape[:0:-1]))
    print_row(name, size, classes, ms(peer_time), ms(our_time), f"{peer_time / our_time:.1f}×", f"{difference:.0e}")


def main() -> None:
    options, workloads = parse_options(__doc__, repeats=9), load_workloads()
    print(f"Medians of alternating runs; the drop-in on {options.threads} thread(s)")
    print_header("workload", "size", "classes", "pydensecrf", "drop-in", "speed-up", "largest ΔQ")
    for workload in workloads:
        compare(workload.name, through_interface, workload, options.repeats)
    compare("photo, `DenseCRF2D`", usual_script, workloads[-1], options.repeats)


if __name__ == "__main__":
    main()
