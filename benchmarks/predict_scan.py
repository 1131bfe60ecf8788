"""How long one model takes on whole scans with this checkout and with another, and how far their labels differ.

python benchmarks/predict_scan.py RUN SCANS --against OTHER_CHECKOUT [--scans N] [--rounds N]

RUN must be a model that both can open. The two take turns, each time in a new process.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from printing import print_header, print_row

import densefield

HERE = Path(__file__).resolve().parent.parent
# Prints the seconds for each scan, after a first call that imports and may compile.
FROM_PYTHON = """
import sys, time, densefield
model, scans = densefield.load(sys.argv[1]), sys.argv[2:]
model.predict(scans[0])
started = time.perf_counter()
for scan in scans:
    model.predict(scan)
print((time.perf_counter() - started) / len(scans))
"""


def run_python(checkout: Path, *arguments: object) -> bytes:
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, check=True, capture_output=True
    ).stdout


def time_command(checkout: Path, run: Path, scans: list[Path], out: Path) -> float:
    started = time.perf_counter()
    run_python(checkout, "-m", "densefield", "predict", run, *scans, "--out", out)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--against", type=Path, required=True)
    parser.add_argument("--scans", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    scans = sorted(options.folder.iterdir())[: options.scans]
    checkouts = {"this": HERE, "other": options.against}
    jobs = ("`Model.predict`, for each scan", "the command, on one scan", f"the command, on {len(scans)} scans")

    seconds: dict[str, list[tuple[float, ...]]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(options.rounds):
            for name, checkout in checkouts.items():
                from_python = float(run_python(checkout, "-c", FROM_PYTHON, options.run, *scans))
                one = time_command(checkout, options.run, scans[:1], Path(scratch, f"{name}-one-{number}"))
                several = time_command(checkout, options.run, scans, Path(scratch, f"{name}-{number}"))
                seconds[name].append((from_python, one, several))
        changed = 0
        foreground = 0
        for path in Path(scratch, "other-0").glob("[!.]*"):
            theirs = densefield.read_image(path).data
            changed += np.count_nonzero(densefield.read_image(Path(scratch, "this-0", path.name)).data != theirs)
            foreground += np.count_nonzero(theirs)

    print_header("job", "this checkout", "the other", "ratio")
    for index, job in enumerate(jobs):
        ours, theirs = (statistics.median(times[index] for times in seconds[name]) for name in checkouts)
        print_row(job, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}×")
    print(f"{changed:,} voxels differ, where the other has {foreground:,} of foreground.")


if __name__ == "__main__":
    main()
