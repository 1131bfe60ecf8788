"""The helpers give pydensecrf's arrays, and refuse what it would turn into nonsense."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydensecrf import utils as original

from densefield.pydensecrf import utils

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4)
sigmas = st.lists(st.integers(1, 80) | st.floats(0.01, 100), min_size=4, max_size=4)


def assert_same(name, *arguments, tolerance=0.0):
    found, expected = (getattr(module, name)(*arguments) for module in (utils, original))
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)
    assert found.flags.c_contiguous


def test_names_and_defaults_are_the_same():
    functions = [
        pair for pair in inspect.getmembers(original, inspect.isfunction) if pair[1].__module__ == original.__name__
    ]
    public = [(name, function) for name, function in functions if not name.startswith("_")]
    assert len(public) == 6
    for name, function in public:
        found, expected = (inspect.signature(one).parameters.values() for one in (getattr(utils, name), function))
        assert [(one.name, one.default) for one in found] == [(one.name, one.default) for one in expected]


@given(
    shape=shapes,
    dtype=st.sampled_from([np.float32, np.float64]),
    scale=st.sampled_from([None, 0.3, 1]),
    clip=st.sampled_from([None, 1e-5, 0.01]),
)
def test_unary_from_softmax(shape, dtype, scale, clip):
    probabilities = np.moveaxis(np.random.default_rng(0).dirichlet([0.3] * 4, shape).astype(dtype), -1, 0)
    assert_same("unary_from_softmax", probabilities, scale, clip, tolerance=1e-6)
    assert_same("softmax_to_unary", probabilities, scale or 1, tolerance=1e-6)


@given(shape=shapes, count=st.integers(2, 5), certainty=st.floats(0.01, 0.99), zero_unsure=st.booleans())
def test_unary_from_labels(shape, count, certainty, zero_unsure):
    labels = np.random.default_rng(0).integers(0, count + zero_unsure, shape)
    assert_same("unary_from_labels", labels, count, certainty, zero_unsure, tolerance=1e-6)
    assert_same("compute_unary", labels, count, certainty, tolerance=1e-6)


@given(shape=shapes, sigmas=sigmas)
def test_gaussian_features_to_the_last_bit(shape, sigmas):
    assert_same("create_pairwise_gaussian", sigmas[: len(shape)], shape)


@given(
    shape=st.lists(st.integers(1, 4), min_size=2, max_size=4),
    sigmas=sigmas,
    chdim=st.sampled_from([-2, -1, 0, 1]),
    dtype=st.sampled_from([np.uint8, np.uint16, np.float64]),
    one_sigma=st.booleans(),
)
def test_bilateral_features_to_the_last_bit(shape, sigmas, chdim, dtype, one_sigma):
    image = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    axes, channels = (len(shape), 1) if chdim == -1 else (len(shape) - 1, shape[chdim])
    assert_same("create_pairwise_bilateral", sigmas[:axes], 7 if one_sigma else sigmas[-channels:], image, chdim)


def test_channels_without_a_sigma_stay_unscaled_with_a_warning():
    with pytest.warns(UserWarning, match="too few sigmas"):
        assert_same("create_pairwise_bilateral", (2, 2), (0.5,), np.arange(60).reshape(4, 5, 3), 2)


@pytest.mark.parametrize("dtype", [np.uint8, bool, float])
def test_labels_of_any_dtype(dtype):
    labels = np.array([[0, 1], [1, 0]])
    np.testing.assert_allclose(
        utils.unary_from_labels(labels.astype(dtype), 2, 0.7), original.unary_from_labels(labels, 2, 0.7), rtol=1e-6
    )


def test_one_class_of_labels():
    np.testing.assert_allclose(utils.unary_from_labels([0, 1], 1, 0.5), [[0, np.log(2)]], rtol=1e-6)


def test_summed_probabilities_are_clipped_with_a_warning():
    with pytest.warns(UserWarning, match="clipped, as in pydensecrf"):
        assert_same("unary_from_softmax", np.array([[1.8, 0.7], [0.2, 1.3]]), tolerance=1e-6)


def test_an_infinite_sigma_switches_its_feature_off():
    assert_same("create_pairwise_gaussian", (np.inf, 2), (3, 4))


def test_zeros_and_the_overshoot_of_resizing_are_clipped():
    assert_same("unary_from_softmax", np.array([[0, -0.1, 0], [1, 1.1, 0]]), tolerance=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("unary_from_softmax", ([[0.5, np.nan]],), "NaN or infinite"),
        ("unary_from_softmax", ([[np.inf, 0.5]],), "NaN or infinite"),
        ("unary_from_softmax", ([[200], [55]],), "from 55 to 200; expected probabilities"),
        ("unary_from_softmax", ([[-3.0], [-1.0]],), "softmax of logits"),
        ("unary_from_softmax", ([[1e-7], [3e-7]],), "by their sum"),
        ("unary_from_softmax", ([[-0.1], [1.0]], None, None), "expected probabilities"),
        ("unary_from_softmax", ([[0.5]], 0), "scale is 0"),
        ("unary_from_softmax", ([[0.5]], None, 1), "clip is 1"),
        ("unary_from_labels", ([0, 255], 2, 0.7), "from 0 to 255; expected whole numbers from 0 to 2"),
        ("unary_from_labels", ([0, 2], 2, 0.7, False), "from 0 to 1"),
        ("unary_from_labels", ([-1, 1], 2, 0.7), "from -1 to 1"),
        ("unary_from_labels", ([0.5, 1], 2, 0.7), "whole numbers"),
        ("unary_from_labels", ([np.nan, 1], 2, 0.7), "whole numbers"),
        ("unary_from_labels", ([0, 1], 2, 1), "gt_prob is 1"),
        ("create_pairwise_gaussian", ((1, 1), (4, 4, 4)), "too few sigmas"),
        ("create_pairwise_gaussian", ((1, 0), (4, 4)), "above zero"),
        ("create_pairwise_bilateral", ((1, 1), (1, 1), np.ones((4, 4))), "too many sigmas"),
        ("create_pairwise_bilateral", ((1, 1), 1, np.ones((4, 4)), 2), "chdim is 2"),
        ("create_pairwise_bilateral", ((1, 1), 1, np.full((4, 4), np.nan)), "img holds NaN"),
    ],
)
def test_mistakes_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(utils, name)(*arguments)
