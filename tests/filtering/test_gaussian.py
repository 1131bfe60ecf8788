"""The rungs: a Gaussian by hand, the exact back end, the torch lattice, the Numba lattice."""

import math

import numpy as np
import pytest
import torch
from filtering.inputs import BACKENDS, NORMALIZATIONS, random
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter as blur

from densefield import gaussian_filter, read_image

LATTICES = ["torch", "numba"]


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def bilateral_features(image, position_sigma, feature_sigma):
    position = np.indices(image.shape[1:]) / position_sigma
    return torch.tensor(np.concatenate([position, image / feature_sigma]), dtype=torch.float32)[None]


def smooth_probabilities(shape):
    noise = blur(np.random.default_rng(0).standard_normal((3, *shape)), (0, *[2] * len(shape)))
    return torch.tensor(2 * noise / noise.std(), dtype=torch.float32).softmax(0)[None]


def test_the_exact_filter_matches_values_worked_by_hand():
    values, features = torch.tensor([[[1.0, 3.0]]]), torch.tensor([[[0.0, 1.0]]])
    k = math.exp(-0.5)
    plain = torch.tensor([[[1 + 3 * k, k + 3]]])
    for normalize, expected in (("none", plain), ("mean", plain / (1 + k)), ("symmetric", plain / (1 + k))):
        torch.testing.assert_close(gaussian_filter(values, features, normalize=normalize, backend="exact"), expected)


@pytest.mark.parametrize("backend", LATTICES)
@pytest.mark.parametrize("shape", [(60, 70), (12, 20, 18)])
def test_the_lattice_is_within_three_percent_of_the_exact_filter(backend, shape):
    image = smooth_probabilities(shape)[0, :1].numpy()
    values, features = smooth_probabilities(shape).flip(2), bilateral_features(image, 3, 0.3)
    exact = gaussian_filter(values, features, backend="exact")
    assert relative_error(gaussian_filter(values, features, backend=backend), exact) < 0.03
    assert relative_error(values, exact) > 0.3, "the filter must do enough for the bound to mean something"


@pytest.mark.parametrize(
    ("file", "crop", "position_sigma", "feature_sigma"),
    [
        ("arteries/ct.nii.gz", np.s_[:, 44:68, 40:68, 46:74], 4.09, 30),
        ("lesions/101228/FLAIR.nii.gz", np.s_[:, 8:14, 70:126, 60:116], 4.46, None),
        ("hippocampus/imagesTs/hippocampus_003.nii.gz", np.s_[:, 4:28, 10:40, 4:30], 3, None),
    ],
)
def test_the_lattice_is_within_three_percent_on_real_images(real_data, file, crop, position_sigma, feature_sigma):
    whole = read_image(real_data / file).data.astype(float)
    features = bilateral_features(whole[crop], position_sigma, feature_sigma or 0.5 * whole.std())
    values = smooth_probabilities(features.shape[2:])
    error = relative_error(gaussian_filter(values, features), gaussian_filter(values, features, backend="exact"))
    assert error < 0.03


@given(
    batch=st.integers(1, 3),
    channels=st.sampled_from([1, 2, 3, 4]),
    dimensions=st.sampled_from([1, 3]),
    shape=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    spread=st.sampled_from([0.0, 0.5, 3.0, 100.0]),
    normalize=st.sampled_from(NORMALIZATIONS),
)
def test_numba_equals_its_torch_twin(batch, channels, dimensions, shape, spread, normalize):
    values, features = random(batch, channels, *shape), spread * random(batch, dimensions, *shape, seed=1)
    fast, twin = (gaussian_filter(values, features, normalize=normalize, backend=name) for name in ("numba", "torch"))
    torch.testing.assert_close(fast, twin, rtol=1e-4, atol=1e-5 * twin.abs().max().item())


@pytest.mark.parametrize("channels", [7, 16, 21, 40])
def test_numba_equals_its_twin_at_every_vector_width(channels):
    values, features = random(2, channels, 101), random(2, 3, 101, seed=1)
    torch.testing.assert_close(gaussian_filter(values, features), gaussian_filter(values, features, backend="torch"))


def test_the_twins_agree_on_points_that_lie_between_simplices():
    features = bilateral_features(random(1, 7, 20, 30).numpy(), 3, 1)
    values = random(1, 2, 7, 20, 30, seed=1)
    torch.testing.assert_close(gaussian_filter(values, features), gaussian_filter(values, features, backend="torch"))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_threads_gives_the_twins_result_and_the_same_bits_each_time(threads, thread_count):
    values, features = random(3, 2, 30_001), 8 * random(3, 3, 30_001, seed=1)
    twin = gaussian_filter(values, features, backend="torch")
    thread_count(threads)
    first = gaussian_filter(values, features)
    torch.testing.assert_close(first, twin)
    assert torch.equal(first, gaussian_filter(values, features))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_the_backward_pass_is_the_adjoint(backend, normalize):
    values, cotangent = (random(2, 2, 15, 13, seed=seed, dtype=torch.float64) for seed in (0, 1))
    features = 2 * random(2, 3, 15, 13, seed=2, dtype=torch.float64)
    forward = (
        gaussian_filter(values.requires_grad_(), features, normalize=normalize, backend=backend) * cotangent
    ).sum()
    (pulled_back,) = torch.autograd.grad(forward, values)
    assert forward.item() == pytest.approx((values * pulled_back).sum().item(), rel=1e-12)


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_the_exact_filter_passes_gradcheck_in_values_and_features(normalize):
    inputs = [random(2, 2, 7, seed=seed, dtype=torch.float64).requires_grad_() for seed in (0, 1)]
    assert torch.autograd.gradcheck(lambda *x: gaussian_filter(*x, normalize=normalize, backend="exact"), inputs)


@pytest.mark.parametrize("backend", LATTICES)
def test_the_lattices_feature_gradient_points_the_way_of_the_exact_one(backend):
    values = smooth_probabilities((40, 40))
    features = bilateral_features(values[0, :1].flip(1).numpy(), 3, 0.3).requires_grad_()
    found, exact = (
        torch.autograd.grad((gaussian_filter(values, features, backend=name) * values).sum(), features)[0]
        for name in (backend, "exact")
    )
    assert relative_error(found, exact) < 0.3


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_feature_that_only_separates_far_clusters_gets_no_gradient(backend):
    features = random(1, 3, 400)
    features[0, 2] = 7000.0 * (features[0, 2] > 0)
    gaussian_filter(random(1, 2, 400, seed=1), features.requires_grad_(), backend=backend).square().sum().backward()
    assert features.grad[0, 2].abs().max() < 1e-6 * features.grad.abs().max()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_equals_its_items_one_by_one(backend):
    values = random(3, 2, 9, 11)
    features = random(3, 3, 9, 11, seed=1) * torch.tensor([1.0, 30.0, 0.2]).view(3, 1, 1, 1)
    items = [gaussian_filter(v[None], f[None], backend=backend) for v, f in zip(values, features, strict=True)]
    torch.testing.assert_close(gaussian_filter(values, features, backend=backend), torch.cat(items))


@pytest.mark.parametrize("backend", LATTICES)
@pytest.mark.parametrize(("dimensions", "scale"), [(3, 2.0**16), (3, 1e7), (3, 1e30), (30, 1e3)])
def test_far_apart_clusters_never_share_a_key(backend, dimensions, scale):
    centres = torch.randint(-50, 50, (dimensions, 200), generator=torch.Generator().manual_seed(0))
    features = (centres * scale).repeat_interleave(3, dim=1)[None]
    values = random(1, 2, 600)
    exact = gaussian_filter(values, features, backend="exact")
    torch.testing.assert_close(gaussian_filter(values, features, backend=backend), exact)


@pytest.mark.parametrize("backend", LATTICES)
@pytest.mark.parametrize("outlier", [1e8, 1e20])
def test_neighbours_still_mix_when_an_outlier_widens_the_keys(backend, outlier):
    values = smooth_probabilities((30, 30)).flatten(2)
    features = bilateral_features(np.zeros((1, 30, 30)), 2, 1).flatten(2)
    features[0, :, 0] = outlier
    exact = gaussian_filter(values, features, backend="exact")
    assert relative_error(gaussian_filter(values, features, backend=backend), exact) < 0.03


@pytest.mark.parametrize("backend", LATTICES)
def test_millions_of_points_on_one_vertex_keep_their_mean(backend):
    values = torch.full((1, 1, 2_000_000), 0.3)
    found = gaussian_filter(values, torch.full_like(values, 0.4), backend=backend)
    assert (found - 0.3).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.full((1, 2, 5), torch.nan)}, "values holds NaN"),
        ({"features": torch.full((1, 3, 5), torch.inf)}, "features holds NaN or infinite"),
        ({"features": torch.zeros(1, 5, 3)}, r"expected \(1, channels, 5\)"),
        ({"values": torch.zeros(2, 5)}, r"expected \(batch, channels"),
        ({"values": torch.zeros(1, 2, 5, dtype=torch.int64)}, "floating-point"),
        ({"normalize": "sum"}, "choose one of 'mean'"),
        ({"backend": "cuda"}, "choose one of 'numba'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        gaussian_filter(**{"values": torch.zeros(1, 2, 5), "features": torch.zeros(1, 3, 5)} | change)


def test_the_exact_back_end_refuses_an_image_that_would_take_hours():
    large = torch.zeros(1, 1, 1000, 1000)
    with pytest.raises(ValueError, match="at most 262,144"):
        gaussian_filter(large, large, backend="exact")
