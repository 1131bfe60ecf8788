"""The flags and the clock of the CPU benchmarks."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable


def parse_options(description: str, repeats: int, parts: Iterable[str] = ()) -> argparse.Namespace:
    """Reads the usual flags, and sets torch's thread count."""
    import torch  # only now, as some benchmarks must do without it

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if parts:
        parser.add_argument("part", nargs="?", choices=list(parts), help="all of them, if left out")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=repeats)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    return options


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(*runs: Callable[[], object], repeats: int) -> list[float]:
    """The runs take turns, so that a machine whose speed drifts treats them alike. None is timed the first time."""
    rounds = [[seconds(run) for run in runs] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def ms(duration: float) -> str:
    return f"{1000 * duration:,.{1 if duration < 0.01 else 0}f} ms"
