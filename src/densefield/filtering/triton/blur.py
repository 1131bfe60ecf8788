"""Blurs a lattice along each of its axes in turn."""

import torch
import triton.language as tl
from torch import Tensor

from densefield.filtering.triton.runtime import count_tiles, kernel, program_tile

_VERTICES = tl.constexpr(256)


def blur(lattice: Tensor, neighbours: Tensor, axes: int, adjoint: bool) -> Tensor:
    """Blur the (C, V+1) lattice, which is overwritten. Each pass is a launch, as it reads what the last one wrote."""
    channels, rows = lattice.shape
    spare = torch.empty_like(lattice)
    launch = _blur[count_tiles(1, channels, rows, _VERTICES.value)]
    order = list(range(axes))
    # The passes do not commute on a sparse lattice, so the adjoint must run them backwards.
    if adjoint:
        order.reverse()
    for axis in order:
        launch(lattice, spare, neighbours, axis, channels, rows)
        lattice, spare = spare, lattice
    return lattice


@kernel
def _blur(
    lattice: tl.tensor, blurred: tl.tensor, neighbours: tl.tensor, axis: tl.int32, channels: tl.int32, rows: tl.int32
) -> None:
    _, channel, vertex = program_tile(channels, rows, _VERTICES)
    exists = vertex < rows
    neighbours += axis.to(tl.int64) * 2 * rows
    ahead = tl.load(neighbours + vertex, exists, other=0)[None, :]
    behind = tl.load(neighbours + rows + vertex, exists, other=0)[None, :]

    # Vertices are in the order of their keys, and so are their neighbours: these reads are nearly consecutive.
    row = channel[:, None] * rows
    inside = (channel < channels)[:, None] & exists[None, :]
    sides = tl.load(lattice + row + ahead, inside, other=0) + tl.load(lattice + row + behind, inside, other=0)
    centre = tl.load(lattice + row + vertex[None, :], inside, other=0)
    tl.store(blurred + row + vertex[None, :], centre + 0.5 * sides, inside)
