"""The files of a case as one image that is read in parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from densefield.datasets.loading import OpenFile, as_finite
from densefield.images.lazy import Voxels, Window
from densefield.tiling.job import TiledJob


@dataclass(frozen=True)
class Channels:
    """The `Voxels` of several files' channels in turn, as `dtype`. Reading refuses values that are not finite."""

    paths: tuple[Path, ...]
    parts: tuple[Voxels, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, job: TiledJob, name: str, files: Sequence[OpenFile], reads: Sequence[int]) -> Self:
        """Make `files` ready for workers that read windows of the shape `reads`. Copies are stored under `name`."""
        parts = []
        for index, (_, image) in enumerate(files):
            parts.append(job.readable(f"{name}{index}", image.voxels, image.grid.data.dtype, reads))
        dtype = np.result_type(*(image.grid.data.dtype for _, image in files))
        return cls(tuple(path for path, _ in files), tuple(parts), dtype)

    def as_intensities(self) -> Self:
        return replace(self, dtype=np.dtype(np.float32))

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def block(self) -> tuple[int, ...]:
        return self.parts[0].block

    def read(self, window: Window) -> np.ndarray:
        arrays = []
        for path, part in zip(self.paths, self.parts, strict=True):
            arrays.append(as_finite(part.read(window), self.dtype, path, window))
        if len(arrays) == 1:
            return arrays[0]
        return np.concatenate(arrays)
