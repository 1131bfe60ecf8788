"""Time the whole CRF (lattice build, both kernels, five iterations) beside pydensecrf.

DENSEFIELD_DATA=FOLDER python benchmarks/whole_crf.py [workloads | many-classes] [--threads N] [--repeats N]
"""

import statistics

import numpy as np
from printing import print_header, print_row
from solvers import with_densefield, with_pydensecrf
from timing import median_seconds, ms, parse_options
from workloads import Workload, load_workloads, with_posterior_reference


def compare(workload: Workload, repeats: int) -> float:
    """Print a row, and return the speed-up."""
    peer, ours = with_pydensecrf(workload), with_densefield(workload)
    expected, found = peer(), ours()
    peer_time, our_time = median_seconds(peer, ours, repeats=repeats)
    size, same = "×".join(map(str, found.shape[:0:-1])), np.mean(expected.argmax(0) == found.argmax(0))
    gain, difference = peer_time / our_time, np.abs(expected - found).mean()
    print_row(
        workload.name, size, len(found), ms(peer_time), ms(our_time), f"{gain:.1f}×", f"{same:.3%}", f"{difference:.0e}"
    )
    return gain


def main() -> None:
    options, workloads = parse_options(__doc__, repeats=9, parts=["workloads", "many-classes"]), load_workloads()
    print(f"Medians of alternating runs; densefield on {options.threads} thread(s)")
    print_header("workload", "voxels", "classes", "pydensecrf", "densefield", "speed-up", "same label", "mean ΔQ")
    if options.part != "many-classes":
        gains = [compare(workload, options.repeats) for workload in workloads]
        print_row("geometric mean", *[""] * 4, f"{statistics.geometric_mean(gains):.1f}×", "", "")
    if options.part != "workloads":
        for workload in with_posterior_reference(workloads[-1]):
            compare(workload, max(1, options.repeats // 3))  # pydensecrf takes up to half a minute a run


if __name__ == "__main__":
    main()
