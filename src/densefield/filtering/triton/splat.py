"""Sums each vertex's senders, of which there may be one or millions, with no atomics.

The senders are sorted by vertex, and cut at fixed places into chunks, and the chunks into blocks. A chunk or
block belongs to the vertex of its first sender. One launch sums, in each, the senders of that vertex. A second
gives a vertex its senders up to the first cut, its chunks up to the first block, and its blocks.
"""

import triton
import triton.language as tl
from torch import Tensor

from densefield.filtering.operator import Tables
from densefield.filtering.triton.runtime import CHANNELS, count_tiles, kernel, program_tile

_CHUNK = tl.constexpr(64)  # senders
_BLOCK = tl.constexpr(32)  # chunks
_VERTICES = tl.constexpr(64)
_LANES = tl.constexpr(8)  # that share a vertex, and read one 32-byte sector of its senders


def splat(tables: Tables, values: Tensor, scales: Tensor | None) -> Tensor:
    """The lattice, (F·C, V+1), of (B, C, N) values times each of (B, F, N) scales. Without scales F is 1."""
    batch, channels, length = values.shape
    rows = tables.shares.shape[0] - 1
    factors = 1 if scales is None else scales.shape[1]
    blocks = _count_blocks(tables)
    partial = values.new_empty(factors * channels, blocks * (_BLOCK.value + 1))
    lattice = values.new_empty(factors * channels, rows)
    inputs = values, scales, tables.weights, tables.senders, tables.shares, partial
    sizes = factors, channels, batch * length, length, blocks
    _sum_chunks[(blocks,)](*inputs, tables.vertices, *sizes, tables.senders.shape[0], num_warps=8)
    _sum_vertices[count_tiles(factors, channels, rows, _VERTICES.value)](*inputs, lattice, *sizes, rows, num_warps=8)
    return lattice


def elements_per_channel(tables: Tables) -> int:
    """How many elements `splat` allocates for each channel."""
    return tables.shares.shape[0] - 1 + _count_blocks(tables) * (_BLOCK.value + 1)


def _count_blocks(tables: Tables) -> int:
    block_size = _CHUNK.value * _BLOCK.value
    return (tables.senders.shape[0] + block_size - 1) // block_size


@triton.jit
def _read_senders(
    senders: tl.tensor, weights: tl.tensor, place: tl.tensor, in_range: tl.tensor, total: tl.int32, length: tl.int32
) -> tuple:
    """The weight, item and index in its item of the sender at each place."""
    corner = tl.load(senders + place, in_range, other=0)
    point = corner % total
    return tl.load(weights + corner, in_range, other=0), (point // length).to(tl.int64), point % length


@kernel
def _sum_chunks(
    values: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    senders: tl.tensor,
    starts: tl.tensor,
    partial: tl.tensor,  # for each channel, every chunk's sum and then every block's
    vertices: tl.tensor,
    factors: tl.int32,
    channels: tl.int32,
    total: tl.int32,
    length: tl.int32,
    blocks: tl.int32,
    entries: tl.int32,
) -> None:
    block = tl.program_id(0)
    chunk = block * _BLOCK + tl.arange(0, _BLOCK)
    exists = chunk * _CHUNK < entries
    owner = tl.load(vertices + tl.load(senders + chunk * _CHUNK, exists, other=0), exists, other=0)
    in_block = owner == tl.load(vertices + tl.load(senders + block * _BLOCK * _CHUNK))
    remaining = tl.load(starts + owner + 1, owner > 0, other=0) - chunk * _CHUNK
    # Flat, or Triton 3.6 spreads a warp's gathers over 32 chunks, and they do not coalesce.
    owned = tl.reshape(tl.arange(0, _CHUNK)[None, :] < remaining[:, None], (_BLOCK * _CHUNK,))
    place = block * _BLOCK * _CHUNK + tl.arange(0, _BLOCK * _CHUNK)
    weight, item, index = _read_senders(senders, weights, place, owned, total, length)

    for factor in range(factors):
        share = weight.to(values.dtype.element_ty)
        if scales is not None:
            share *= tl.load(scales + (item * factors + factor) * length + index, owned, other=0)
        for channel in range(channels):
            sent = share * tl.load(values + (item * channels + channel) * length + index, owned, other=0)
            sums = tl.sum(tl.reshape(sent, (_BLOCK, _CHUNK)), 1)
            tl.store(partial + chunk, sums)
            tl.store(partial + blocks * _BLOCK + block, tl.sum(tl.where(in_block, sums, 0), 0))
            partial += blocks * (_BLOCK + 1)


@kernel
def _sum_vertices(
    values: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    senders: tl.tensor,
    starts: tl.tensor,
    partial: tl.tensor,
    lattice: tl.tensor,
    factors: tl.int32,
    channels: tl.int32,
    total: tl.int32,
    length: tl.int32,
    blocks: tl.int32,
    rows: tl.int32,
) -> None:
    factor, channel, vertex = program_tile(channels, rows, _VERTICES)
    is_channel = channel < channels
    sends = (vertex > 0) & (vertex < rows)
    start = tl.load(starts + vertex, sends, other=0)
    stop = tl.load(starts + vertex + 1, sends, other=0)
    first_chunk = (start + _CHUNK - 1) // _CHUNK
    stop_chunk = (stop + _CHUNK - 1) // _CHUNK
    first_block = (first_chunk + _BLOCK - 1) // _BLOCK
    stop_block = (stop_chunk + _BLOCK - 1) // _BLOCK
    loose = tl.minimum(stop, first_chunk * _CHUNK) - start
    chunks = tl.minimum(stop_chunk, first_block * _BLOCK) - first_chunk
    parts = chunks + stop_block - first_block

    lane = tl.arange(0, _LANES)[None, :]
    sums = tl.zeros((CHANNELS, _VERTICES, _LANES), values.dtype.element_ty)
    for done in range(0, tl.max(loose, 0), _LANES):
        in_range = done + lane < loose[:, None]
        weight, item, index = _read_senders(senders, weights, start[:, None] + done + lane, in_range, total, length)
        share = weight.to(sums.dtype)
        if scales is not None:
            share *= tl.load(scales + (item * factors + factor) * length + index, in_range, other=0)
        sources = values + (item * channels * length + index)[None, :, :] + channel[:, None, None] * length
        sums += share[None, :, :] * tl.load(sources, is_channel[:, None, None] & in_range[None, :, :], other=0)

    row = factor * channels + channel
    partial += row[:, None, None] * blocks * (_BLOCK + 1)
    block_shift = blocks * _BLOCK + first_block - chunks
    # Kahan's summation, since thousands of like terms would all round the same way.
    excess = tl.zeros((CHANNELS, _VERTICES, _LANES), sums.dtype)
    for done in range(0, tl.max(parts, 0), _LANES):
        part = done + lane
        shift = tl.where(part < chunks[:, None], first_chunk[:, None], block_shift[:, None])
        present = is_channel[:, None, None] & (part < parts[:, None])[None, :, :]
        term = tl.load(partial + (part + shift)[None, :, :], present, other=0) - excess
        grown = sums + term
        excess = (grown - sums) - term
        sums = grown

    inside = is_channel[:, None] & (vertex < rows)[None, :]
    tl.store(lattice + row[:, None] * rows + vertex[None, :], tl.sum(sums, 2), inside)
