"""The separable Gaussian on a GPU, in one launch an axis: the twin of `TorchGrid`."""

import math

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from densefield.filtering.grid import TorchGrid
from densefield.filtering.triton.runtime import CHANNELS, MAX_INDEX, count_tiles, kernel, program_tile, promote, upload

_POINTS = tl.constexpr(256)


class TritonGrid(TorchGrid):
    def __init__(self, shape: tuple[int, ...], taps: list[np.ndarray]) -> None:
        if math.prod(shape) > MAX_INDEX:
            raise ValueError(
                f"The triton back end takes at most {MAX_INDEX:,} voxels in an image, "
                f"and this one has {math.prod(shape):,}: work in tiles."
            )
        super().__init__(shape, taps)
        self._uploaded: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        field, before, after = promote(values, before, after)
        batch, channels, length = field.shape
        launch = _correlate[count_tiles(batch, channels, length, _POINTS.value)]
        all_taps = self._upload_taps(field)
        first = 0
        stride = length
        with torch.cuda.device_of(field):
            for axis, (extent, taps) in enumerate(zip(self.shape, self.taps, strict=True)):
                stride //= extent
                source_scale = before if axis == 0 else None
                result_scale = after if axis == len(self.shape) - 1 else None
                source = field
                field = torch.empty_like(source, memory_format=torch.contiguous_format)
                sizes = first, len(taps), stride, extent, channels, length
                launch(source, field, source_scale, result_scale, all_taps, *sizes)
                first += len(taps)
        return field

    def _upload_taps(self, field: Tensor) -> Tensor:
        """Every axis's taps, end to end, with the field's dtype and device."""
        key = field.device, field.dtype
        if key not in self._uploaded:
            dtype = np.float64 if field.dtype == torch.float64 else np.float32
            self._uploaded[key] = upload(np.concatenate(self.taps, dtype=dtype), field.device)
        return self._uploaded[key]


@kernel
def _correlate(
    field: tl.tensor,
    blurred: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    taps: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    stride: tl.int32,
    extent: tl.int32,
    channels: tl.int32,
    length: tl.int32,
) -> None:
    item, channel, index = program_tile(channels, length, _POINTS)
    point = item * length + index
    exists = index < length
    is_channel = (channel < channels)[:, None]
    places = (item * channels + channel[:, None]) * length + index[None, :]
    coordinate = index // stride % extent

    sums = tl.zeros((CHANNELS, _POINTS), field.dtype.element_ty)
    for tap in range(count):
        offset = tap - count // 2
        inside = exists & (offset >= -coordinate) & (offset < extent - coordinate)
        term = tl.load(field + places + offset * stride, is_channel & inside[None, :], other=0)
        if before is not None:
            term *= tl.load(before + point + offset * stride, inside, other=0)[None, :]
        sums += tl.load(taps + first + tap) * term
    if after is not None:
        sums *= tl.load(after + point, exists, other=0)[None, :]
    tl.store(blurred + places, sums, is_channel & exists[None, :])
