"""The permutohedral lattice in plain torch, for any device. It is the twin of the Numba lattice."""

import torch
from torch import Tensor

from densefield.filtering.keys import SUBDIVISIONS, KeyLayout, output_scale, plan_keys
from densefield.filtering.operator import FeatureOperator, scaled


class TorchLattice(FeatureOperator):
    """Vertices count from 1. Vertex 0 stays zero, and stands for masked points and missing neighbours."""

    def __init__(self, features: Tensor, mask: Tensor | None, dtype: torch.dtype) -> None:
        device = features.device
        # Apple's GPUs have no float64, which the embedding needs and long sums prefer.
        has_float64 = device.type != "mps"
        builder = device if has_float64 else torch.device("cpu")
        self._sum_dtype = torch.float64 if has_float64 else dtype
        features, layout = plan_keys(features)
        keys, weights = _embed(features.to(builder).double(), layout)
        valid = slice(None) if mask is None else mask.flatten().to(builder)

        index = _KeyIndex(keys[:, valid].flatten(0, 1))
        vertices = keys.new_zeros(weights.shape)
        vertices[:, valid] = index.vertex_of_row.view(len(weights), len(index.vertex_of_row) // len(weights))
        steps = torch.as_tensor(layout.axis_steps, device=builder)
        neighbours = [torch.stack([index.find(index.keys + step), index.find(index.keys - step)]) for step in steps]

        self._vertices = vertices.to(device)  # (D+1, B·N)
        self._weights = weights.to(dtype).to(device).unsqueeze(2)  # (D+1, B·N, 1)
        self._neighbours = torch.nn.functional.pad(torch.stack(neighbours), (1, 0)).to(device)  # (D+1, 2, V+1)
        self._scale = output_scale(features.shape[1])

    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        batch, channels, points = values.shape
        sent = scaled(values, before).mT.reshape(-1, channels)
        lattice = sent.new_zeros(self._neighbours.shape[2], channels, dtype=self._sum_dtype)
        for vertices, weights in zip(self._vertices, self._weights, strict=True):
            lattice.index_add_(0, vertices, (weights * sent).to(self._sum_dtype))
        lattice = lattice.to(values.dtype) * self._scale
        lattice[0] = 0

        # The passes do not commute on a sparse lattice, so the adjoint must run them backwards.
        for ahead, behind in self._neighbours.unbind()[:: -1 if adjoint else 1]:
            lattice = lattice + 0.5 * (lattice.index_select(0, ahead) + lattice.index_select(0, behind))

        received = sent.new_zeros(sent.shape)
        for vertices, weights in zip(self._vertices, self._weights, strict=True):
            received.addcmul_(weights, lattice.index_select(0, vertices))
        return scaled(received.view(batch, points, channels).mT.contiguous(), after)


def _embed(features: Tensor, layout: KeyLayout) -> tuple[Tensor, Tensor]:
    """The keys (D+1, B·N, W) and barycentric weights (D+1, B·N) of the corners around each point."""
    batch, dimensions, points = features.shape
    lift, lowest_cell, cell_steps, item_step, axis_steps = (
        torch.as_tensor(table, device=features.device)
        for table in (layout.lift, layout.lowest_cell, layout.cell_steps, layout.item_step, layout.axis_steps)
    )
    lifted = features.mT.reshape(-1, dimensions) @ lift.T  # (B·N, D+1)
    lifted = (lifted * SUBDIVISIONS + 0.5).floor() / SUBDIVISIONS
    cell = (lifted + 0.5).floor()
    # Rounding each coordinate can leave the plane; moving the worst-rounded ones back returns to it.
    rank = (lifted - cell).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    rank = rank + cell.sum(1, keepdim=True).long()
    residual = lifted - cell + rank.div(dimensions + 1, rounding_mode="floor")
    cell = cell - rank.div(dimensions + 1, rounding_mode="floor")
    axes = (rank % (dimensions + 1)).argsort(dim=1, descending=True)  # smallest residual first
    residual = residual.gather(1, axes)
    weights = residual.diff(dim=1, prepend=residual[:, -1:] - 1).T

    key = torch.arange(batch, device=features.device).repeat_interleave(points).unsqueeze(1) * item_step
    for coordinate, step in zip((cell - lowest_cell).long().T, cell_steps, strict=True):
        key = key + coordinate.unsqueeze(1) * step
    keys = [key]
    for axis in axes.T[:-1]:
        keys.append(keys[-1] + axis_steps[axis])
    return torch.stack(keys), weights.contiguous()


class _KeyIndex:
    """Numbers the distinct rows of (P, W) keys from 1, and looks rows up.

    Sorting takes one word at a time: each word's rank is folded into the rank of the words before it.
    """

    def __init__(self, keys: Tensor) -> None:
        self._first_words, rank = keys[:, 0].unique(return_inverse=True)
        self._later: list[tuple[Tensor, Tensor]] = []
        distinct = self._first_words
        for word in keys.T[1:]:
            words, word_rank = word.unique(return_inverse=True)
            distinct, rank = (rank * len(words) + word_rank).unique(return_inverse=True)
            self._later.append((words, distinct))
        self.vertex_of_row = rank + 1
        self.keys = keys.new_empty(len(distinct), keys.shape[1])
        self.keys[rank] = keys

    def find(self, keys: Tensor) -> Tensor:
        """Each row's vertex, or 0 where there is none."""
        rank, found = _search(self._first_words, keys[:, 0])
        for word, (words, prefixes) in zip(keys.T[1:], self._later, strict=True):
            word_rank, word_found = _search(words, word)
            rank, prefix_found = _search(prefixes, rank * len(words) + word_rank)
            found &= word_found & prefix_found
        return (rank + 1) * found


def _search(ordered: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    place = torch.searchsorted(ordered, wanted.contiguous()).clamp(max=len(ordered) - 1)
    return place, ordered[place] == wanted
