"""How long each command's --help takes, in a new process."""

import statistics
import subprocess
import sys
import time

from densefield.cli import app

RUNS = 15


def seconds(*words: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "densefield", *words, "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    for name in (name for name in app if not name.startswith("-")):
        times = [seconds(name) for _ in range(RUNS)]
        print(f"{name:9} median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")
