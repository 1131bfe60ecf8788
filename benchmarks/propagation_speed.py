"""The speed of `propagate`: beside the random walker, as it scales, as a command, and in the viewer.

    python benchmarks/propagation_speed.py peers|scaling|command
    xvfb-run python benchmarks/propagation_speed.py viewer

The images are noisy blobs of two labels, with a stroke on every 50th row of every 16th slice.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from printing import print_header, print_row
from scipy import ndimage
from stroke_cases import UNLABELLED, StrokeCase
from timing import median_seconds, ms

import densefield

WALKER_SCRIPT = """
import sys, tifffile
from skimage.segmentation import random_walker
image, strokes = tifffile.imread(sys.argv[1]), tifffile.imread(sys.argv[2])
tifffile.imwrite(sys.argv[3], random_walker((image - image.min()) / (image.max() - image.min()), strokes))
"""
PEER_SHAPES = [(256, 256), (1024, 1024), (128, 128, 128)]


def blobs(shape: tuple[int, ...], channels: int = 1, labels: int = 2) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An image, its strokes and its true labels, which count from 1."""
    random = np.random.default_rng(0)
    field = ndimage.gaussian_filter(random.standard_normal([length // 4 for length in shape]), 3)
    truth = 1 + np.digitize(field, np.quantile(field, np.arange(1, labels) / labels)).astype(np.uint8)
    for axis in range(len(shape)):
        truth = truth.repeat(4, axis)
    image = random.standard_normal((channels, *shape), np.float32)
    image *= 0.3
    image += truth
    strokes = np.zeros_like(truth)
    rows = (*[slice(4, None, 16)] * (len(shape) - 2), slice(10, None, 50), slice(10, -10))
    strokes[rows] = truth[rows]
    return image, strokes, truth


def name_of(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def peers() -> None:
    print_header("image", "walker", "forest", "propagate", "times the walker", "correction")
    for shape in PEER_SHAPES:
        print_row(name_of(shape), *beside_peers(shape))


def beside_peers(shape: tuple[int, ...]) -> list[str]:
    from stroke_peers import forest, walker

    image, strokes, truth = blobs(shape)
    case = StrokeCase(image, np.where(strokes == 0, UNLABELLED, strokes), truth)
    propagator = densefield.Propagator(image)
    runs = [lambda: walker(case), lambda: forest(case), lambda: densefield.propagate(image, strokes)]
    walked, classified, ours, corrected = median_seconds(*runs, lambda: propagator(strokes), repeats=3)
    return [ms(walked), ms(classified), ms(ours), f"{walked / ours:.0f}", ms(corrected)]


def scaling() -> None:
    print_header("image", "channels", "labels", "time", "for each voxel", "peak memory", "for each voxel")
    jobs = [((side,) * 3, 1, 2) for side in (128, 256, 512)] + [((256,) * 3, 3, 2), ((256,) * 3, 1, 8)]
    for job in jobs:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            duration, peak = pool.submit(time_and_memory, *job).result()
        shape, *counts = job
        voxels = np.prod(shape)
        costs = (
            f"{duration:.1f} s",
            f"{1e9 * duration / voxels:.0f} ns",
            f"{peak / 1e9:.1f} GB",
            f"{peak / voxels:.0f} B",
        )
        print_row(name_of(shape), *counts, *costs)


def time_and_memory(shape: tuple[int, ...], channels: int, labels: int) -> tuple[float, int]:
    """The memory is what the process has gained, with the image, since a small call."""
    densefield.propagate(*blobs((64,) * 3, channels, labels)[:2])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    image, strokes, _ = blobs(shape, channels, labels)
    [duration] = median_seconds(lambda: densefield.propagate(image, strokes), repeats=2)
    return duration, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def command() -> None:
    print_header("image", "a script of the walker", "densefield propagate")
    for shape in PEER_SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            print_row(name_of(shape), *map(ms, time_commands(shape, Path(folder))))


def time_commands(shape: tuple[int, ...], folder: Path) -> list[float]:
    image, strokes, _ = blobs(shape)
    files = [folder / "image.tif", folder / "strokes.tif"]
    for path, data in zip(files, (image, strokes[None]), strict=True):
        densefield.write_image(path, densefield.Image.from_array(data))
    theirs = [sys.executable, "-c", WALKER_SCRIPT, *files, folder / "walked.tif"]
    ours = [sys.executable, "-m", "densefield", "propagate", *files, "--out", folder / "mask.tif", "--overwrite"]
    runs = [lambda words=words: subprocess.run(words, check=True, capture_output=True) for words in (theirs, ours)]
    return median_seconds(*runs, repeats=3)


def viewer() -> None:
    """From the release of the mouse until the new mask is in its layer, and until the window has drawn it."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from qtpy.QtCore import QEvent
    from viewer_user import User

    user = User()
    user.open_panel()
    print_header("image", "channels", "labels", "in the layer", "drawn", "slowest drawn")
    for shape, channels, labels in [((512, 512), 1, 2), ((512, 512), 3, 4), ((2048, 2048), 1, 2), ((128,) * 3, 1, 2)]:
        image, strokes, _ = blobs(shape, channels, labels)
        user.clear_layers()
        user.viewer.add_image(image, channel_axis=0)
        user.press("New strokes")
        user.panel.paint.current.strokes.data = strokes
        user.wait()
        shown, drawn = [], []
        user.panel.paint.current.mask.events.data.connect(lambda _, shown=shown: shown.append(time.perf_counter()))
        in_layer = []
        for row in range(20, 120, 10):
            user.pause(0.3)
            user.mouse(QEvent.Type.MouseButtonPress, (row, 30))
            start = time.perf_counter()
            user.mouse(QEvent.Type.MouseButtonRelease, (row, 30))
            user.wait()
            user.viewer.window._qt_viewer.canvas.native.repaint()
            drawn.append(time.perf_counter() - start)
            in_layer.append(shown[-1] - start)
        medians = map(statistics.median, (in_layer, drawn))
        print_row(name_of(shape), channels, labels, *map(ms, medians), ms(max(drawn)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, scaling, command, viewer)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=list(parts))
    parts[parser.parse_args().part]()
