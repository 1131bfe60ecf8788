"""`FixedLogitsCRF` on a GPU, or on another back end than the engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densefield.crf import masks, mean_field
from densefield.crf.fixed_logits import FixedLogitsCRF
from densefield.crf.sigmas import scale_posterior
from densefield.filtering.backends import choose_backend, feature_operator, grid_operator
from densefield.filtering.operator import Operator
from densefield.filtering.points import Points
from densefield.options.crf import Backend


class TorchFixedLogitsCRF(FixedLogitsCRF):
    def __init__(
        self, logits: np.ndarray, image: np.ndarray | None, origin: Sequence[int], device: str, backend: Backend | None
    ) -> None:
        self._device = torch.device(device)
        self._backend = choose_backend(backend, self._device)
        super().__init__(logits, image, origin)

    def _as_field(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(super()._as_field(values)).to(self._device)

    def _first_posterior(self) -> Tensor:
        return mean_field.first_posterior(self._unary)

    def _posterior_features(self, posterior: Tensor, sigmas: np.ndarray) -> Tensor:
        return scale_posterior(posterior, sigmas, full=True)

    def _grid(self, steps: tuple[float, ...]) -> Operator:
        return grid_operator(self.shape, steps, self._backend, self._device)

    def _lattice(self, channels: Tensor, shape: tuple[int, ...], steps: tuple[float, ...]) -> Operator:
        return feature_operator(Points(channels, shape, self._origin, steps), None, torch.float32, self._backend)

    def _iterate(self, filters: Sequence[Any], mixing: Tensor, iterations: int) -> np.ndarray:
        refined = mean_field.iterate(self._unary, [self._posterior], filters, mixing, iterations, keep=False)
        return refined.cpu().numpy()

    def _iterate_masks(self, unary: Tensor, filters: Sequence[Any], gains: Tensor, iterations: int) -> np.ndarray:
        return masks.iterate(unary, [], filters, gains, iterations, keep=False).cpu().numpy()
