"""How long a new process takes to its first result, beyond importing torch: with nothing compiled, and later.

python benchmarks/start_up.py [--repeats N]
"""

import os
import statistics
import subprocess
import sys
import tempfile

from printing import print_header, print_row
from timing import parse_options

PROGRAM = """
import time, torch
start = time.perf_counter()
import densefield
refined = densefield.DenseCRF({classes})(torch.randn(1, {classes}, *{shape}))
forward = time.perf_counter()
refined.square().sum().backward()
print(forward - start, time.perf_counter() - start)
"""


def first_call(program: str, cache: str) -> list[float]:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    output = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stdout
    return [float(number) for number in output.split()]


def main() -> None:
    options = parse_options(__doc__, repeats=5)
    print_header(
        "input", "first call after installing", "with its backward pass", "a later process", "with its backward pass"
    )
    for classes, shape in ((2, (16, 32, 32)), (3, (16, 32, 32)), (21, (32, 32))):
        program = PROGRAM.format(classes=classes, shape=shape)
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (first_call(program, cache) for _ in range(1 + options.repeats))
        later = map(statistics.median, zip(*warm, strict=True))
        print_row(
            f"{classes} classes, {len(shape)}D",
            *(f"{time:.1f} s" for time in cold),
            *(f"{time:.2f} s" for time in later),
        )


if __name__ == "__main__":
    main()
