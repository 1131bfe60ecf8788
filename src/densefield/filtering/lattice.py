"""The permutohedral lattice in plain torch, for any device. It is the twin of the Numba and Triton lattices."""

from typing import Self

import torch
from torch import Tensor

from densefield.engine.keys import SUBDIVISIONS, KeyLayout, check_vertex_count, output_scale
from densefield.filtering.operator import FeatureOperator, Tables, scaled
from densefield.filtering.points import Points, float64_device, plan_lattice


class TorchLattice(FeatureOperator):
    """Vertices count from 1. Vertex 0 stays zero, and stands for masked points and missing neighbours."""

    @classmethod
    def build(cls, points: Points, mask: Tensor | None, dtype: torch.dtype) -> Self:
        device = points.channels.device
        build_device = float64_device(device)
        points, layout = plan_lattice(points)
        keys, weights = embed(points.stacked().to(build_device).double(), layout)
        valid: slice | Tensor = slice(None)
        if mask is not None:
            valid = mask.flatten().to(build_device)

        index = KeyIndex(keys[:, valid].flatten(0, 1))
        check_vertex_count(len(index.keys))
        corners = len(weights)
        vertices = keys.new_zeros(weights.shape)
        vertices[:, valid] = index.vertex_of_row.view(corners, len(index.vertex_of_row) // corners)

        neighbours = keys.new_zeros(corners, 2, len(index.keys) + 1)
        for axis, step in enumerate(torch.as_tensor(layout.axis_steps, device=build_device)):
            neighbours[axis, 0, 1:] = index.find(index.keys + step)
            neighbours[axis, 1, 1:] = index.find(index.keys - step)

        tables = Tables(
            weights=weights.to(dtype).flatten().to(device),
            vertices=vertices.int().flatten().to(device),
            neighbours=neighbours.int().flatten().to(device),
            senders=torch.empty(0, dtype=torch.int32, device=device),
            shares=torch.empty(0, dtype=torch.int32, device=device),
        )
        return cls(tables, points.dimensions)

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        batch, channels, points = values.shape
        axes = self.dimensions + 1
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

        passes = list(neighbours)
        # The passes do not commute on a sparse lattice, so the adjoint must run them backwards.
        if adjoint:
            passes.reverse()
        for ahead, behind in passes:
            lattice = lattice + 0.5 * (lattice.index_select(0, ahead) + lattice.index_select(0, behind))

        received = sent.new_zeros(sent.shape)
        for vertices, weights in corners:
            received.addcmul_(weights, lattice.index_select(0, vertices))
        return scaled(received.view(batch, points, channels).mT.contiguous(), after)


def embed(features: Tensor, layout: KeyLayout) -> tuple[Tensor, Tensor]:
    """The keys (D+1, B·N, W) and barycentric weights (D+1, B·N) of the corners around float64 features."""
    batch, dimensions, points = features.shape
    device = features.device
    lift = torch.as_tensor(layout.lift, device=device)
    origin_key = torch.as_tensor(layout.origin_key, device=device)
    item_step = torch.as_tensor(layout.item_step, device=device)
    axis_steps = torch.as_tensor(layout.axis_steps, device=device)

    lifted = features.mT.reshape(-1, dimensions) @ lift.T  # (B·N, D+1)
    lifted = (lifted * SUBDIVISIONS + 0.5).floor() / SUBDIVISIONS
    cell = lifted.floor()
    # From the smallest fraction up. Of two equal ones, the later axis comes first.
    fractions, axes = (lifted - cell).sort(dim=1, descending=True, stable=True)
    fractions = fractions.flip(1)
    axes = axes.flip(1)
    weights = fractions.diff(dim=1, prepend=fractions[:, -1:] - 1).T

    key = origin_key + torch.arange(batch, device=device).repeat_interleave(points).unsqueeze(1) * item_step
    for coordinate, step in zip(cell.long().T, axis_steps, strict=True):
        key = key - coordinate.unsqueeze(1) * step
    keys = [key]
    for axis in axes.T[:-1]:
        keys.append(keys[-1] + axis_steps[axis])
    return torch.stack(keys), weights.contiguous()


class KeyIndex:
    """Numbers the distinct rows of (P, W) keys from 1 by sorting them, and looks rows up.

    Sorting takes one word at a time: each word's rank is folded into the rank of the words before it.
    """

    def __init__(self, keys: Tensor) -> None:
        self._first_words, rank = keys[:, 0].unique(return_inverse=True)
        # For each later word: its distinct values, and the distinct folded ranks of the key up to it.
        self._later_words: list[tuple[Tensor, Tensor]] = []
        prefixes = self._first_words
        for word in keys.T[1:]:
            words, word_rank = word.unique(return_inverse=True)
            prefixes, rank = (rank * len(words) + word_rank).unique(return_inverse=True)
            self._later_words.append((words, prefixes))
        self.vertex_of_row = rank + 1
        self.keys = keys.new_empty(len(prefixes), keys.shape[1])
        self.keys[rank] = keys

    def find(self, keys: Tensor) -> Tensor:
        """Each row's vertex, or 0 where there is none."""
        rank, exists = _search(self._first_words, keys[:, 0])
        for word, (words, prefixes) in zip(keys.T[1:], self._later_words, strict=True):
            word_rank, word_exists = _search(words, word)
            rank, prefix_exists = _search(prefixes, rank * len(words) + word_rank)
            exists &= word_exists & prefix_exists
        return torch.where(exists, rank + 1, 0)


def _search(sorted_values: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's place among the values, and whether it is there."""
    place = torch.searchsorted(sorted_values, queries.contiguous()).clamp(max=len(sorted_values) - 1)
    return place, sorted_values[place] == queries
