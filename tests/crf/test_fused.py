"""The CPU's fused iterations equal the plain ones, in the output and every gradient."""

import pytest
import torch
from filtering.inputs import NORMALIZATIONS, random
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from densefield import DenseCRF, Kernel


def compare(classes, shape, references, *, masked=False, learned=False, loss=None, **options):
    logits, image = 2 * random(2, classes, *shape), random(2, 1, *shape, seed=1)
    mask = random(2, *shape, seed=2) > -1 if masked else None
    weight = 0.02 if options.get("normalize") == "none" else 1.0
    # The image stands in for the posterior, whose last bits differ between back ends and would move a few simplices.
    kernels = [
        Kernel(reference=name, weight=weight, position_sigma=1.0 + index, feature_sigma=0.7)
        for index, name in enumerate(references)
    ]
    results = []
    for backend in ("numba", "torch"):
        crf = DenseCRF(classes, kernels=kernels, backend=backend, **options)
        with torch.no_grad():
            crf.weights *= 1 + 0.2 * random(*crf.weights.shape, seed=3)
            crf.compatibility += 0.3 * learned * random(*crf.compatibility.shape, seed=4)
            inferred = crf(logits, image, mask=mask)
        output = crf(logits.requires_grad_(), image, mask=mask)
        assert torch.equal(output, inferred)
        value = (output * random(*output.shape, seed=5)).sum() if loss is None else loss(output)
        results.append([output, *torch.autograd.grad(value, [logits, *crf.parameters()])])
    for fast, twin in zip(*results, strict=True):
        torch.testing.assert_close(fast, twin, rtol=1e-4, atol=3e-5 * twin.abs().max().item())


@given(
    classes=st.integers(1, 3),
    shape=st.lists(st.integers(2, 13), min_size=1, max_size=3),
    references=st.lists(st.sampled_from([None, "image"]), min_size=1, max_size=3),
    normalize=st.sampled_from(NORMALIZATIONS),
    iterations=st.integers(1, 3),
    masked=st.booleans(),
    learned=st.booleans(),
)
@example(3, [11, 40, 50], [None, "image", "image"], "symmetric", 3, True, True)
@example(2, [150, 131], [None], "mean", 3, False, False)
def test_any_kernels_and_sizes(classes, shape, references, normalize, iterations, masked, learned):
    compare(classes, shape, references, normalize=normalize, iterations=iterations, masked=masked, learned=learned)


@pytest.mark.parametrize("classes", [5, 21, 33, 40])
@pytest.mark.parametrize("learned", [False, True])
def test_many_classes(classes, learned):
    compare(classes, (9, 23), ["image", None], learned=learned, iterations=3)


def test_a_loss_whose_gradient_sums_to_zero_over_the_classes():
    labels = random(2, 3, 20, 21, seed=6).argmax(1)
    compare(3, (20, 21), ["image", None], learned=True, loss=lambda output: cross_entropy(output, labels))


def test_a_loss_whose_gradient_nearly_sums_to_zero():
    labels = random(2, 3, 20, 21, seed=6).argmax(1)
    compare(3, (20, 21), ["image", None], loss=lambda output: cross_entropy(output, labels) + 3e-3 * output.mean())


@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_an_overflow_in_the_gradient_reaches_the_weights(overflow):
    """That is how a gradient scaler learns of it."""
    crf, cotangent = DenseCRF(3), torch.zeros(1, 3, 9, 8)
    cotangent[0, 0, 4, 4] = overflow
    crf(random(1, 3, 9, 8)).backward(cotangent)
    assert not crf.weights.grad.isfinite().all()


def test_a_posterior_of_21_classes_is_near_the_exact_filter():
    logits = torch.nn.functional.interpolate(4 * random(1, 21, 4, 4), size=(40, 40), mode="bicubic")
    found, exact = (DenseCRF(21, backend=backend)(logits) - logits for backend in (None, "exact"))
    assert (found - exact).norm() < 0.1 * exact.norm()


def test_one_large_gradient_does_not_hide_many_small_ones():
    logits, gradients = random(1, 2, 1100, 1100), []
    for dtype in (torch.float32, torch.float64):
        crf = DenseCRF(2, reference=None, iterations=1).to(dtype)
        output = crf(logits.to(dtype))
        (10 * (output[0, 0, 5, 5] - output[0, 1, 5, 5]) + output.mean()).backward()
        gradients.append(crf.weights.grad.float())
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=0)
