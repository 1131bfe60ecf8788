"""The feature space of an appearance kernel: position and a reference map, divided by their sigmas."""

import torch
from torch import Tensor


def stack_features(shape: tuple[int, ...], origin: tuple[float, ...], steps: Tensor, scaled: Tensor) -> Tensor:
    """(B, axes + R, N): each voxel's (index + origin) × steps, then the (B, R, N) scaled reference."""
    features = scaled.new_empty(len(scaled), len(shape) + scaled.shape[1], *shape)
    for axis, (length, first) in enumerate(zip(shape, origin, strict=True)):
        position = (torch.arange(length, dtype=steps.dtype) + first) * steps[axis]
        features[:, axis] = position.to(scaled).view(length, *[1] * (len(shape) - axis - 1))
    features[:, len(shape) :] = scaled.unflatten(2, shape)
    return features.flatten(2)


def scale_reference(reference: Tensor, sigmas: Tensor) -> Tensor:
    return reference * sigmas.reciprocal().to(reference).unsqueeze(1)


def scale_posterior(posterior: Tensor, sigmas: Tensor) -> Tensor:
    """C probabilities over their sigmas as C−1 features with the same distances, for a smaller lattice.

    Probabilities sum to one, so the scaled ones lie in a plane whose normal is `sigmas`. A reflection
    turns that normal onto the last axis, which is then constant and can go.
    """
    identity = torch.eye(len(sigmas), dtype=sigmas.dtype)
    mirror = sigmas / sigmas.norm() + identity[-1]
    reflection = identity - 2 * torch.outer(mirror, mirror) / mirror.square().sum()
    projection = (reflection[:-1] / sigmas).to(posterior)
    return torch.bmm(projection.expand(len(posterior), -1, -1), posterior)
