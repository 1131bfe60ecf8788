"""The steps that any tiled case goes through, each of which goes on from where a stopped run left it."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from densefield.images.files import remove_image
from densefield.images.guards import check_size
from densefield.images.image import Image, UnorientedHeader, placeholder
from densefield.images.lazy import InMemory, LazyImage, Voxels, Window, lazy_of, whole
from densefield.images.orientation import align
from densefield.images.piecewise import check_lazy_output, write_lazy
from densefield.images.windows import batch_of_blocks, split
from densefield.outputs.progress import CountDisplay
from densefield.tiling.cluster import Result, Work
from densefield.tiling.logit_cache import LogitCache
from densefield.tiling.manifest import TILES, TileManifest
from densefield.tiling.runner import Runner
from densefield.tiling.sizing import Footprint, Sides, choose_tile
from densefield.tiling.store import Step, TileStore, copying

_VALUES_IN_BATCH = 2**24
_BATCH_BYTES = 24 * _VALUES_IN_BATCH
# Voxels decoded for each one that is wanted, from which on one pass to copy the input pays.
_WORST_READING = 6


class TiledJob:
    """One case, for use inside `record.begun()`."""

    def __init__(self, record: TileManifest, runner: Runner, stored: Image) -> None:
        """`stored` is the grid that the results must have."""
        self.record, self.runner, self._stored = record, runner, stored
        self._outputs: list[tuple[Path, Image, TileStore]] = []

    def outputs(
        self, shape: tuple[int, ...], tile: tuple[int, ...], labels: Image, probabilities: Image | None
    ) -> tuple[TileStore, TileStore | None]:
        """Where the tiles write results of `shape`, given one voxel of each. What could not be written is refused."""
        files = self.record.files
        pieces = self._output("labels", files.labels, labels, shape, tile)
        if files.probabilities and probabilities:
            return pieces, self._output("probabilities", files.probabilities, probabilities, shape, tile)
        return pieces, None

    def tile(self, name: str, sides: Sides, footprint: Footprint) -> tuple[int, ...]:
        """A resumed job keeps its tiles' shape, whatever the memory is now."""
        return tuple(self.record.remembered(f"{name} tile", lambda: choose_tile(sides, footprint, self.runner)))

    def readable(self, name: str, voxels: Voxels, dtype: np.dtype, reads: Sequence[int]) -> Voxels:
        """`voxels` or, if workers could not read windows of the shape `reads` from them cheaply, a copy."""
        shape = voxels.shape[1:]
        sides = zip(np.minimum(reads, shape).tolist(), voxels.block, shape, strict=True)
        reading = math.prod(min(read + block - 1, size) / read for read, block, size in sides)
        in_memory = isinstance(voxels, InMemory)
        if reading <= _WORST_READING and not in_memory:
            return voxels
        copy = TileStore(self.record.scratch, name, voxels.shape, _batch(voxels))
        step, blocks = copying(voxels, dtype, copy, _BATCH_BYTES), split(whole(shape), copy.tile)
        left = step.left(blocks)
        self._require_disk(math.prod(voxels.shape) * dtype.itemsize * len(left) // len(blocks))
        if in_memory:  # which no worker can see
            for block in left:
                step(block)
        else:
            with self._display("Copying the input", len(blocks), len(left)) as display:
                self._take(step, left, display)
        return copy

    def scan(self, work: Work[Result], voxels: Voxels, window: Window) -> list[Result]:
        """`work` on each part of `window`, in the order in which `voxels` are cheapest to read."""
        return self.run("Measuring", work, batches(voxels, window))

    def run(self, task: str, work: Work[Result], windows: Sequence[Window]) -> list[Result]:
        with self._display(task, len(windows), len(windows)) as display:
            return self.runner.run(work, windows, display, folder=self.record.scratch, bytes_each=_BATCH_BYTES)

    def fill(self, work: Work[int], bytes_each: int, feed: LogitCache | None = None) -> None:
        """Run the tiles, join their pieces into the outputs, and record the sum of their counts as "finished"."""
        (_, _, first), *_ = self._outputs
        step, tiles = Step(self.record.scratch, TILES, work, bytes_each), split(whole(first.shape[1:]), first.tile)
        left = step.left(tiles)
        size = sum(grid.data.nbytes for _, grid, _ in self._outputs) * len(left) // len(tiles)
        with self._display("Tiles", len(tiles), len(left), estimates=feed is None) as display:
            if feed is None:
                self._require_disk(size)
                self._take(step, left, display)
            else:
                self._take_fed(step, feed, tiles, left, size, display)
        total = step.total(tiles)
        for path, grid, pieces in self._outputs:
            self.record.write(path, partial(self._write, path, LazyImage(grid, pieces)))
        self.record.remembered("finished", lambda: total)
        shutil.rmtree(self.record.scratch, ignore_errors=True)

    @property
    def _must_turn(self) -> bool:
        return not isinstance(self._stored.header, UnorientedHeader)

    def _output(self, name: str, path: Path, voxel: Image, shape: tuple[int, ...], tile: tuple[int, ...]) -> TileStore:
        grid = replace(voxel, data=placeholder((len(voxel.data), *shape), voxel.data.dtype))
        if self._must_turn:
            check_size(grid.data.shape, path, itemsize=grid.data.itemsize)
        else:
            grid = grid.on_grid_of(self._stored)
        path.parent.mkdir(exist_ok=True)
        check_lazy_output(path, grid)
        pieces = TileStore(self.record.scratch, name, grid.data.shape, tile)
        self._outputs.append((path, grid, pieces))
        return pieces

    def _write(self, path: Path, image: LazyImage) -> None:
        files, scratch = self.record.files, self.record.scratch / "output"
        if path == files.labels and files.probabilities:
            remove_image(files.probabilities)  # they would pass for the new label map's
        if self._must_turn:
            image = lazy_of(align(image.read(), like=self._stored))
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed run had begun to write
        scratch.mkdir()
        voxels = math.prod(image.voxels.shape[1:])
        with CountDisplay(f"Writing {path}", voxels, 0, show=self.runner.progress, counts=False) as display:
            write_lazy(path, image, scratch=scratch, advance=display.advance)

    def _take_fed(
        self, step: Step, feed: LogitCache, tiles: list[Window], left: list[Window], size: int, display: CountDisplay
    ) -> None:
        """The results of the tiles that are `left` will take `size` bytes."""
        rounds, held = list(feed.rounds(left)), feed.tiles_for(tiles)
        self._require_disk(size + max((feed.bytes_of(feed.step.left(logits)) for _, logits in rounds), default=0))
        with self._display("Network", len(held), len(feed.step.left(feed.tiles_for(left)))) as feeding:
            for group, logits in rounds:
                if logits:
                    feed.drop_before(logits[0], held)
                    self._take(feed.step, feed.step.left(logits), feeding)
                    held = logits
                self._take(step, group, display)

    def _take(self, step: Step, windows: Sequence[Window], display: CountDisplay) -> None:
        self.runner.run(step, windows, display, folder=self.record.scratch, bytes_each=step.bytes_each)

    def _require_disk(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.record.scratch).free):
            raise OSError(
                f"The tiles of {self.record.files.labels} need {needed / 1e9:,.1f} GB more on its disk, which has "
                f"{free / 1e9:,.1f} GB free. Free some space, or write to another disk."
            )

    def _display(self, task: str, total: int, left: int, *, estimates: bool = True) -> CountDisplay:
        title = f"{self.record.files.labels.name}: {task}"
        return CountDisplay(title, total, total - left, show=self.runner.progress, estimates=estimates)


def batches(voxels: Voxels, window: Window) -> list[Window]:
    return split(window, _batch(voxels))


def _batch(voxels: Voxels) -> tuple[int, ...]:
    return batch_of_blocks(voxels.shape[1:], voxels.block, _VALUES_IN_BATCH // voxels.shape[0])
