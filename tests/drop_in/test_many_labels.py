"""With many labels the drop-in streams groups of them, and leaves out unlikely ones. It still gives pydensecrf's Q."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydensecrf import densecrf as original
from scipy.ndimage import gaussian_filter, zoom
from scipy.special import softmax

from densefield.engine import potts
from densefield.pydensecrf import densecrf, utils


def scene(height, width, labels, lead, seed=0):
    """A noisy picture of up to four regions, and a coarse network's probabilities, in which a region's label leads."""
    generator = np.random.default_rng(seed)
    regions = gaussian_filter(generator.normal(size=(min(labels, 4), height, width)), (0, 12, 12)).argmax(0)
    image = generator.uniform(60, 200, (4, 3))[regions] + generator.normal(0, 5, (height, width, 3))
    coarse = lead * (regions[::4, ::4] == np.arange(labels)[:, None, None])
    coarse = coarse + generator.normal(size=coarse.shape)
    logits = zoom(coarse, (1, 4, 4), order=1)[:, :height, :width]
    return image.astype(np.uint8), softmax(logits[generator.permutation(labels)], axis=0)


def infer(module, image, probabilities, sigmas=(1, 67, 3), weights=(3, 4), normalization=3, steps=10):
    labels, height, width = probabilities.shape
    crf = module.DenseCRF2D(width, height, labels)
    crf.setUnaryEnergy(utils.unary_from_softmax(probabilities))
    crf.addPairwiseGaussian(sxy=sigmas[0], compat=weights[0], normalization=normalization)
    crf.addPairwiseBilateral(sigmas[1], sigmas[2], image, compat=weights[1], normalization=normalization)
    return np.asarray(crf.inference(steps))


@pytest.fixture
def filtered(monkeypatch):
    """How many labels each iteration filters."""
    counts, add_to = [], potts._Messages.add_to
    infer(densecrf, *scene(4, 4, 2, 1))  # the first call also loads the loops, on a problem of its own
    monkeypatch.setattr(
        potts._Messages, "add_to", lambda self, chosen: counts.append(len(chosen)) or add_to(self, chosen)
    )
    return counts


@settings(max_examples=30)
@given(
    height=st.integers(1, 150),
    quads=st.integers(1, 30),
    labels=st.sampled_from([10, 17, 18, 21, 33, 39]),
    sigmas=st.tuples(*[st.sampled_from([0.3, 1, 3, 67])] * 2, st.sampled_from([1, 3, 13])),
    normalization=st.integers(1, 3),
    by_label=st.booleans(),
)
@example(height=300, quads=40, labels=21, sigmas=(1, 4, 3), normalization=3, by_label=False)  # both rings wrap round
@example(height=40, quads=10, labels=10, sigmas=(1, 67, 0.01), normalization=3, by_label=True)  # hashed vertices
def test_any_lattices_give_pydensecrfs_result(height, quads, labels, sigmas, normalization, by_label):
    weights = (3, np.linspace(-4, 2, labels, dtype=np.float32) if by_label else 4)
    inputs = *scene(height, 4 * quads, labels, lead=2), sigmas, weights, normalization, 3
    np.testing.assert_allclose(infer(densecrf, *inputs), infer(original, *inputs), rtol=0, atol=2e-4)


@pytest.mark.parametrize("weights", [(3, 4), (3, 10)])
def test_unlikely_labels_are_left_out_within_the_bound(weights, filtered):
    inputs = scene(120, 160, 60, lead=12)
    errors = np.abs(infer(densecrf, *inputs, weights=weights) - infer(original, *inputs, weights=weights)).max(0)
    assert filtered[-1] < 10
    assert np.quantile(errors, 0.999) < 1e-3


@pytest.mark.parametrize(("labels", "side"), [(81, 6), (81, 9), (150, 12)])
@pytest.mark.parametrize("seed", range(3))
def test_a_small_object_that_could_be_anything_stays_within_the_bound(labels, side, seed):
    image = np.full((128, 160, 3), 60, np.uint8)
    logits = np.zeros((labels, 128, 160))
    logits[0] = 12
    image[50 : 50 + side, 70 : 70 + side] = 200
    logits[:, 50 : 50 + side, 70 : 70 + side] = np.random.default_rng(seed).normal(0, 0.5, (labels, 1, 1))
    inputs = image, softmax(logits, axis=0), (3, 80, 13), (3, 10), densecrf.NORMALIZE_SYMMETRIC, 5
    errors = np.abs(infer(densecrf, *inputs) - infer(original, *inputs)).max(0)
    assert np.quantile(errors, 0.999) < 1e-3


def test_labels_that_are_unlikely_but_everywhere_are_kept(filtered):
    inputs = scene(40, 60, 150, lead=0)
    inputs[1][:] = softmax(0.2 * np.log(inputs[1]), axis=0)
    assert inputs[1].max() < 0.03
    np.testing.assert_allclose(infer(densecrf, *inputs), infer(original, *inputs), rtol=0, atol=1e-5)
    assert filtered == [150] * 10


def test_one_likely_point_keeps_its_label_and_any_unnormalised_kernel_keeps_all(filtered):
    image, probabilities = scene(60, 80, 30, lead=0)
    probabilities[:] = 1e-5
    probabilities[0] = 1
    probabilities[1, 30, 40] = 0.04
    infer(densecrf, image, probabilities, weights=(0.1, 0.1), steps=1)
    infer(densecrf, image, probabilities, normalization=densecrf.NO_NORMALIZATION, steps=1)
    assert filtered == [2, 30]


def test_a_label_that_is_ruled_out_stays_so_and_weights_of_zero_change_nothing():
    _, probabilities = scene(50, 70, 40, lead=0)
    probabilities[3:20, :, :35] = 0
    crf = densecrf.DenseCRF2D(70, 50, 40)
    crf.setUnaryEnergy(utils.unary_from_softmax(probabilities, clip=None))
    crf.addPairwiseGaussian(1, compat=0)
    np.testing.assert_allclose(crf.inference(2), crf.inference(0), atol=1e-6)
    crf.addPairwiseGaussian(3, compat=5)
    assert not crf.inference(3).reshape(40, 50, 70)[3:20, :, :35].any()


def test_any_number_of_threads_gives_the_same_result(thread_count):
    results = []
    for count in (1, 2, 5, 40):
        thread_count(count)
        results.append(infer(densecrf, *scene(90, 120, 27, lead=2)))
    np.testing.assert_allclose(results[1:], [results[0]] * 3, rtol=0, atol=1e-4)
