"""What passes between the host and the device in a step of training."""

from collections import Counter

import pytest
import torch
from twins import DEVICE, random

from densefield import DenseCRF

READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__")


@pytest.fixture
def traffic(monkeypatch):
    """Counts the launches, uploads and reads of one step, and the numbers that are read."""
    from triton.runtime import KernelInterface

    counts, bind = Counter(), KernelInterface.__getitem__

    def counted(function, count):
        def wrapper(*arguments, **options):
            counts.update(count(*arguments))
            return function(*arguments, **options)

        return wrapper

    def read(tensor, *_):
        on_the_host_anyway = tensor.dtype == torch.float64 and tensor.shape == (1,)  # the spacing and the origin
        return {} if on_the_host_anyway else {"reads": 1, "numbers": tensor.numel()}

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *call: counted(bind(*call), lambda *_: ["launches"]))
    monkeypatch.setattr(torch, "from_numpy", counted(torch.from_numpy, lambda _: ["uploads"]))
    for name in READS:
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name), read))

    def measure(batch, length, iterations):
        crf = DenseCRF(2, iterations=iterations, backend="triton").to(DEVICE)
        logits = random(batch, 2, length).requires_grad_()
        counts.clear()
        crf(logits, mask=logits[:, 0] > -1).sum().backward()
        return counts.copy()

    return measure


def test_only_sizes_reach_the_host_and_the_batch_shares_its_launches(traffic):
    small, large, longer = traffic(1, 5, 1), traffic(3, 40, 1), traffic(1, 5, 2)
    assert large == small
    assert 0 < small["numbers"] <= 10
    assert set(longer - small) == {"launches"}
