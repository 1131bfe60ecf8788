"""Divides a reference map by its sigmas, which makes it a filter's features."""

import numpy as np
import torch
from torch import Tensor


def scale_reference(reference: Tensor, sigmas: np.ndarray) -> Tensor:
    return reference * _beside(reference, 1 / sigmas).unsqueeze(1)


def scale_posterior(posterior: Tensor, sigmas: np.ndarray) -> Tensor:
    """C probabilities over their sigmas as C−1 features with the same distances, for a smaller lattice.

    Probabilities sum to one, so the scaled ones lie in a plane whose normal is `sigmas`. A reflection
    turns that normal onto the last axis, which is then constant and can go. For the same reason the first
    class is never read, and `posterior` may leave it out.
    """
    identity = np.eye(len(sigmas))
    mirror = sigmas / np.linalg.norm(sigmas) + identity[-1]
    projection = (identity - 2 * np.outer(mirror, mirror) / (mirror @ mirror))[:-1] / sigmas
    projection[:, 1:] -= projection[:, :1]
    first, others = _beside(posterior, projection).tensor_split([1], dim=1)
    return torch.baddbmm(first, others.expand(len(posterior), -1, -1), posterior[:, 1 - len(sigmas) :])


def _beside(field: Tensor, table: np.ndarray) -> Tensor:
    """A small table with the field's dtype and device. Unlike `new_tensor`, this does not wait for a GPU."""
    return torch.from_numpy(table).to(field.dtype).to(field.device, non_blocking=field.is_cuda)
