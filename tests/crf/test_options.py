"""Potts, full weights, several kernels, and gradients into the reference."""

from functools import partial

import numpy as np
import pytest
import torch
from filtering.inputs import NORMALIZATIONS
from filtering.inputs import random as seeded_random
from torch.nn.functional import cosine_similarity, cross_entropy, interpolate

from densefield import DenseCRF, Kernel

KERNELS = [
    Kernel(reference="posterior", position_sigma=(2, 3), feature_sigma=(0.3, 0.5, 0.4), weight=0.3),
    Kernel(reference="image", position_sigma=2.5, feature_sigma=(0.8, 1.5), weight=(0.1, 0.2, 0.3)),
    Kernel(reference="features", position_sigma=(3, 1.5), feature_sigma=1.2, weight=0.2),
    Kernel(position_sigma=(0.8, 1.4), weight=0.4),
]

random = partial(seeded_random, dtype=torch.float64)


def smooth(channels, seed):
    return interpolate(random(1, channels, 8, 8, seed=seed), size=(40, 40), mode="bicubic").float()


def perturbed(crf):
    with torch.no_grad():
        for seed, parameter in enumerate(crf.parameters()):
            parameter += 0.2 * random(*parameter.shape, seed=seed)
    return crf


@pytest.mark.parametrize("compatibility", ["learned", "potts"])
@pytest.mark.parametrize("weights", ["diagonal", "full"])
def test_several_kernels_with_learned_sigmas_equal_the_formula(weights, compatibility):
    options = {"weights": weights, "compatibility": compatibility, "learn_sigmas": True, "backend": "exact"}
    crf = perturbed(DenseCRF(3, kernels=KERNELS, **options).double())
    logits, image, features = 2 * random(1, 3, 6, 7), random(1, 2, 6, 7, seed=1), random(1, 4, 6, 7, seed=2)
    maps = {"posterior": logits.softmax(1), "image": image, "features": features}
    matrices = []
    for kernel, sigmas in zip(KERNELS, crf.sigmas(), strict=True):
        points = torch.tensor(np.indices((6, 7)).reshape(2, -1).T * (1.5, 0.7)) / sigmas["position_sigma"]
        if kernel.reference:
            points = torch.hstack([points, maps[kernel.reference][0].flatten(1).T / sigmas["feature_sigma"]])
        matrices.append((-0.5 * (points[:, None] - points).square().sum(2)).softmax(1))
    z = unary = logits[0].flatten(1)
    full = crf.weights if weights == "full" else crf.weights.diag_embed()
    for _ in range(5):
        z = unary + crf.compatibility @ sum(w @ z.softmax(0) @ k.T for w, k in zip(full, matrices, strict=True))
    torch.testing.assert_close(crf(logits, image, features=features, spacing=(1.5, 0.7)), z.view_as(logits))


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize(
    "options", [{"weights": "full"}, {"compatibility": "potts"}, {"reference_gradient": True}, {"learn_sigmas": True}]
)
def test_every_option_starts_as_the_default_layer(options, classes):
    logits = smooth(classes, 0)
    torch.testing.assert_close(DenseCRF(classes, **options)(logits), DenseCRF(classes)(logits))


def test_potts_is_saved_but_not_trained():
    crf = DenseCRF(3, compatibility="potts", weights="full")
    assert {name: value.shape for name, value in crf.named_parameters()} == {"weights": (2, 3, 3)}
    assert torch.equal(crf.state_dict()["compatibility"], torch.eye(3))


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@pytest.mark.parametrize("weights", ["diagonal", "full"])
def test_gradcheck_passes_in_every_reference_and_parameter(weights, normalize):
    crf = DenseCRF(
        3, kernels=KERNELS, iterations=2, normalize=normalize, weights=weights, reference_gradient=True,
        learn_sigmas=True, backend="exact",
    )  # fmt: skip
    names, parameters = zip(*perturbed(crf.double()).named_parameters(), strict=True)
    mask = random(2, 3, 3, seed=3) > -1

    def run(logits, image, features, *values):
        inputs = {"image": image, "features": features, "mask": mask}
        return torch.func.functional_call(crf, dict(zip(names, values, strict=True)), logits, inputs)

    fields = [random(2, channels, 3, 3, seed=channels).requires_grad_() for channels in (3, 2, 1)]
    assert torch.autograd.gradcheck(run, (*fields, *parameters))


def test_numba_equals_torch_with_every_option_on():
    results = []
    for backend in ("numba", "torch"):
        crf = DenseCRF(3, kernels=KERNELS, weights="full", reference_gradient=True, learn_sigmas=True, backend=backend)
        logits, image, features = (smooth(channels, channels).requires_grad_() for channels in (3, 2, 1))
        output = perturbed(crf)(logits, image, features=features, mask=smooth(1, 4) > -1)
        results.append(
            [output, *torch.autograd.grad(output, [logits, image, features, *crf.parameters()], smooth(3, 5))]
        )
    for fast, twin in zip(*results, strict=True):
        torch.testing.assert_close(fast, twin, rtol=1e-3, atol=1e-3 * twin.abs().max().item())


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@pytest.mark.parametrize("reference", ["posterior", "image", "features"])
def test_the_lattices_reference_gradient_is_near_the_exact_one(reference, normalize, backend):
    mask, labels = smooth(1, 2) > -1, (smooth(3, 0) + 0.5 * smooth(3, 3)).argmax(1)

    def gradient(backend, reference_gradient):
        crf = DenseCRF(
            3, reference=reference, appearance_weight=0.05 if normalize == "none" else 1, smoothness_weight=0.1,
            feature_sigma=0.5, normalize=normalize, reference_gradient=reference_gradient, backend=backend,
        )  # fmt: skip
        logits, field = smooth(3, 0).requires_grad_(), smooth(2, 1).requires_grad_()
        loss = cross_entropy(crf(logits, field, features=field, mask=mask), labels)
        return torch.autograd.grad(loss, logits if reference == "posterior" else field, materialize_grads=True)[0]

    # The logits get a far larger gradient as the unary term, which would hide the reference's share.
    found, exact = (gradient(name, True) - gradient(name, False) for name in (backend, "exact"))
    cosine, norm = cosine_similarity(found.flatten(), exact.flatten(), dim=0, eps=0), found.norm() / exact.norm()
    # Without a normaliser, nothing cancels the mass that a sparse lattice loses.
    least_cosine, least_norm = (0.85, 0.25) if normalize == "none" else (0.95, 0.9)
    assert cosine > least_cosine
    assert least_norm < norm < 1.1
    assert found.masked_select(~mask).abs().max() < 1e-9
