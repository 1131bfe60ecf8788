"""Finds the corners of each point's simplex: the twin of `densefield.filtering.lattice.embed`."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from densefield.engine.keys import SUBDIVISIONS, KeyLayout
from densefield.filtering.points import Points
from densefield.filtering.triton.runtime import kernel, upload

_POINTS = tl.constexpr(128)  # one a thread, so that a point's coordinates stay in that thread's registers
_SUBDIVISIONS = tl.constexpr(int(SUBDIVISIONS))
_VISITED = tl.constexpr(2**62)


class Embedding(NamedTuple):
    keys: Tensor  # (W, (D+1)·B·N), int32 where that is wide enough, which halves the sort
    weights: Tensor  # ((D+1)·B·N,)
    axis_steps: Tensor  # (W, D+1), flat


def embed(points: Points, layout: KeyLayout, dtype: torch.dtype) -> Embedding:
    channels = points.channels.contiguous()
    batch, _, length = channels.shape
    corners, words = layout.axis_steps.shape
    axis_steps, *geometry = _upload_together(
        channels.device,
        layout.axis_steps.T,
        np.stack([layout.origin_key, layout.item_step], axis=1),
        layout.lift.T,
        np.array([points.strides, points.shape], np.int64).T,
        np.array([points.origin, points.steps], np.float64).T,
    )
    key_dtype = torch.int64
    if layout.size is not None and layout.size <= 2**31:
        key_dtype = torch.int32
    keys = channels.new_empty(words, corners * batch * length, dtype=key_dtype)
    weights = channels.new_empty(keys.shape[1], dtype=dtype)
    sizes = batch * length, length, len(points.shape), corners
    _embed[triton.cdiv(batch * length, _POINTS.value), words](
        channels, keys, weights, axis_steps, *geometry, *sizes, AXES=max(8, triton.next_power_of_2(corners))
    )
    return Embedding(keys, weights, axis_steps)


def _upload_together(device: torch.device, *tables: np.ndarray) -> list[Tensor]:
    """Upload tables of int64 or float64, flattened, in one copy."""
    # Even lengths keep each table aligned to 16 bytes. A kernel is compiled again for a pointer that is not.
    ends = np.cumsum([table.size + table.size % 2 for table in tables])
    packed = np.zeros(ends[-1], np.int64)
    for table, place in zip(tables, np.split(packed, ends[:-1]), strict=True):
        place[: table.size] = table.ravel().view(np.int64)
    parts = upload(packed, device).tensor_split(ends[:-1].tolist())
    uploaded = []
    for table, part in zip(tables, parts, strict=True):
        if table.dtype == np.float64:
            part = part.view(torch.float64)
        uploaded.append(part)
    return uploaded


@kernel
def _embed(
    channels: tl.tensor,  # (B, R, N)
    keys: tl.tensor,
    weights: tl.tensor,
    axis_steps: tl.tensor,
    key_origins: tl.tensor,  # (W, 2): the origin's key and the step between items
    lift: tl.tensor,  # (D, D+1)
    extents: tl.tensor,  # (axes of the image, 2): stride and length
    origins_and_steps: tl.tensor,  # (axes of the image, 2): origin and step
    total: tl.int32,
    length: tl.int32,
    positions: tl.int32,
    corners: tl.int32,
    AXES: tl.constexpr,
) -> None:
    """A program makes one word of the keys of some points. Loops are not unrolled, so D adds no code."""
    point = tl.program_id(0) * _POINTS + tl.arange(0, _POINTS)
    word = tl.program_id(1)
    exists = point < total
    item = (point // length).to(tl.int64)
    index = point % length
    axis = tl.arange(0, AXES)[:, None]
    real = axis < corners

    lifted = tl.zeros((AXES, _POINTS), tl.float64)
    for feature in range(corners - 1):
        if feature < positions:
            stride = tl.load(extents + 2 * feature)
            extent = tl.load(extents + 2 * feature + 1)
            voxel = (index // stride.to(tl.int32) % extent.to(tl.int32)).to(tl.float64)
            position = (voxel + tl.load(origins_and_steps + 2 * feature)) * tl.load(origins_and_steps + 2 * feature + 1)
            value = position.to(channels.dtype.element_ty)
        else:
            row = item * (corners - 1 - positions) + (feature - positions)
            value = tl.load(channels + row * length + index, exists, other=0)
        lifted += tl.load(lift + feature * corners + axis, real, other=0) * value.to(tl.float64)[None, :]

    # Scaling by a power of two is exact, so a fused multiply-add gives the same here.
    rounded = tl.floor(lifted * _SUBDIVISIONS + 0.5)
    cell = tl.floor(rounded * (1 / _SUBDIVISIONS))
    fractions = (rounded - cell * _SUBDIVISIONS).to(tl.int64)

    axis_steps += word * corners
    key = tl.load(key_origins + 2 * word) + item * tl.load(key_origins + 2 * word + 1)
    key -= tl.sum(cell.to(tl.int64) * tl.load(axis_steps + axis, real, other=0), 0)

    # From the smallest fraction up. Of two equal ones, the later axis comes first.
    queue = tl.where(real, fractions * AXES + (AXES - 1 - axis), _VISITED)
    previous = tl.max(tl.where(real, fractions, 0), 0) - _SUBDIVISIONS
    keys += word.to(tl.int64) * corners * total
    for corner in range(corners):
        head = tl.min(queue, 0)
        queue = tl.where(queue == head[None, :], _VISITED, queue)
        fraction = head // AXES
        weight = (fraction - previous).to(weights.dtype.element_ty) * (1 / _SUBDIVISIONS)
        tl.store(weights + corner * total + point, weight, exists & (word == 0))
        tl.store(keys + corner * total + point, key.to(keys.dtype.element_ty), exists)
        key += tl.load(axis_steps + (AXES - 1 - head % AXES))
        previous = fraction
