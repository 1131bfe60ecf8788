"""The drop-in beside pydensecrf at the settings of DeepLab, STEGO and CutLER, in programs without torch. Linux only.

DENSEFIELD_DATA=FOLDER python benchmarks/drop_in_settings.py [images | pool | memory | start]
"""

import argparse
import importlib
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image
from printing import print_header, print_row
from published_settings import CONFIDENCES, Setting, refine
from timing import ms, seconds

PEER = "pydensecrf"
DROP_IN = "densefield.pydensecrf"
THREADS = 2
CLASSES = (2, 21, 81, 150, 182)
# With more classes, each of pydensecrf's runs on the largest would take minutes.
CLASSES_BY_SIZE = {
    (24, 24): CLASSES,
    (128, 128): CLASSES,
    (320, 320): CLASSES,
    (500, 375): CLASSES,
    (2048, 1024): CLASSES[:3],
}
SEED = 1
SECONDS_FOR_A_SETTING = 4
POOL_IMAGES = 200
DISTINCT_IMAGES = 20

FIRST_CALL = """
import numpy as np
import {library}.densecrf as dcrf
crf = dcrf.DenseCRF2D(32, 32, 21)
crf.setUnaryEnergy(np.random.default_rng(0).random((21, 1024), np.float32))
crf.addPairwiseGaussian(1, 3)
crf.addPairwiseBilateral(67, 3, np.random.default_rng(0).integers(0, 40, (32, 32, 3), np.uint8), 4)
crf.inference(10)
"""

pool_inputs: list[tuple[Setting, np.ndarray, np.ndarray]] = []  # which forked workers inherit


def load(library: str) -> ModuleType:
    for module in ("densecrf", "utils"):
        importlib.import_module(f"{library}.{module}")
    return sys.modules[library]


def wants_another_round(rounds: int, seconds: float) -> bool:
    return seconds < SECONDS_FOR_A_SETTING or (rounds < 3 and seconds < 5 * SECONDS_FOR_A_SETTING)


def compare(setting: Setting) -> tuple[list[float], float]:
    """The median seconds of pydensecrf, and of the drop-in on two threads and on one, and the error at 99.9%."""
    from densefield.engine.threads import set_thread_count
    from densefield.pydensecrf import terms

    inputs = setting.kernels, *setting.inputs(SEED)
    rounds = []
    started = time.perf_counter()
    while wants_another_round(len(rounds), time.perf_counter() - started):
        results = []
        times = []
        for library, threads in ((PEER, 1), (DROP_IN, THREADS), (DROP_IN, 1)):
            set_thread_count(threads)
            terms._kept_position_filter.cache_clear()  # as if every image had another size
            start = time.perf_counter()
            results.append(refine(load(library), *inputs))
            times.append(time.perf_counter() - start)
        rounds.append(times)
    errors = np.abs(results[0] - results[1]).max(0)
    return np.median(rounds, axis=0).tolist(), float(np.quantile(errors, 0.999))


def print_images() -> None:
    refine(load(DROP_IN), Setting(128, 128, 2, "sure").kernels, *Setting(128, 128, 2, "sure").inputs())
    print_header("size", "classes", "unary", "pydensecrf", "drop-in", "speed-up", "on one thread", "ΔQ at 99.9%")
    gains = {}
    for (width, height), class_counts in CLASSES_BY_SIZE.items():
        for classes, confidence in product(class_counts, CONFIDENCES):
            setting = Setting(width, height, classes, confidence)
            (peer, ours, alone), error = compare(setting)
            gains[setting] = peer / ours, peer / alone
            speed_ups = (f"{gain:.1f}×" for gain in gains[setting])
            print_row(f"{width}×{height}", classes, confidence, ms(peer), ms(ours), *speed_ups, f"{error:.0e}")
    for name, least_width in (("geometric mean", 0), ("without 24×24", 25)):
        chosen = [pair for setting, pair in gains.items() if setting.width >= least_width]
        means = (f"{statistics.geometric_mean(column):.1f}×" for column in zip(*chosen, strict=True))
        print_row(name, *[""] * 4, *means, "")


def labels_of(library: str, number: int) -> np.ndarray:
    setting, image, probabilities = pool_inputs[number % len(pool_inputs)]
    return refine(load(library), setting.kernels, image, probabilities).argmax(0).astype(np.uint8)


def through_pool(library: str) -> list[np.ndarray]:
    with multiprocessing.get_context("fork").Pool(THREADS) as pool:
        return pool.map(partial(labels_of, library), range(POOL_IMAGES), chunksize=1)


def print_pool() -> None:
    """Images of many sizes, to the label maps. The pool's start counts."""
    print_header("images", "classes", "unary", "pydensecrf", "drop-in", "speed-up", "same label")
    for classes, confidence in ((2, "sure"), (21, "sure"), (21, "unsure")):
        settings = [Setting(500, 300 + 4 * number, classes, confidence) for number in range(DISTINCT_IMAGES)]
        pool_inputs[:] = [(setting, *setting.inputs(seed)) for seed, setting in enumerate(settings, SEED)]
        times = []
        labels = []
        for library in (PEER, DROP_IN):
            start = time.perf_counter()
            labels.append(np.concatenate(through_pool(library)))
            times.append(time.perf_counter() - start)
        cells = (
            *(f"{time:.1f} s" for time in times),
            f"{times[0] / times[1]:.1f}×",
            f"{np.mean(labels[0] == labels[1]):.4%}",
        )
        print_row(POOL_IMAGES, classes, confidence, *cells)


def peak_bytes(library: str, setting: Setting) -> int:
    """The process's peak, with its inputs and all that it has imported."""
    inputs = setting.inputs(SEED)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of making the inputs
    refine(load(library), setting.kernels, *inputs)
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def print_memory() -> None:
    print_header("size", "classes", "pydensecrf", "drop-in")
    for width, height, classes in ((500, 375, 2), (500, 375, 21), (500, 375, 182), (2048, 1024, 2), (2048, 1024, 21)):
        cells = []
        for library in (PEER, DROP_IN):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak = process.submit(peak_bytes, library, Setting(width, height, classes, "unsure")).result()
            cells.append(f"{peak / 1e6:,.0f} MB")
        print_row(f"{width}×{height}", classes, *cells)


def print_start() -> None:
    """Whole processes, with the kernels in Numba's cache."""
    with tempfile.TemporaryDirectory() as temporary:
        image, probabilities = Setting(500, 375, 21, "sure").inputs(SEED)
        Image.fromarray(image).save(Path(temporary) / "photo.jpg")
        np.save(Path(temporary) / "output.npy", probabilities)
        command = "refine", "output.npy", "--image", "photo.jpg", "--out", "labels.png", "--overwrite"
        programs = {
            "pydensecrf: import and first call": ["-c", FIRST_CALL.format(library=PEER)],
            "the drop-in: import and first call": ["-c", FIRST_CALL.format(library=DROP_IN)],
            "the `refine` command on a photo with 21 classes": ["-m", "densefield", *command],
        }
        print_header("process", "time")
        for name, arguments in programs.items():
            run = partial(subprocess.run, [sys.executable, *arguments], cwd=temporary, check=True, capture_output=True)
            times = [seconds(run) for _ in range(10)]
            print_row(name, f"{statistics.median(times[1:]):.2f} s")


def main() -> None:
    parts = {"images": print_images, "pool": print_pool, "memory": print_memory, "start": print_start}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=list(parts), help="all of them, if left out")
    part = parser.parse_args().part
    for name in [part] if part else parts:
        parts[name]()


if __name__ == "__main__":
    main()
