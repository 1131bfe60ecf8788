"""The layer computes the model that the docs state, and its true gradients."""

import numpy as np
import pytest
import torch
from filtering.inputs import BACKENDS, NORMALIZATIONS, random
from scipy.spatial.distance import cdist
from scipy.special import softmax

from densefield import DenseCRF, Kernel


def with_learned_values(crf):
    """Unequal weights and an asymmetric compatibility, so that a transposed product shows."""
    with torch.no_grad():
        crf.weights += 0.2 * crf.weights * random(*crf.weights.shape, seed=7)
        crf.compatibility += 0.3 * random(*crf.compatibility.shape, seed=8)
    return crf


def by_the_formula(logits, reference, crf, spacing, position_sigma, feature_sigma, smoothness_sigma):
    """z = u + M·(w₁ ⊙ K₁(Q) + w₂ ⊙ K₂(Q)) with dense matrices, sharing no code with the layer."""
    classes, *shape = logits.shape
    unary = logits.double().numpy().reshape(classes, -1)
    position = np.indices(shape).reshape(len(shape), -1).T * spacing
    spaces = [position / smoothness_sigma]
    if reference is not None:
        values = reference.double().numpy().reshape(len(reference), -1).T
        spaces.insert(0, np.hstack([position / position_sigma, values / feature_sigma]))
    matrices = []
    for points in spaces:
        kernel = np.exp(-0.5 * cdist(points, points, "sqeuclidean"))
        n = kernel.sum(1, keepdims=True)
        matrices.append(kernel / {"mean": n, "symmetric": np.sqrt(n * n.T), "none": 1}[crf.normalize])
    weights, compatibility = (
        crf.weights.detach().double().numpy(),
        crf.compatibility.detach().double().numpy(),
    )
    z = unary
    for _ in range(crf.iterations):
        q = softmax(z, axis=0)
        z = unary + compatibility @ sum(w[:, None] * (q @ k.T) for w, k in zip(weights, matrices, strict=True))
    return z.reshape(logits.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@pytest.mark.parametrize("reference", ["posterior", "image", "features", None])
@pytest.mark.parametrize(("shape", "spacing"), [((9, 8), (0.7, 1.3)), ((4, 6, 5), (3.0, 0.9, 1.1))])
def test_the_exact_layer_equals_the_formula(shape, spacing, reference, normalize, dtype):
    logits, image = 2 * random(2, 3, *shape, dtype=dtype), random(2, 3, *shape, seed=1, dtype=dtype)
    sigmas = {
        "position_sigma": (2.0, 2.5, 3.0)[: len(shape)],
        "feature_sigma": (0.3, 0.5, 0.9),
        "smoothness_sigma": 1.2,
    }
    weight = 0.2 if normalize == "none" else 1.5
    crf = DenseCRF(
        3, reference=reference, appearance_weight=weight, smoothness_weight=weight / 2, normalize=normalize,
        backend="exact", **sigmas,
    )  # fmt: skip
    found = with_learned_values(crf)(logits, image, features=-2 * image, spacing=spacing).detach()
    for item in range(2):
        maps = {
            "posterior": logits[item].softmax(0),
            "image": image[item],
            "features": -2 * image[item],
            None: None,
        }
        expected = by_the_formula(logits[item], maps[reference], crf, spacing, **sigmas)
        np.testing.assert_allclose(found[item], expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 1e-11)


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@pytest.mark.parametrize("learned", [False, True])
def test_numba_equals_torch_in_output_and_gradients(normalize, learned):
    logits, cotangent = 2 * random(2, 3, 5, 21, 23), random(2, 3, 5, 21, 23, seed=1)
    image, mask = random(2, 1, 5, 21, 23, seed=2), random(2, 5, 21, 23, seed=3) > -1
    weight = 0.02 if normalize == "none" else 1.0
    results = []
    for backend in ("numba", "torch"):
        crf = DenseCRF(
            3, reference="image", appearance_weight=weight, smoothness_weight=weight, normalize=normalize,
            backend=backend,
        )  # fmt: skip
        output = (with_learned_values(crf) if learned else crf)(logits.requires_grad_(), image, mask=mask)
        results.append([output, *torch.autograd.grad(output, [logits, *crf.parameters()], cotangent)])
    for fast, twin in zip(*results, strict=True):
        torch.testing.assert_close(fast, twin, rtol=1e-4, atol=1e-5 * twin.abs().max().item())


def test_the_default_layer_is_close_to_the_exact_one():
    logits = torch.nn.functional.interpolate(2 * random(1, 3, 8, 8), size=(48, 48), mode="bicubic")
    change, exact = (DenseCRF(3, backend=backend)(logits) - logits for backend in (None, "exact"))
    assert (change - exact).norm() / exact.norm() < 0.03


def gradcheck_in_everything(crf, **inputs):
    names = [name for name, _ in crf.named_parameters()]

    def run(logits, *parameters):
        return torch.func.functional_call(crf, dict(zip(names, parameters, strict=True)), logits, inputs)

    logits = random(2, 2, 4, 5, dtype=torch.float64).requires_grad_()
    return torch.autograd.gradcheck(run, (logits, *crf.double().parameters()))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_gradcheck_passes_in_the_logits_and_weights(backend, normalize):
    crf = DenseCRF(2, reference="image", feature_sigma=1.0, iterations=2, normalize=normalize, backend=backend)
    image, mask = random(2, 1, 4, 5, seed=1, dtype=torch.float64), random(2, 4, 5, seed=2) > -1
    assert gradcheck_in_everything(with_learned_values(crf), image=image, mask=mask)


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_gradcheck_passes_in_learned_sigmas_on_the_exact_back_end(normalize):
    crf = DenseCRF(
        2, reference="image", position_sigma=(2, 3), feature_sigma=1, iterations=2, normalize=normalize,
        learn_sigmas=True, backend="exact",
    )  # fmt: skip
    assert sum(factor.numel() for factor in crf.log_sigma_factors.values()) == 4
    assert gradcheck_in_everything(crf, image=random(2, 1, 4, 5, seed=1, dtype=torch.float64))


def test_sigma_gradients_on_the_lattice_are_near_the_exact_ones():
    logits = torch.nn.functional.interpolate(2 * random(1, 3, 8, 8), size=(40, 40), mode="bicubic")
    gradients = []
    for backend in ("numba", "exact"):
        crf = DenseCRF(3, learn_sigmas=True, backend=backend)
        torch.nn.functional.cross_entropy(crf(logits), logits.argmax(1)).backward()
        gradients.append(torch.cat([factor.grad for factor in crf.log_sigma_factors.values()]))
    torch.testing.assert_close(*gradients, rtol=0.3, atol=0)


def test_no_gradient_flows_through_the_posterior_reference():
    logits = random(1, 3, 6, 7, dtype=torch.float64).requires_grad_()
    as_posterior = DenseCRF(3, backend="exact")(logits)
    as_constant = DenseCRF(3, reference="features", backend="exact")(logits, features=logits.detach().softmax(1))
    torch.testing.assert_close(*(torch.autograd.grad(z.square().sum(), logits) for z in (as_posterior, as_constant)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_equals_its_items_one_by_one(backend):
    crf, logits = DenseCRF(3, backend=backend), 2 * random(3, 3, 5, 9, 8)
    torch.testing.assert_close(crf(logits), torch.cat([crf(item[None]) for item in logits]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_masked_padding_changes_nothing_and_keeps_its_logits(backend, normalize):
    crf = DenseCRF(3, appearance_weight=0.2, smoothness_weight=0.2, normalize=normalize, backend=backend)
    padded = 2 * random(2, 3, 16, 17)
    mask = torch.zeros(2, 16, 17, dtype=torch.bool)
    mask[0, 3:12, 2:13] = True  # and the second item is all padding
    refined = crf(padded, mask=mask)
    torch.testing.assert_close(refined[:1, :, 3:12, 2:13], crf(padded[:1, :, 3:12, 2:13], origin=(3, 2)))
    assert torch.equal(refined.movedim(1, -1)[~mask], padded.movedim(1, -1)[~mask])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_of_nothing_returns_the_logits(backend):
    logits = random(1, 2, 5, 6)
    assert torch.equal(DenseCRF(2, backend=backend)(logits, mask=torch.zeros(1, 1, 5, 6)), logits)


def test_sigmas_are_in_the_units_of_the_spacing():
    logits = 2 * random(1, 3, 5, 9, 8)
    in_millimetres = DenseCRF(3, position_sigma=4, smoothness_sigma=2)(logits, spacing=(4, 0.5, 1))
    torch.testing.assert_close(
        in_millimetres, DenseCRF(3, position_sigma=(1, 8, 4), smoothness_sigma=(0.5, 4, 2))(logits)
    )


def test_a_sigmoid_channel_is_the_difference_of_two_classes():
    logit = 2 * random(2, 1, 12, 11)
    two = DenseCRF(2)(torch.cat([torch.zeros_like(logit), logit], dim=1))
    torch.testing.assert_close(DenseCRF(1)(logit), two[:, 1:] - two[:, :1])


def test_a_list_of_kernels_stands_in_for_the_six_options():
    logits, image = random(1, 3, 9, 8), random(1, 1, 9, 8, seed=1)
    half = Kernel(reference="image", weight=1.0, position_sigma=2, feature_sigma=0.5)
    listed = DenseCRF(3, kernels=[half, Kernel(weight=(1, 2, 3)), half])
    plain = DenseCRF(
        3,
        reference="image",
        appearance_weight=2,
        position_sigma=2,
        feature_sigma=0.5,
        smoothness_weight=(1, 2, 3),
    )
    torch.testing.assert_close(listed(logits, image), plain(logits, image))


def test_an_intensity_crf_removes_speckle_and_keeps_the_edge():
    truth = (torch.arange(40) >= 17).expand(1, 1, 40, 40).float()
    noisy = 0.5 * (2 * truth - 1) + random(1, 1, 40, 40)
    refined = DenseCRF(1, reference="image", appearance_weight=4)(noisy, truth)
    assert ((noisy > 0) != truth).float().mean() > 0.25
    assert ((refined > 0) != truth).float().mean() < 0.005
