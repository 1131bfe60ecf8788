"""The drop-in gives pydensecrf's Q. Point counts divide by four, as pydensecrf pads others with phantom points."""

import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from pydensecrf import densecrf as original
from pydensecrf import eigen as original_eigen

from densefield.pydensecrf import densecrf, eigen, utils

LABELS = 3
# Round sigmas put grid points exactly between simplices, where the last bit of a sum picks one.
sigmas = st.sampled_from([0.5, 1, 2, 3, 5, 13, 80]) | st.floats(0.3, 20)
terms = st.lists(
    st.fixed_dictionaries(
        {
            "sigmas": st.lists(sigmas, min_size=5, max_size=5),
            "bilateral": st.booleans(),
            "compat_axes": st.integers(0, 2),
            "weight": st.sampled_from([1, 3, 10]),
            "normalization": st.integers(0, 3),
        }
    ),
    min_size=1,
    max_size=2,
)
many = settings(max_examples=60)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def picture(*shape, seed=0):
    return (np.random.default_rng(seed).integers(0, 4, shape) * 13).astype(np.uint8)


def compatibility(term, points):
    # An unnormalised kernel sums over up to every point. With logits in the thousands, float32 alone moves
    # Q by more than the tolerance, in either library.
    weight = term["weight"] / (points if term["normalization"] == densecrf.NO_NORMALIZATION else 1)
    axes = term["compat_axes"]
    return weight * np.tanh(random(*[LABELS] * axes, seed=axes)) if axes else weight


def on_image(module, height, width, terms, seed):
    crf = module.DenseCRF2D(width, height, LABELS)
    crf.setUnaryEnergy(2 * random(LABELS, height * width, seed=seed))
    for term in terms:
        options = {"compat": compatibility(term, height * width), "normalization": term["normalization"]}
        if term["bilateral"]:
            image = picture(height, width, 3, seed=seed)
            crf.addPairwiseBilateral(sxy=term["sigmas"][:2], srgb=term["sigmas"][2:], rgbim=image, **options)
        else:
            crf.addPairwiseGaussian(sxy=term["sigmas"][:2], **options)
    return crf


def usual(module, image, energy):
    crf = module.DenseCRF2D(image.shape[1], image.shape[0], len(energy))
    crf.setUnaryEnergy(energy)
    crf.addPairwiseGaussian(sxy=3, compat=3)
    crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=image, compat=10)
    return crf


def assert_same(found, expected, tolerance=1e-3):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=0, atol=tolerance, strict=True)


@many
@given(
    height=st.integers(1, 30), quads=st.integers(1, 8), terms=terms, steps=st.integers(0, 5), seed=st.integers(0, 99)
)
def test_images(height, quads, terms, steps, seed):
    assert_same(*(on_image(module, height, 4 * quads, terms, seed).inference(steps) for module in (densecrf, original)))


@many
@given(others=st.lists(st.integers(1, 9), max_size=2), channels=st.integers(1, 2), terms=terms, seed=st.integers(0, 99))
def test_any_number_of_axes(others, channels, terms, seed):
    shape, results = (*others, 8), []
    points = math.prod(shape)
    for module in (densecrf, original):
        crf = module.DenseCRF(nvar=points, nlabels=LABELS)
        crf.setUnaryEnergy(u=2 * random(LABELS, points, seed=seed))
        for term in terms:
            in_position, image = term["sigmas"][: len(shape)], picture(channels, *shape, seed=seed)
            features = utils.create_pairwise_gaussian(in_position, shape)
            if term["bilateral"]:
                features = utils.create_pairwise_bilateral(in_position, term["sigmas"][-channels:], image, chdim=0)
            crf.addPairwiseEnergy(features, compatibility(term, points), module.FULL_KERNEL, term["normalization"])
        results.append(crf.inference(5))
    assert_same(*results)


@many
@given(terms=terms, edited=st.booleans(), seed=st.integers(0, 99))
def test_each_step_and_its_divergence(terms, edited, seed):
    ours, theirs = (on_image(module, 11, 12, terms, seed) for module in (densecrf, original))
    found, expected = ours.startInference(), theirs.startInference()
    for _ in range(3):
        assert_same(found[0], expected[0])
        if edited:  # so that it no longer sums to one
            for state in (found, expected):
                np.asarray(state[0])[:2, ::3] *= 0.25
        assert ours.klDivergence(found[0]) == pytest.approx(theirs.klDivergence(expected[0]), rel=1e-4, abs=1e-2)
        assert ours.stepInference(*found) is theirs.stepInference(*expected)
    assert_same(found[0], expected[0])


@settings(max_examples=10)
@given(offset=st.floats(-900, 900), sigma=sigmas)
@example(offset=0, sigma=3)
def test_the_lattice_is_the_same_where_float32_is_coarse(offset, sigma):
    """Sparse points far from the origin: any corner chosen differently would show."""
    features, results = (picture(3, 4000) + np.arange(4000, dtype=np.float32) // 50) / sigma + offset, []
    for module in (densecrf, original):
        crf = module.DenseCRF(4000, LABELS)
        crf.setUnaryEnergy(random(LABELS, 4000))
        crf.addPairwiseEnergy(features, 3)
        results.append(crf.inference(1))
    assert_same(*results, tolerance=1e-5)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_usual_script_on_an_image_of_many_parts(threads, thread_count):
    thread_count(threads)
    image = np.asarray(Image.fromarray(4 * picture(6, 8, 3)).resize((240, 180), Image.Resampling.BICUBIC)).copy()
    assert_same(*(usual(module, image, random(LABELS, 240 * 180)).inference(5) for module in (densecrf, original)))


def test_the_usual_script_on_real_photos(real_data):
    paths = sorted((real_data / "photos").glob("*.jpg"))
    assert paths
    for path in paths:
        with Image.open(path) as colours, Image.open(path.with_name(f"{path.stem}_trimap.png")) as labels:
            photo, trimap = np.asarray(colours.convert("RGB")), np.asarray(labels)
        height = len(photo) // 4 * 4
        energy = utils.unary_from_labels(trimap[:height], 3, gt_prob=0.7)
        assert_same(*(usual(module, photo[:height].copy(), energy).inference(5) for module in (densecrf, original)))


@pytest.mark.parametrize(
    "set_unary",
    [
        lambda module, crf: None,
        lambda module, crf: crf.setUnary(module.ConstUnary(random(LABELS, 48))),
        lambda module, crf: crf.setUnary(module.LogisticUnary(L=random(LABELS, 5), f=random(5, 48))),
        lambda module, crf: crf.setUnaryEnergy(random(LABELS, 48), f=random(48, 48) / 7),
    ],
    ids=["none", "constant", "logistic", "with features"],
)
@pytest.mark.parametrize("pairwise", [False, True])
def test_each_kind_of_unary(set_unary, pairwise):
    results = []
    for module in (densecrf, original):
        crf = module.DenseCRF2D(8, 6, LABELS)
        set_unary(module, crf)
        if pairwise:
            crf.addPairwiseGaussian(2, random(LABELS, LABELS))
        state = crf.startInference()
        first = np.array(state[0])
        crf.stepInference(*state)
        results.append([first, state[0], crf.inference(0), crf.inference(3), crf.klDivergence(state[0]) / 48])
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


def test_a_model_keeps_copies_and_can_change_between_runs():
    results = []
    for module in (densecrf, original):
        crf, energy, features, compat = module.DenseCRF(48, LABELS), random(LABELS, 48), random(2, 48), random(LABELS)
        crf.setUnaryEnergy(energy)
        crf.addPairwiseEnergy(features, compat)
        energy[0], features[0], compat[0] = 9, 9, 9
        first = crf.inference(2)
        np.asarray(crf.inference(0))[:] = 0
        crf.addPairwiseEnergy(features, 2)
        second = crf.inference(2)
        crf.setUnaryEnergy(energy)
        results.append([first, second, crf.inference(2), np.argmax(first, axis=0)])
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


def test_a_step_can_start_from_the_scripts_own_matrix():
    results = []
    for module, matrices in ((densecrf, eigen), (original, original_eigen)):
        start = np.abs(random(LABELS, 48, seed=1))
        posterior = matrices.matrixXf(start)
        usual(module, picture(6, 8, 3), random(LABELS, 48)).stepInference(
            posterior, matrices.MatrixXf(), matrices.MatrixXf()
        )
        results.append([posterior, start, matrices.vectorXf(start[0])])
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


def test_extra_sigmas_are_ignored_with_a_warning():
    ours, theirs = (on_image(module, 6, 8, [], seed=0) for module in (densecrf, original))
    with pytest.warns(UserWarning, match="too many sigmas"):
        ours.addPairwiseGaussian((1, 2, 3), 3)
    theirs.addPairwiseGaussian((1, 2, 3), 3)
    assert_same(ours.inference(2), theirs.inference(2))


def test_every_public_name_is_there_and_constants_have_their_values():
    for ours, theirs in ((densecrf, original), (densecrf.DenseCRF2D, original.DenseCRF2D), (eigen, original_eigen)):
        assert {name for name in dir(theirs) if not name.startswith("_")} - set(dir(ours)) <= {"Number"}
    constants = [name for name in dir(original) if name.isupper()]
    assert len(constants) == 7
    assert [getattr(densecrf, name) for name in constants] == [getattr(original, name) for name in constants]
