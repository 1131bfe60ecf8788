"""`gaussian_filter` and `DenseCRF` on the Triton back end."""

import pytest
import torch
from twins import DEVICE, assert_twins_agree, random

from densefield import CRFLoss, DenseCRF, gaussian_filter


@pytest.mark.parametrize(
    ("normalize", "dtype"), [("mean", torch.float32), ("symmetric", torch.float64), ("none", torch.float32)]
)
def test_the_filter_and_its_gradients_equal_the_twins(normalize, dtype):
    leaves = [(0.6 * random(2, channels, 5, 6, dtype=dtype)).requires_grad_() for channels in (3, 2)]
    assert_twins_agree(lambda backend: (gaussian_filter(*leaves, normalize=normalize, backend=backend), leaves))


def test_features_wide_enough_for_a_float64_gradient_equal_the_twins():
    values, features = random(1, 2, 20), random(1, 2, 20)
    features[0, 1, ::2] += 7000
    leaves = [values.requires_grad_(), features.requires_grad_()]
    assert_twins_agree(lambda backend: (gaussian_filter(*leaves, backend=backend), leaves))


def test_the_filter_is_near_the_exact_one():
    features = torch.linspace(0, 12, 200, device=DEVICE).view(1, 1, -1)
    found, exact = (gaussian_filter(features.sin() + 2, features, backend=name) for name in ("triton", "exact"))
    assert (found - exact).norm() < 0.03 * exact.norm() < 0.3 * (features.sin() + 2 - exact).norm()


@pytest.mark.parametrize(
    ("shape", "masked", "settings"),
    [
        ((2, 2, 3, 4, 5), False, {}),
        ((2, 1, 5, 6), True, {"normalize": "none", "reference": "image"}),
        ((1, 3, 5, 6), True, {"normalize": "symmetric", "reference_gradient": True, "feature_sigma": 0.8}),
        ((1, 2, 5, 6), True, {"reference": "image", "reference_gradient": True, "learn_sigmas": True}),
    ],
    ids=["posterior", "unnormalised", "symmetric", "learned sigmas"],
)
def test_the_crf_and_its_gradients_equal_the_twins(shape, masked, settings):
    logits, image = random(*shape).requires_grad_(), (0.2 * random(shape[0], 1, *shape[2:])).requires_grad_()
    mask = random(*image.shape) > -0.7 if masked else None
    through_image = settings.get("reference") == "image" and settings.get("reference_gradient", False)

    def run(backend):
        crf = DenseCRF(shape[1], iterations=2, backend=backend, **settings).to(DEVICE)
        refined = crf(logits, image, mask=mask, spacing=(1.5, 1, 1.2)[: len(shape) - 2])
        return refined, [logits, *crf.parameters(), *[image] * through_image]

    assert_twins_agree(run, slack=10)


def test_the_filter_is_a_well_formed_operation():
    arguments = random(1, 2, 9).requires_grad_(), random(1, 1, 9).requires_grad_(), "mean", "triton"
    outcomes = torch.library.opcheck(torch.ops.densefield.gaussian_filter.default, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_the_crf_is_a_well_formed_operation(monkeypatch):
    problems = []
    monkeypatch.setattr("densefield.crf.layer.solve", lambda problem: problems.append(problem) or problem.unary)
    DenseCRF(2, iterations=1, backend="triton").to(DEVICE)(random(1, 2, 6).requires_grad_())
    arguments = [
        value.detach().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value for value in problems[0]
    ]
    outcomes = torch.library.opcheck(torch.ops.densefield.mean_field.default, tuple(arguments))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_the_crf_loss_and_its_gradient_equal_the_twins():
    logits, image = random(2, 3, 5, 6).requires_grad_(), 0.4 * random(2, 1, 5, 6)
    mask = random(2, 5, 6) > -0.7

    def run(backend):
        return CRFLoss(position_sigma=2, feature_sigma=0.5, backend=backend)(logits, image, mask=mask), [logits]

    assert_twins_agree(run)
