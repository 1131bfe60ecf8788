"""Apart from any lattice, the sampled gradient in the sigmas is the exact filter's."""

import math

import pytest
import torch

from densefield.filtering.exact import ExactGaussian
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.points import Points
from densefield.filtering.sigma_gradient import sampled_sigma_gradient


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("normalize", ["mean", "symmetric", "none"])
@pytest.mark.parametrize(
    ("batch", "shape", "position_sigma", "tolerance"),
    [(2, (4, 5, 6), 2.0, 1e-3), (2, (40,), 3.0, 1e-3), (48, (16, 19), 2.0, 0.05), (1, (30, 32), 30.0, 0.05)],
    ids=["every pair", "one axis", "some voxels", "some offsets"],
)
def test_the_sampled_gradient_is_the_exact_filters(batch, shape, position_sigma, tolerance, normalize, backend):
    generator = torch.Generator().manual_seed(0)
    reference = torch.randn(batch, 2, math.prod(shape), generator=generator)
    valid = (torch.rand(batch, 1, reference.shape[2], generator=generator) > 0.2).float()
    points = Points(reference, shape, (0,) * len(shape), (1 / position_sigma,) * len(shape))
    features = points.stacked()
    # Values that follow every feature, so that no gradient is near zero.
    values = (features - features.mean(2, keepdim=True)) / features.std()

    blur = GaussianFilter.build(ExactGaussian.build(points, None, values.dtype), normalize, valid, values)
    calls = [(blur(values), values), (values, blur(values, adjoint=True))]
    expected = -sum((features * blur.source_gradient(features, *call)).sum((0, 2)) for call in calls)
    sent, received = map(list, zip(*calls, strict=True))
    assert (
        sampled_sigma_gradient(blur, points, sent, received, backend) - expected
    ).norm() < tolerance * expected.norm()
