"""The steps that any tiled case goes through, each of which goes on from where a stopped run left it."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from densefield.images.files import remove_image
from densefield.images.guards import check_size
from densefield.images.image import Image, UnorientedHeader, placeholder
from densefield.images.labels import as_label_map
from densefield.images.lazy import InMemory, LazyImage, Voxels, Window, lazy_of, whole
from densefield.images.orientation import align
from densefield.images.piecewise import check_lazy_output, write_lazy
from densefield.images.windows import batch_of_blocks, split
from densefield.outputs.progress import CountDisplay
from densefield.outputs.result_files import as_mask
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


class _Output(NamedTuple):
    """A file to write, its image but for the voxels, and the store in which its tiles gather."""

    path: Path
    grid: Image
    store: Voxels


@dataclass(frozen=True)
class _Mask:
    """The `Voxels` of one label or region of a stored label map."""

    label_grid: Image
    labels: Voxels
    code: int
    path: Path

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.labels.shape[1:])

    @property
    def block(self) -> tuple[int, ...]:
        return self.labels.block

    @property
    def grid(self) -> Image:
        no_voxels = placeholder(self.shape, np.uint8)
        return replace(self.label_grid, data=no_voxels, channel_names=(), label_names={}, palette={})

    def read(self, window: Window) -> np.ndarray:
        codes = as_label_map(replace(self.label_grid, data=self.labels.read(window)), self.path)
        return as_mask(codes, self.code, self.path).data


class TiledJob:
    """The tiled work on one case, for use inside `record.begun()`.

    Args:
        stored: The grid of the input as it is stored, which the results must have.
    """

    def __init__(self, record: TileManifest, runner: Runner, stored: Image) -> None:
        self.record = record
        self.runner = runner
        self._stored = stored
        self._outputs: list[_Output] = []
        self._total = 0

    def tile(self, name: str, sides: Sides, footprint: Footprint) -> tuple[int, ...]:
        """Choose the shape of one kind of tile. A resumed job keeps its shape, whatever the memory is now."""
        return tuple(self.record.remembered(f"{name} tile", lambda: choose_tile(sides, footprint, self.runner)))

    def outputs(
        self, shape: tuple[int, ...], tile: tuple[int, ...], labels: Image, probabilities: Image | None
    ) -> tuple[TileStore, TileStore | None]:
        """Return the stores for results of `shape`, given one voxel of each. What could not be written is refused."""
        files = self.record.files
        label_store = self._add_output("labels", files.labels, labels, shape, tile)
        if files.probabilities is None or probabilities is None:
            return label_store, None
        return label_store, self._add_output("probabilities", files.probabilities, probabilities, shape, tile)

    def readable(self, name: str, voxels: Voxels, dtype: np.dtype, reads: Sequence[int]) -> Voxels:
        """Return `voxels` or, if workers could not read windows of the shape `reads` from them cheaply, a copy."""
        in_memory = isinstance(voxels, InMemory)
        if not in_memory and _decoded_per_voxel(voxels, reads) <= _WORST_READING:
            return voxels
        copy = TileStore(self.record.scratch, name, voxels.shape, _batch_shape(voxels))
        step = copying(voxels, dtype, copy, _BATCH_BYTES)
        blocks = split(whole(voxels.shape[1:]), copy.tile)
        pending = step.pending(blocks)
        self._require_disk(math.prod(voxels.shape) * dtype.itemsize * len(pending) // len(blocks))
        if in_memory:  # no worker can see this process's memory
            for block in pending:
                step(block)
        else:
            with self._display("Copying the input", len(blocks), len(pending)) as display:
                self._run_step(step, pending, display)
        return copy

    def scan(self, work: Work[Result], voxels: Voxels, window: Window) -> list[Result]:
        """Call `work` on each part of `window`, in the order in which `voxels` are cheapest to read."""
        return self.run("Measuring", work, batches(voxels, window))

    def run(
        self, task: str, work: Work[Result], windows: Sequence[Window], bytes_each: int = _BATCH_BYTES
    ) -> list[Result]:
        """Call `work` on each window, under a progress display named `task`. Nothing is kept for resuming."""
        with self._display(task, len(windows), len(windows)) as display:
            return self.runner.run(work, windows, display, folder=self.record.scratch, bytes_each=bytes_each)

    def run_tiles(self, work: Work[Any], bytes_each: int, logits: LogitCache | None = None) -> Any:
        """Run the tiles that are not done yet, each of which fills its part of the stores and returns counts.

        The result is the sum of all tiles' counts.

        Args:
            logits: The network's logits, if `work` reads them. They are made as the tiles come to need them.
        """
        labels = self._outputs[0].store
        assert isinstance(labels, TileStore)
        tiles = split(whole(labels.shape[1:]), labels.tile)
        step = Step(self.record.scratch, TILES, work, bytes_each)
        pending = step.pending(tiles)
        pending_bytes = sum(output.grid.data.nbytes for output in self._outputs) * len(pending) // len(tiles)
        with self._display("Tiles", len(tiles), len(pending), estimates=logits is None) as display:
            if logits is None:
                self._require_disk(pending_bytes)
                self._run_step(step, pending, display)
            else:
                self._run_in_rounds(step, logits, tiles, pending, pending_bytes, display)
        self._total = step.total(tiles)
        return self._total

    def write_outputs(self) -> None:
        """Join the tiles into the outputs, and record the sum of their counts as "finished"."""
        for output in self._outputs:
            self.record.write(output.path, partial(self._write, output))
        for code, path in self.record.files.masks.items():
            labels = self._outputs[0]
            path.parent.mkdir(parents=True, exist_ok=True)
            mask = _Mask(labels.grid, labels.store, code, path)
            self.record.write(path, partial(self._write, _Output(path, mask.grid, mask)))
        self.record.remembered("finished", lambda: self._total)
        shutil.rmtree(self.record.scratch, ignore_errors=True)

    @property
    def _must_turn(self) -> bool:
        """Whether the results must be turned back to the input's orientation, which is done in memory."""
        return not isinstance(self._stored.header, UnorientedHeader)

    def _is_dicom(self, path: Path) -> bool:
        """A DICOM segmentation is written whole, as its series was read."""
        return self.record.files.series is not None and path == self.record.files.labels

    def _add_output(
        self, name: str, path: Path, voxel: Image, shape: tuple[int, ...], tile: tuple[int, ...]
    ) -> TileStore:
        grid = replace(voxel, data=placeholder((len(voxel.data), *shape), voxel.data.dtype))
        if self._must_turn:
            check_size(grid.data.shape, path, itemsize=grid.data.itemsize)
        else:
            grid = grid.on_grid_of(self._stored)
        path.parent.mkdir(exist_ok=True)
        if not self._is_dicom(path):
            check_lazy_output(path, grid)
        store = TileStore(self.record.scratch, name, grid.data.shape, tile)
        self._outputs.append(_Output(path, grid, store))
        return store

    def _write(self, output: _Output) -> None:
        files = self.record.files
        if output.path == files.labels and files.probabilities:
            remove_image(files.probabilities)  # they would pass for the new label map's
        image = LazyImage(output.grid, output.store)
        if self._must_turn:
            image = lazy_of(align(image.read(), like=self._stored))
        if self._is_dicom(output.path):
            files.write(image.read(), None)
            return
        scratch = self.record.scratch / "output"
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed run had begun to write
        scratch.mkdir()
        voxels = math.prod(image.voxels.shape[1:])
        with CountDisplay(f"Writing {output.path}", voxels, 0, show=self.runner.progress, counts=False) as display:
            write_lazy(output.path, image, scratch=scratch, advance=display.advance)

    def _run_in_rounds(
        self,
        step: Step,
        logits: LogitCache,
        tiles: list[Window],
        pending: list[Window],
        pending_bytes: int,
        display: CountDisplay,
    ) -> None:
        """In each round, drop the logits that are used up, make the next ones, and run the tiles that read them."""
        rounds = list(logits.rounds(pending))
        round_bytes = [logits.bytes_of(logits.step.pending(logit_tiles)) for _, logit_tiles in rounds]
        self._require_disk(pending_bytes + max(round_bytes, default=0))
        all_logits = logits.tiles_for(tiles)
        pending_logits = logits.step.pending(logits.tiles_for(pending))
        maybe_on_disk = all_logits  # a stopped run may have left any of them
        with self._display("Network", len(all_logits), len(pending_logits)) as network_display:
            for result_tiles, logit_tiles in rounds:
                if logit_tiles:
                    logits.drop_before(logit_tiles[0], maybe_on_disk)
                    self._run_step(logits.step, logits.step.pending(logit_tiles), network_display)
                    maybe_on_disk = logit_tiles
                self._run_step(step, result_tiles, display)

    def _run_step(self, step: Step, windows: Sequence[Window], display: CountDisplay) -> None:
        self.runner.run(step, windows, display, folder=self.record.scratch, bytes_each=step.bytes_each)

    def _require_disk(self, needed: int) -> None:
        free = shutil.disk_usage(self.record.scratch).free
        if needed > free:
            raise OSError(
                f"The tiles of {self.record.files.labels} need {needed / 1e9:,.1f} GB more on its disk, which has "
                f"{free / 1e9:,.1f} GB free. Free some space, or write to another disk."
            )

    def _display(self, task: str, total: int, pending: int, *, estimates: bool = True) -> CountDisplay:
        title = f"{self.record.files.labels.name}: {task}"
        return CountDisplay(title, total, total - pending, show=self.runner.progress, estimates=estimates)


def batches(voxels: Voxels, window: Window) -> list[Window]:
    """Split `window` into parts of a bounded size that are cheap to read from `voxels`."""
    return split(window, _batch_shape(voxels))


def _batch_shape(voxels: Voxels) -> tuple[int, ...]:
    return batch_of_blocks(voxels.shape[1:], voxels.block, _VALUES_IN_BATCH // voxels.shape[0])


def _decoded_per_voxel(voxels: Voxels, reads: Sequence[int]) -> float:
    """Return how many voxels are decoded, on average, for each one of a window of the shape `reads`."""
    ratio = 1.0
    for read, block, size in zip(reads, voxels.block, voxels.shape[1:], strict=True):
        wanted = min(read, size)
        ratio *= min(wanted + block - 1, size) / wanted
    return ratio
