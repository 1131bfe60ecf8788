"""Reads a blurred lattice back at the points, as filtered values or as a gradient in the features."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from densefield.engine.keys import output_scale
from densefield.filtering.operator import Tables
from densefield.filtering.triton.runtime import CHANNELS, count_tiles, kernel, program_tile

_POINTS = tl.constexpr(256)


def slice_values(tables: Tables, dimensions: int, lattice: Tensor, after: Tensor | None, like: Tensor) -> Tensor:
    """Read the (C, V+1) lattice back as a (B, C, N) field, times `after`."""
    batch, channels, length = like.shape
    received = torch.empty_like(like, memory_format=torch.contiguous_format)
    sizes = channels, batch * length, length, lattice.shape[1], dimensions + 1
    # The scale is a constant of the kernel because a float argument would be rounded to float32.
    _slice[count_tiles(batch, channels, length, _POINTS.value)](
        lattice, tables.vertices, tables.weights, after, received, *sizes, SCALE=output_scale(dimensions)
    )
    return received


def add_feature_gradient(
    tables: Tables, dimensions: int, lattice: Tensor, features: Tensor, received: Tensor, gradient: Tensor, first: int
) -> None:
    """Add Σ received · (K(f · sent) − f · K(sent)), over the channels, for F features f starting at `first`.

    `lattice`, ((1+F)·C, V+1), holds the sent values and then their product with each of those features.
    """
    batch, channels, length = received.shape
    count = lattice.shape[0] // channels - 1
    fields = lattice, tables.vertices, tables.weights, features, received, gradient
    sizes = first, count, features.shape[1], channels, batch * length, length, lattice.shape[1], dimensions + 1
    _slice_gradient[count_tiles(batch * count, 1, length, _POINTS.value)](
        *fields, *sizes, SCALE=output_scale(dimensions)
    )


@triton.jit
def _interpolate(
    planes: tl.tensor,  # (CHANNELS, 1): where each channel of the lattice starts
    vertices: tl.tensor,  # of each point's first corner, as are the weights
    weights: tl.tensor,
    is_channel: tl.tensor,
    exists: tl.tensor,
    total: tl.int32,
    corners: tl.int32,
    SCALE: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((CHANNELS, _POINTS), planes.dtype.element_ty)
    for corner in range(corners):
        vertex = tl.load(vertices + corner * total, exists, other=0)
        weight = tl.load(weights + corner * total, exists, other=0).to(sums.dtype)
        sums += weight[None, :] * tl.load(planes + vertex[None, :], is_channel[:, None] & exists[None, :], other=0)
    return sums * tl.full((1, 1), SCALE, sums.dtype)


@kernel
def _slice(
    lattice: tl.tensor,
    vertices: tl.tensor,
    weights: tl.tensor,
    after: tl.tensor,
    received: tl.tensor,
    channels: tl.int32,
    total: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    corners: tl.int32,
    SCALE: tl.constexpr,
) -> None:
    item, channel, index = program_tile(channels, length, _POINTS)
    point = item * length + index
    exists = index < length
    is_channel = channel < channels
    planes = lattice + channel[:, None] * rows
    sums = _interpolate(planes, vertices + point, weights + point, is_channel, exists, total, corners, SCALE)
    if after is not None:
        sums *= tl.load(after + point, exists, other=0)[None, :]
    places = (item * channels + channel[:, None]) * length + index[None, :]
    tl.store(received + places, sums, is_channel[:, None] & exists[None, :])


@kernel
def _slice_gradient(
    lattice: tl.tensor,
    vertices: tl.tensor,
    weights: tl.tensor,
    features: tl.tensor,
    received: tl.tensor,
    gradient: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    feature_count: tl.int32,
    channels: tl.int32,
    total: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    corners: tl.int32,
    SCALE: tl.constexpr,
) -> None:
    group, lane, index = program_tile(1, length, _POINTS)
    item = group // count
    member = group % count
    exists = index < length
    vertices += item * length + index
    weights += item * length + index
    feature_place = (item * feature_count + first + member) * length + index
    feature = tl.load(features + feature_place, exists, other=0)[None, :]

    sums = tl.zeros((CHANNELS, _POINTS), lattice.dtype.element_ty)
    for done in range(0, channels, CHANNELS):
        channel = done + lane
        is_channel = channel < channels
        planes = lattice + channel[:, None] * rows
        plain = _interpolate(planes, vertices, weights, is_channel, exists, total, corners, SCALE)
        planes += (member + 1) * channels * rows
        weighted = _interpolate(planes, vertices, weights, is_channel, exists, total, corners, SCALE)
        places = (item * channels + channel[:, None]) * length + index[None, :]
        cotangent = tl.load(received + places, is_channel[:, None] & exists[None, :], other=0)
        sums += cotangent * (weighted - feature * plain)
    tl.store(gradient + feature_place, tl.load(gradient + feature_place, exists, other=0) + tl.sum(sums, 0), exists)
