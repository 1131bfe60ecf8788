"""Apart from any lattice, the sampled gradient in the sigmas is the exact filter's."""

import numpy as np
import pytest
import torch

from densefield.filtering import GaussianFilter
from densefield.filtering.sigma_gradient import SigmaLearningFilter


@pytest.mark.parametrize("normalize", ["mean", "symmetric", "none"])
@pytest.mark.parametrize(
    ("batch", "shape", "position_sigma", "tolerance"),
    [(2, (4, 5, 6), 2.0, 1e-3), (2, (40,), 3.0, 1e-3), (24, (16, 18), 2.0, 0.05), (1, (30, 32), 30.0, 0.05)],
    ids=["every pair", "one axis", "some voxels", "some offsets"],
)
def test_the_sampled_gradient_is_the_exact_filters(batch, shape, position_sigma, tolerance, normalize):
    generator = torch.Generator().manual_seed(0)
    position = torch.tensor(np.indices(shape), dtype=torch.float32).flatten(1).expand(batch, -1, -1)
    reference = torch.randn(batch, 2, position.shape[2], generator=generator)
    mask = torch.rand(batch, 1, position.shape[2], generator=generator) > 0.2
    log_sigmas = torch.tensor([position_sigma] * len(shape) + [0.8, 1.2]).log().requires_grad_()
    features = torch.cat([position, reference], dim=1) / log_sigmas.exp().unsqueeze(1)
    # Values that follow every feature, so that no gradient is near zero.
    values = torch.cat([(position - position.mean(2, keepdim=True)) / position.std(), reference], dim=1)

    exact, fixed = (
        GaussianFilter.over_features(f, values, mask, normalize, "exact") for f in (features, features.detach())
    )
    steps = torch.full((len(shape),), 1 / position_sigma)
    sampled = SigmaLearningFilter(fixed, log_sigmas, shape, steps, features[:, len(shape) :], values, calls=2)
    found, expected = (
        torch.autograd.grad((blur(blur(values)) * values).sum(), log_sigmas)[0] for blur in (sampled, exact)
    )
    assert (found - expected).norm() < tolerance * expected.norm()
