"""The permutohedral lattice in plain torch, for any device. It is the twin of the Numba and Triton lattices."""

from typing import Self

import torch
from torch import Tensor

from densefield.filtering.key_index import KeyIndex
from densefield.filtering.keys import SUBDIVISIONS, KeyLayout, check_vertex_count, output_scale, plan_keys
from densefield.filtering.operator import FeatureOperator, Tables, scaled
from densefield.filtering.points import Points, float64_device


class TorchLattice(FeatureOperator):
    """Vertices count from 1. Vertex 0 stays zero, and stands for masked points and missing neighbours."""

    @classmethod
    def build(cls, points: Points, mask: Tensor | None, dtype: torch.dtype) -> Self:
        device = points.channels.device
        builder = float64_device(device)
        points, layout = plan_keys(points)
        keys, weights = embed(points.stacked().to(builder).double(), layout)
        valid = slice(None) if mask is None else mask.flatten().to(builder)

        index = KeyIndex(keys[:, valid].flatten(0, 1))
        check_vertex_count(len(index.keys))
        vertices = keys.new_zeros(weights.shape)
        vertices[:, valid] = index.vertex_of_row.view(len(weights), len(index.vertex_of_row) // len(weights))
        steps = torch.as_tensor(layout.axis_steps, device=builder)
        found = torch.stack([torch.stack([index.find(index.keys + s), index.find(index.keys - s)]) for s in steps])
        neighbours = torch.nn.functional.pad(found, (1, 0))

        tables = weights.to(dtype), vertices.int(), neighbours.int(), *(keys.new_empty(0).int() for _ in range(2))
        return cls(Tables(*(table.flatten().to(device) for table in tables)), points.dimensions)

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        (batch, channels, points), axes = values.shape, self.dimensions + 1
        corners = list(zip(self.tables.vertices.view(axes, -1), self.tables.weights.view(axes, -1, 1), strict=True))
        neighbours = self.tables.neighbours.view(axes, 2, -1)

        sent = scaled(values, before).mT.reshape(-1, channels)
        # Long sums prefer float64, which Apple's GPUs lack.
        sum_dtype = values.dtype if values.device.type == "mps" else torch.float64
        lattice = sent.new_zeros(neighbours.shape[2], channels, dtype=sum_dtype)
        for vertices, weights in corners:
            lattice.index_add_(0, vertices.long(), (weights * sent).to(sum_dtype))  # int32 takes a slow path
        lattice = lattice.to(values.dtype) * output_scale(self.dimensions)
        lattice[0] = 0

        # The passes do not commute on a sparse lattice, so the adjoint must run them backwards.
        for ahead, behind in neighbours.unbind()[:: -1 if adjoint else 1]:
            lattice = lattice + 0.5 * (lattice.index_select(0, ahead) + lattice.index_select(0, behind))

        received = sent.new_zeros(sent.shape)
        for vertices, weights in corners:
            received.addcmul_(weights, lattice.index_select(0, vertices))
        return scaled(received.view(batch, points, channels).mT.contiguous(), after)


def embed(features: Tensor, layout: KeyLayout) -> tuple[Tensor, Tensor]:
    """The keys (D+1, B·N, W) and barycentric weights (D+1, B·N) of the corners around float64 features."""
    batch, dimensions, points = features.shape
    lift, origin_key, item_step, axis_steps = (
        torch.as_tensor(table, device=features.device)
        for table in (layout.lift, layout.origin_key, layout.item_step, layout.axis_steps)
    )
    lifted = features.mT.reshape(-1, dimensions) @ lift.T  # (B·N, D+1)
    lifted = (lifted * SUBDIVISIONS + 0.5).floor() / SUBDIVISIONS
    cell = lifted.floor()
    # From the smallest fraction up. Of two equal ones, the later axis comes first.
    fractions, axes = (order.flip(1) for order in (lifted - cell).sort(dim=1, descending=True, stable=True))
    weights = fractions.diff(dim=1, prepend=fractions[:, -1:] - 1).T

    key = origin_key + torch.arange(batch, device=features.device).repeat_interleave(points).unsqueeze(1) * item_step
    for coordinate, step in zip(cell.long().T, axis_steps, strict=True):
        key = key - coordinate.unsqueeze(1) * step
    keys = [key]
    for axis in axes.T[:-1]:
        keys.append(keys[-1] + axis_steps[axis])
    return torch.stack(keys), weights.contiguous()
