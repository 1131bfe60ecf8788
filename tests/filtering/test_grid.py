import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.ndimage import correlate1d

from densefield.filtering.backends import grid_operator


@pytest.mark.parametrize("backend", ["torch", "numba"])
@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    steps=st.lists(st.sampled_from([1e-6, 0.2, 1.0, 7.0]), min_size=4, max_size=4),
)
@example(shape=[5, 150, 131], steps=[1.0, 0.3, 0.05, 1.0])  # several vectors, strips and threads
@example(shape=[9, 64], steps=[1.0] * 4)
def test_the_grid_filter_is_an_untruncated_gaussian_between_its_scales(backend, shape, steps):
    generator = np.random.default_rng(0)
    values, before, after = (generator.random((2, channels, *shape), np.float32) for channels in (3, 1, 1))
    steps = steps[: len(shape)]
    expected = (values * before).astype(float)
    for axis, (length, step) in enumerate(zip(shape, steps, strict=True), start=2):
        taps = np.exp(-0.5 * (np.arange(-length, length + 1) * step) ** 2)
        expected = correlate1d(expected, taps, axis, mode="constant")

    operator = grid_operator(tuple(shape), tuple(steps), backend, torch.device("cpu"))
    found = operator.multiply(*(torch.from_numpy(array).flatten(2) for array in (values, before, after)))
    np.testing.assert_allclose(found.view(values.shape), expected * after, atol=3e-5 * expected.max())
