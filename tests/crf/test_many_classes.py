"""A posterior of many classes is compared in six dimensions, unless a stored model compared it in full."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate, one_hot

import densefield
from densefield import DenseCRF
from densefield.engine.features import posterior_projection


def regions(classes):
    """Logits of nine regions with soft edges, and a little noise."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randperm(classes, generator=generator)[:9].view(1, 3, 3)
    coarse = 10 * interpolate(one_hot(labels, classes).movedim(-1, 1).float(), (9, 9))
    return interpolate(coarse + torch.randn(coarse.shape, generator=generator), (48, 48), mode="bilinear")


def corners(classes, full=False):
    """The features of a voxel that is sure of each class, with sigmas of one."""
    constant, matrix = np.hsplit(posterior_projection(np.ones(classes), full=full), [1])
    return torch.from_numpy(np.hstack([constant, constant + matrix]).T)


@pytest.mark.parametrize(("classes", "full"), [(2, False), (8, False), (30, True)])
def test_in_full_every_distance_is_kept(classes, full):
    np.testing.assert_allclose(torch.pdist(corners(classes, full)), 2**0.5)


@pytest.mark.parametrize(("classes", "nearest"), [(9, 1.4), (21, 1.19), (48, 0.95), (150, 0.69), (200, 0.63)])
def test_in_six_dimensions_no_two_classes_are_near(classes, nearest):
    distances = torch.pdist(corners(classes))
    assert corners(classes).shape == (classes, 6)
    assert distances.min() > nearest
    assert distances.square().mean() == pytest.approx(2 * classes / (classes - 1))


def test_the_vectors_are_those_that_stored_models_were_trained_with():
    angles = torch.atan2(corners(100)[1, 3:], corners(100)[1, :3])
    assert (angles * 100 / (2 * torch.pi)).tolist() == pytest.approx([1, 26, 31])


@pytest.mark.parametrize("classes", [9, 48, 150])
def test_the_message_is_near_the_exact_one(classes):
    logits = regions(classes)
    found, exact = (
        DenseCRF(classes, smoothness_weight=0, iterations=1, backend=name)(logits) - logits for name in (None, "exact")
    )
    assert (found - exact).norm() < 0.05 * exact.norm()


def test_the_gradient_through_the_reference_is_about_as_near_the_exact_one_as_in_full():
    logits = regions(20).requires_grad_()

    def through_reference(**options):
        gradients = []
        for is_tracked in (True, False):
            crf = DenseCRF(20, iterations=2, reference_gradient=is_tracked, **options)
            gradients += torch.autograd.grad(crf(logits).softmax(1).square().sum(), logits)
        return (gradients[0] - gradients[1]).flatten()

    exact = through_reference(backend="exact")
    six, full = (torch.cosine_similarity(through_reference(full_posterior=on), exact, dim=0) for on in (False, True))
    assert six > max(0.85, full - 0.05)


def test_a_new_model_keeps_six_dimensions_and_one_that_does_not_say_keeps_all(tmp_path):
    labels = np.arange(12, dtype=np.uint8).repeat(48).reshape(24, 24)
    pairs = [(labels[None] + np.random.default_rng(seed).normal(0, 0.3, (1, 24, 24)), labels) for seed in range(3)]
    densefield.fit(pairs, steps=2, filters=4, device="cpu").save(tmp_path)
    new = densefield.load(tmp_path, device="cpu").crf
    stored = json.loads((tmp_path / "model.json").read_bytes())
    del stored["crf"]["full_posterior"]
    (tmp_path / "model.json").write_text(json.dumps(stored | {"format_version": 2}))
    old = densefield.load(tmp_path, device="cpu").crf
    assert (new.full_posterior, old.full_posterior) == (False, True)
    assert not torch.allclose(new(regions(12)), old(regions(12)), atol=1e-3)
