"""Peak memory of `densefield train` as a generated data set grows. Each run has a fresh process. Linux only.

    python benchmarks/training_memory.py [large | many]

`large` needs 5 GB of disk in the temporary folder. `many` has thousands of tiny cases, and shows what each costs.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from printing import print_header, print_row

CHANNELS = 4
# The shape of a case, and each run's number of cases and --cache.
SERIES = {
    "large": ((64, 128, 128), [(12, "memory"), (48, "memory"), (12, "disk"), (48, "disk"), (216, "auto")]),
    "many": ((8, 16, 16), [(2_000, "disk"), (6_000, "disk"), (18_000, "disk")]),
}
TRAINING = "--steps 20 --filters 4 --levels 2 --patch-size 8 16 16 --axes CZYX --intensities 8-bit --device cpu"


def write_cases(folder: Path, shape: tuple[int, ...], count: int) -> None:
    """A bright block in noise. Cases that are there already are kept."""
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    labels = np.zeros((1, *shape), np.uint8)
    labels[:, *(slice(size // 4, size // 2) for size in shape)] = 1
    for index in range(len(list((folder / "images").iterdir())), count):
        noise = np.random.default_rng(index).integers(0, 128, (CHANNELS, *shape), np.uint8)
        np.save(folder / f"images/{index}.npy", noise + 100 * labels)
        np.save(folder / f"masks/{index}.npy", labels)


def peak_bytes(data: Path, run: Path, cache: str) -> int:
    """The most that was ever resident, mapped files included."""
    command = ["-m", "densefield", "train", str(data), "--out", str(run), "--cache", cache, *TRAINING.split()]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as process:
        printed = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(printed)
    return 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", nargs="?", choices=SERIES, default="large")
    shape, runs = SERIES[parser.parse_args().series]
    print_header("cases", "preprocessed voxels", "--cache", "peak memory")
    with tempfile.TemporaryDirectory() as temporary:
        data = Path(temporary) / "data"
        write_cases(data, shape, 2)
        peak_bytes(data, Path(temporary) / "compiled", "memory")  # compiling the CRF's kernels has a peak of its own
        for count, cache in sorted(runs):
            write_cases(data, shape, count)
            peak = peak_bytes(data, Path(temporary) / f"{count} {cache}", cache)
            size = count * math.prod(shape) * (4 * CHANNELS + 1)
            print_row(f"{count:,}", f"{size / 1e6:,.0f} MB", cache, f"{peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
