"""Turns the corners' keys into a lattice's tables, by sorting them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from densefield.engine.keys import check_vertex_count
from densefield.filtering.lattice import KeyIndex
from densefield.filtering.operator import Tables
from densefield.filtering.triton.embedding import Embedding
from densefield.filtering.triton.runtime import kernel

_BLOCK = tl.constexpr(512)
_MASKED = -1  # sorts before every key of one word


def build_tables(embedding: Embedding, mask: Tensor | None, corners: int) -> Tables:
    """Number the vertices in the order of their keys, and link them. Masked corners' keys may be overwritten."""
    keys, weights, axis_steps = embedding
    words, entries = keys.shape
    ranks = keys[0]
    if words > 1:  # the rank of a longer key sorts as the key does
        ranks = KeyIndex(keys.T).vertex_of_row.int()
    if mask is not None:
        ranks.view(corners, -1).masked_fill_(~mask.reshape(1, -1), _MASKED)
    # Stable, which fixes the order of the splat's sums.
    ranks, order = ranks.sort(stable=True)
    numbers = ranks.diff(prepend=ranks.new_full((1,), _MASKED)).bool().cumsum(0, dtype=torch.int32)
    del ranks
    count = int(numbers[-1])
    check_vertex_count(count)

    rows = count + 1
    vertices = numbers.new_empty(entries)
    senders = numbers.new_empty(entries)
    starts = numbers.new_zeros(rows + 1)
    vertex_keys = keys.new_empty(words, rows)
    _scatter[(triton.cdiv(entries, _BLOCK.value),)](
        numbers, order, keys, vertices, senders, starts, vertex_keys, entries, rows, words
    )
    neighbours = numbers.new_zeros(corners * 2 * rows)
    _link[triton.cdiv(rows, _BLOCK.value), corners](
        vertex_keys, axis_steps, neighbours, rows, corners, count.bit_length(), words
    )
    return Tables(weights, vertices, neighbours, senders, starts)


@kernel
def _scatter(
    numbers: tl.tensor,  # the vertex of each sorted corner
    order: tl.tensor,  # where each sorted corner came from
    keys: tl.tensor,
    vertices: tl.tensor,
    senders: tl.tensor,
    starts: tl.tensor,
    vertex_keys: tl.tensor,  # (W, rows), with nothing written for vertex 0
    entries: tl.int32,
    rows: tl.int32,
    words: tl.int32,
) -> None:
    place = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    exists = place < entries
    vertex = tl.load(numbers + place, exists, other=0)
    corner = tl.load(order + place, exists, other=0)
    tl.store(vertices + corner, vertex, exists)
    tl.store(senders + place, corner.to(tl.int32), exists)

    first = exists & (vertex != tl.load(numbers + place - 1, exists & (place > 0), other=0))
    tl.store(starts + vertex, place, first)
    tl.store(starts + vertex + 1, place + 1, place == entries - 1)
    for _ in range(words):
        tl.store(vertex_keys + vertex, tl.load(keys + corner, first, other=0), first)
        keys += entries
        vertex_keys += rows


@kernel
def _link(
    vertex_keys: tl.tensor,
    axis_steps: tl.tensor,
    neighbours: tl.tensor,  # zeros to begin with
    rows: tl.int32,
    corners: tl.int32,
    halvings: tl.int32,
    words: tl.int32,
) -> None:
    """Find the vertex ahead along one axis, by binary search for the last key that is not beyond it."""
    vertex = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    axis = tl.program_id(1)
    exists = (vertex > 0) & (vertex < rows)
    below = tl.zeros((_BLOCK,), tl.int32)
    ahead = tl.zeros((_BLOCK,), tl.int32)
    for halving in range(halvings):
        probe = below + (1 << (halvings - 1 - halving))
        equal = exists & (probe < rows)
        less = tl.zeros((_BLOCK,), tl.int1)
        for word in range(words):
            column = vertex_keys + rows.to(tl.int64) * word
            step = tl.load(axis_steps + word * corners + axis)
            neighbour_key = tl.load(column + vertex, exists, other=0).to(tl.int64) + step
            probed = tl.load(column + probe, equal, other=0).to(tl.int64)
            less |= equal & (probed < neighbour_key)
            equal &= probed == neighbour_key
        below = tl.where(less | equal, probe, below)
        ahead = tl.where(equal, probe, ahead)

    # No two vertices have the same one ahead, so these writes never meet.
    neighbours += axis.to(tl.int64) * 2 * rows
    tl.store(neighbours + vertex, ahead, ahead > 0)
    tl.store(neighbours + rows + ahead, vertex, ahead > 0)
