"""Tiles against whole volumes, and the time and memory of volumes that do not fit.

    python benchmarks/large_volumes.py seams ROCKS_FOLDER
    python benchmarks/large_volumes.py scale ROCKS_FOLDER [--formats .ome.zarr .h5 .tif] [--sides 475 1024]

Both corrupt segmented rock as `densefield simulate` does, and work in a temporary folder (set TMPDIR to move it).
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from printing import print_header, print_row

import densefield
from densefield.cli.allocator import keep_freed_memory
from densefield.images.files import write_image
from densefield.images.image import UnorientedHeader, unoriented_grid, unoriented_image
from densefield.images.lazy import LazyImage, Window
from densefield.images.piecewise import write_lazy
from densefield.simulation.corruption import Corruption, corrupt

TILE, SEAM_WIDTH, TRAINING_STEPS = 128, 2, 300


@dataclass(frozen=True)
class Mirrored:
    """A volume of any size, from reflections of a small one."""

    source: np.ndarray
    shape: tuple[int, ...]
    block = (1, 1, 1)

    def read(self, window: Window) -> np.ndarray:
        voxels = self.source
        for axis, (side, size) in enumerate(zip(window, self.source.shape, strict=True)):
            index = np.arange(side.start, side.stop) % (2 * size)
            voxels = voxels.take(np.minimum(index, 2 * size - 1 - index), axis)
        return voxels[None]


def corrupted(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rock, its scan, and a voxel classifier's 8-bit probability of solid."""
    rock = tifffile.imread(path)
    scan = corrupt(rock, Corruption(), np.random.default_rng(1))
    return rock, scan, np.rint(25.5 + 0.8 * np.arange(256)).astype(np.uint8)[scan]


def saved(path: Path, voxels: np.ndarray) -> Path:
    write_image(path, unoriented_image(voxels[None], UnorientedHeader()), overwrite=True)
    return path


def report(name: str, whole: Path, tiled: Path) -> None:
    differs = densefield.read_image(whole).data[0] != densefield.read_image(tiled).data[0]
    seam = np.zeros(differs.shape, bool)
    for axis, size in enumerate(differs.shape):
        for cut in range(TILE, size, TILE):
            seam.swapaxes(0, axis)[cut - SEAM_WIDTH : cut + SEAM_WIDTH] = True
    rates = (f"{differs[where].sum():,} ({1e6 * differs[where].mean():.1f} per million)" for where in (seam, ~seam))
    print_row(name, f"{1 - differs.mean():.6%}", *rates)


def seams(rocks: Path, folder: Path) -> None:
    quiet = {"progress": False, "overwrite": True}
    volumes = sorted(rocks.glob("*.tif"))
    for seed, path in enumerate(volumes):
        rock = tifffile.imread(path)[:64, :128, :128]
        for part, voxels in (("images", corrupt(rock, Corruption(), np.random.default_rng(seed))), ("labels", rock)):
            (folder / "data" / part).mkdir(parents=True, exist_ok=True)
            saved(folder / "data" / part / path.name, voxels)
    densefield.train(folder / "data", folder / "run", steps=TRAINING_STEPS, filters=8, patch_size=(32, 32, 32), **quiet)

    print_header("", "labels that agree", "differ at the seams", "differ elsewhere")
    for path in volumes:
        _, scan, probability = corrupted(path)
        image, prediction = saved(folder / "scan.ome.zarr", scan), saved(folder / "p.ome.zarr", probability)
        (whole,) = densefield.refine_files(prediction, image, out=folder / "whole.h5", **quiet)
        for name, settings in (("the same settings", whole.settings), ("defaults", None)):
            options = {"out": folder / "tiled.h5", "tile": TILE, "settings": settings}
            (tiled,) = densefield.refine_files(prediction, image, **options, **quiet)
            report(f"{path.stem}, `refine` with {name}", whole.path, tiled.path)
        started = time.perf_counter()
        write_image(whole.path, densefield.load(folder / "run").predict(image).labels, overwrite=True)
        between = time.perf_counter()
        (labels,) = densefield.predict(folder / "run", image, out=folder / "predicted", tile=TILE, **quiet)
        times = f"{between - started:.0f} s whole, {time.perf_counter() - between:.0f} s in tiles"
        report(f"{path.stem}, `predict` ({times})", whole.path, labels)


def measured(*arguments: object) -> tuple[str, str]:
    """The command's time, and its peak resident memory as Linux reports it."""
    # Through a fresh interpreter, since a child's peak starts from its parent's.
    timed = (
        "import os, sys; pid = os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]); _, code, use = os.wait4(pid, 0)"
    )
    command = [sys.executable, "-m", "densefield", *map(str, arguments)]
    started = time.perf_counter()
    script = f"{timed}; print(use.ru_maxrss); sys.exit(bool(code))"
    output = subprocess.run([sys.executable, "-c", script, *command], check=True, stdout=subprocess.PIPE, text=True)
    return f"{time.perf_counter() - started:.0f} s", f"{int(output.stdout.split()[-1]) * 1024 / 1e9:.2f} GB"


def scale(rocks: Path, folder: Path, formats: list[str], sides: list[int]) -> None:
    arrays = dict(zip(("rock", "scan", "probability"), corrupted(rocks / "berea_400.tif"), strict=True))
    print_header("format", "volume", "refine", "peak", "evaluate", "peak")
    for suffix in formats:
        for side in sides:
            with tempfile.TemporaryDirectory(dir=folder) as name:
                files = {part: Path(name, part + suffix) for part in (*arrays, "refined")}
                for part, voxels in arrays.items():
                    grid = unoriented_grid((1, side, side, side), voxels.dtype, UnorientedHeader())
                    write_lazy(files[part], LazyImage(grid, Mirrored(voxels, grid.data.shape)), scratch=Path(name))
                os.sync()
                given = (files["probability"], "--image", files["scan"], "--label-values", 0, 255)
                refine = measured("refine", *given, "--out", files["refined"])
                evaluate = measured(
                    "evaluate", files["refined"], files["rock"], "--out", Path(name, "s"), "--tile", 256
                )
                print_row(suffix, f"{side}³", *refine, *evaluate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["seams", "scale"])
    parser.add_argument("rocks", type=Path)
    parser.add_argument("--formats", nargs="+", default=[".ome.zarr"])
    parser.add_argument("--sides", nargs="+", type=int, default=[475, 1024])
    options = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "seams":
            seams(options.rocks, Path(folder))
        else:
            scale(options.rocks, Path(folder), options.formats, options.sides)


if __name__ == "__main__":
    main()
