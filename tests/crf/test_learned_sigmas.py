"""Learned sigmas get the exact Gaussian's gradient, find a planted value, and survive any optimiser."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy, interpolate

from densefield import DenseCRF

PLANTED = {"position_sigma": 3.0, "feature_sigma": 0.3, "smoothness_sigma": 1.0}
FACTORS = dict(zip(PLANTED, ("position_sigma_0", "feature_sigma_0", "position_sigma_1"), strict=True))


def scene(shape, batch=1):
    """Noisy logits, a two-channel image and the labels of three classes in blobs."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(batch, 3, *[4] * len(shape), generator=generator)
    labels = interpolate(coarse, size=shape, mode="bilinear" if len(shape) == 2 else "trilinear").argmax(1)
    truth = torch.eye(3)[labels].movedim(-1, 1)
    noise = torch.randn(batch, 5, *shape, generator=generator)
    return 1.5 * truth + noise[:, :3], 0.6 * truth[:, :2] + 0.2 * noise[:, 3:], labels


def gradients(crf, logits, image, labels, **inputs):
    loss = cross_entropy(crf(logits, image, **inputs), labels)
    return torch.cat(torch.autograd.grad(loss, list(crf.log_sigma_factors.values())))


def assert_near(found, exact, *, floor):
    """Within 25%, or for a gradient near zero, where a ratio means little, within `floor`."""
    allowed = (0.25 * exact.abs()).clamp(min=floor)
    assert ((found - exact).abs() <= allowed).all(), (found, exact)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("normalize", ["mean", "symmetric"])
@pytest.mark.parametrize(("reference", "channels"), [("image", 2), ("posterior", 3)])
@pytest.mark.parametrize(("shape", "spacing"), [((26, 30), (0.8, 1.1)), ((7, 10, 11), (2.0, 0.9, 1.0))])
def test_each_sigmas_gradient_is_within_a_quarter_of_the_exact_one(
    shape, spacing, reference, channels, normalize, backend
):
    logits, image, labels = scene(shape, batch=2)
    mask = torch.rand(labels.shape, generator=torch.Generator().manual_seed(1)) > 0.2
    options = {
        "reference": reference,
        "position_sigma": (2.5, 3.0, 3.5)[: len(shape)],
        "feature_sigma": (0.3, 0.4, 0.25)[:channels],
        "smoothness_sigma": (1.2, 1.0, 0.9)[: len(shape)],
        "normalize": normalize,
        "learn_sigmas": True,
    }
    found, exact = (
        gradients(DenseCRF(3, backend=name, **options), logits, image, labels, mask=mask, spacing=spacing)
        for name in (backend, "exact")
    )
    assert_near(found, exact, floor=2e-4)


def test_gradients_on_real_crops_are_near_the_exact_ones(real_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = runpy.run_module("learned_sigmas")
    for crop in benchmark["load_crops"](real_data):
        for reference in ("image", "posterior"):
            found, exact = (benchmark["sigma_gradients"](crop, reference, backend) for backend in (None, "exact"))
            # The floor admits gradients so small that the error of sampling can outweigh them.
            assert_near(torch.cat([*found.values()]), torch.cat([*exact.values()]), floor=3.5e-4)
            if crop.name == "arteries":
                assert_near(torch.cat([*found.values()]), torch.cat([*exact.values()]), floor=0)


@pytest.mark.parametrize("start", [3, 1 / 3])
@pytest.mark.parametrize("names", [*zip(PLANTED), tuple(PLANTED)], ids="+".join)
@pytest.mark.parametrize("reference", ["image", "posterior"])
def test_training_recovers_an_exact_teachers_sigmas(reference, names, start):
    logits, image, _ = scene((20, 20))
    target = DenseCRF(3, reference=reference, backend="exact", **PLANTED)(logits, image).detach().softmax(1)
    sigmas = PLANTED | {name: start * PLANTED[name] for name in names}
    crf = DenseCRF(3, reference=reference, learn_sigmas=True, **sigmas).requires_grad_(False)
    factors = [crf.log_sigma_factors[FACTORS[name]].requires_grad_() for name in names]
    optimiser = torch.optim.Adam(factors, lr=0.1, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 60)
    for _ in range(60):
        optimiser.zero_grad()
        cross_entropy(crf(logits, image), target).backward()
        optimiser.step()
        schedule.step()
    learned = [sigma.item() for kernel in crf.sigmas() for sigma in kernel.values()]
    assert learned == pytest.approx(list(PLANTED.values()), rel=0.2)


@pytest.mark.parametrize("backend", ["numba", "torch", "exact"])
@pytest.mark.parametrize("reference", ["image", "posterior"])
def test_sigmas_stay_positive_and_finite_under_a_wild_learning_rate(reference, backend):
    logits, image, labels = scene((12, 12))
    crf = DenseCRF(3, reference=reference, feature_sigma=0.3, learn_sigmas=True, backend=backend)
    optimiser = torch.optim.Adam(crf.log_sigma_factors.values(), lr=1e4)
    for _ in range(4):
        optimiser.zero_grad()
        cross_entropy(crf(logits, image), labels).backward()
        optimiser.step()
    ratios = torch.cat([sigma for kernel in crf.sigmas() for sigma in kernel.values()]) / torch.tensor([3, 0.3, 1])
    torch.testing.assert_close(ratios.log10().abs(), torch.full((3,), 3.0))
    assert all(factor.grad.isfinite().all() for factor in crf.log_sigma_factors.values())


def test_weight_decay_pulls_sigmas_towards_their_starting_values():
    logits, image, _ = scene((8, 8))
    crf = DenseCRF(3, reference="image", position_sigma=(2, 80), feature_sigma=0.01, learn_sigmas=True)
    starting = crf.sigmas()
    for factor in crf.log_sigma_factors.values():
        torch.nn.init.ones_(factor)
    assert crf.sigmas()[0]["position_sigma"].tolist() == pytest.approx([2 * torch.e, 80 * torch.e])
    optimiser = torch.optim.AdamW(crf.log_sigma_factors.values(), lr=0.1, weight_decay=9)
    for _ in range(8):
        (0 * crf(logits, image).sum()).backward()
        optimiser.step()
    torch.testing.assert_close(crf.sigmas(), starting)


def test_sigmas_are_reported_as_given_whether_learned_or_not():
    expected = [
        {"position_sigma": torch.tensor([2.0, 4.0]), "feature_sigma": torch.tensor([0.3])},
        {"position_sigma": torch.tensor([1.0])},
    ]
    for learn_sigmas in (False, True):
        sigmas = DenseCRF(3, position_sigma=(2, 4), learn_sigmas=learn_sigmas).sigmas()
        torch.testing.assert_close(sigmas, expected)
        assert not sigmas[0]["position_sigma"].requires_grad


def test_a_diverged_sigma_shows_in_the_result():
    crf = DenseCRF(3, learn_sigmas=True)
    torch.nn.init.constant_(crf.log_sigma_factors["feature_sigma_0"], torch.nan)
    assert crf(scene((8, 8))[0]).isnan().all()


def test_the_sampled_gradient_repeats_and_leaves_the_random_state_alone():
    logits, _, labels = scene((8, 12, 12))
    crf, state = DenseCRF(3, learn_sigmas=True), torch.get_rng_state()
    loss = cross_entropy(crf(logits), labels)
    first, second = (torch.autograd.grad(loss, list(crf.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_an_overflowed_loss_reaches_the_sigmas_for_a_gradient_scaler_to_see():
    crf = DenseCRF(3, learn_sigmas=True)
    (torch.inf * crf(scene((8, 8))[0])).sum().backward()
    assert not crf.log_sigma_factors["feature_sigma_0"].grad.isfinite().any()


def test_a_mask_of_nothing_gives_the_sigmas_no_gradient():
    logits, image, labels = scene((8, 8))
    assert not gradients(DenseCRF(3, learn_sigmas=True), logits, image, labels, mask=labels < 0).any()


def test_the_iterations_of_a_large_image_give_the_same_gradients_one_at_a_time(monkeypatch):
    logits, image, labels = scene((12, 14), batch=2)
    crf = DenseCRF(3, learn_sigmas=True, reference_gradient=True)
    leaves = [logits.requires_grad_(), *crf.log_sigma_factors.values()]
    together = torch.autograd.grad(cross_entropy(crf(logits, image), labels), leaves)
    monkeypatch.setattr("densefield.crf.gradients._FEW_NUMBERS", 0)
    apart = torch.autograd.grad(cross_entropy(crf(logits, image), labels), leaves)
    torch.testing.assert_close(apart, together, rtol=1e-3, atol=1e-7)
