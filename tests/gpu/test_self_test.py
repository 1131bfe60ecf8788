"""The check that the kernels pass on each GPU before they are first used."""

import pytest
import torch

from densefield.filtering.backends import passes_self_test

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_the_kernels_pass():
    assert passes_self_test("triton", DEVICE)


@pytest.mark.parametrize("fault", [lambda values: 1.01 * values, lambda values: values * torch.nan, None])
def test_a_wrong_or_failing_kernel_is_reported_and_not_used(monkeypatch, fault):
    from densefield.filtering.triton import lattice

    real = lattice.blur
    monkeypatch.setattr(lattice, "blur", lambda *arguments: fault(real(*arguments)))
    with pytest.warns(UserWarning, match="failed its self-test .* uses its torch back end"):
        assert not passes_self_test("triton", DEVICE)
