"""What the tests of the filter and of the layer run on."""

import torch

BACKENDS = ["exact", "torch", "numba"]
NORMALIZATIONS = ["mean", "symmetric", "none"]


def random(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
