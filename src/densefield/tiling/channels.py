"""The files of a case as one image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from densefield.images.lazy import LazyImage, Voxels, Window
from densefield.tiling.job import TiledJob


@dataclass(frozen=True)
class Channels:
    """Each part's channels in turn, all finite, as `dtype`, and zero outside `mask`."""

    paths: tuple[Path, ...]
    parts: tuple[Voxels, ...]
    dtype: np.dtype
    mask: Voxels | None = None

    @classmethod
    def of(cls, job: TiledJob, name: str, files: Sequence[tuple[Path, LazyImage]], reads: Sequence[int]) -> Self:
        """Ready for workers that read windows of the shape `reads`."""
        parts = (
            job.readable(f"{name}{index}", image.voxels, image.grid.data.dtype, reads)
            for index, (_, image) in enumerate(files)
        )
        dtype = np.result_type(*(image.grid.data.dtype for _, image in files))
        return cls(tuple(path for path, _ in files), tuple(parts), dtype)

    def as_intensities(self, mask: Voxels | None) -> Self:
        return replace(self, dtype=np.dtype(np.float32), mask=mask)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def block(self) -> tuple[int, ...]:
        return self.parts[0].block

    def read(self, window: Window) -> np.ndarray:
        arrays = [self._finite(path, part, window) for path, part in zip(self.paths, self.parts, strict=True)]
        data = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return data if self.mask is None else data * (self.mask.read(window) != 0)

    def _finite(self, path: Path, part: Voxels, window: Window) -> np.ndarray:
        stored = part.read(window)
        with np.errstate(over="ignore"):  # an overflow becomes infinite and is reported below
            data = stored.astype(self.dtype, copy=False)
        if stored.dtype.kind == "f" and not (finite := np.isfinite(data)).all():
            _, *index = np.unravel_index(finite.argmin(), finite.shape)
            voxel = tuple(int(offset) + side.start for offset, side in zip(index, window, strict=True))
            raise ValueError(
                f"{path} has NaN or infinite values, such as at voxel {voxel}, but they must be finite. "
                "Replace them with the background's value."
            )
        return data
