"""`CRFLoss` is the formula that the docs state, in value and gradient."""

import numpy as np
import pytest
import torch
from filtering.inputs import BACKENDS, random

from densefield import CRFLoss

GRIDS = [((9, 8), (0.7, 1.3)), ((4, 6, 5), (3.0, 0.9, 1.1))]


def by_the_formula(logits, image, spacing, mask, position_sigma, feature_sigma):
    """With dense matrices and autograd, sharing no code with the loss."""
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    shape = logits.shape[2:]
    position = torch.tensor(np.indices(shape).reshape(len(shape), -1).T * np.array(spacing) / position_sigma)
    terms = []
    for scores, picture, valid in zip(logits.flatten(2), image.flatten(2), mask.flatten(1), strict=True):
        points = torch.cat([position, picture.T / torch.tensor(feature_sigma)], 1)[valid]
        kernel = torch.exp(-0.5 * (points[:, None] - points).square().sum(2))
        p = scores.softmax(0).T[valid]
        terms.append(1 - (p * (kernel @ p)).sum(1) / kernel.sum(1))
    return torch.cat(terms).mean()


def problem(shape, classes, channels=2):
    logits = (2 * random(2, classes, *shape)).double().requires_grad_()
    return logits, 0.5 * random(2, channels, *shape, seed=1).double(), random(2, *shape, seed=2) > -0.5


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("classes", [1, 2, 5])
@pytest.mark.parametrize(("shape", "spacing"), GRIDS)
def test_the_exact_loss_and_its_gradient_equal_the_formula(shape, spacing, classes, is_masked):
    logits, image, mask = problem(shape, classes)
    loss = CRFLoss(position_sigma=2.5, feature_sigma=(0.5, 1.0), backend="exact")
    found = loss(logits, image, spacing, mask if is_masked else None)
    expected = by_the_formula(logits, image, spacing, mask | (not is_masked), 2.5, (0.5, 1.0))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(3 * found, logits), torch.autograd.grad(3 * expected, logits))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(("shape", "spacing"), [((24, 20), (0.7, 1.3)), ((6, 12, 10), (2.0, 0.9, 1.1))])
def test_a_lattice_is_near_the_formula(shape, spacing, backend):
    logits, image, mask = problem(shape, 3, channels=1)
    found = CRFLoss(position_sigma=3, feature_sigma=0.5, backend=backend)(logits.float(), image, spacing, mask)
    expected = by_the_formula(logits, image, spacing, mask, 3, 0.5)
    (gradient,), (true_gradient,) = (torch.autograd.grad(loss, logits) for loss in (found, expected))
    assert found.item() == pytest.approx(expected.item(), rel=0.02)
    assert (gradient - true_gradient).norm() < 0.2 * true_gradient.norm()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_gradient_is_that_of_each_back_ends_own_value(backend):
    logits, image, mask = problem((5, 4), 3)
    loss = CRFLoss(position_sigma=2, feature_sigma=0.7, backend=backend)
    assert torch.autograd.gradcheck(lambda scores: loss(scores, image, mask=mask), logits)


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_no_valid_voxel_the_loss_and_its_gradient_are_zero(backend):
    logits, image, mask = problem((5, 4), 3)
    value = CRFLoss(position_sigma=2, feature_sigma=1, backend=backend)(logits, image, mask=mask & False)
    value.backward()
    assert value == 0
    assert not logits.grad.any()


def test_half_precision_and_channels_last_give_a_float32_loss():
    logits, image, _ = problem((8, 6), 3)
    rounded = logits.detach().bfloat16()
    loss = CRFLoss(position_sigma=2, feature_sigma=20)
    picture = (100 + 40 * image).byte()
    with torch.autocast("cpu"):
        found = loss(rounded.contiguous(memory_format=torch.channels_last), picture)
    torch.testing.assert_close(found, loss(rounded.float(), picture.float()))


def test_it_compiles_as_one_graph():
    logits, image, mask = problem((6, 5), 2)
    loss = CRFLoss(position_sigma=2, feature_sigma=1)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    values = [function(logits, image, (1.0, 2.0), mask) for function in (compiled, loss)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in values))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": torch.zeros(1, 1, 4, 5)}, "image has shape"),
        ({"image": torch.zeros(1, 3, 4, 4)}, "one for each channel of the image"),
        ({"spacing": (1, 2, 3)}, "one for each axis"),
        ({"mask": torch.full((1, 4, 4), 2)}, "other than 0 and 1"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"logits": torch.zeros(1, 2, 4, 4), "image": torch.zeros(1, 2, 4, 4)} | change
    with pytest.raises(ValueError, match=message):
        CRFLoss(position_sigma=1, feature_sigma=(1, 2))(**arguments)
