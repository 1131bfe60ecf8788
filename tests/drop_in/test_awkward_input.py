"""Input that pydensecrf refuses or mishandles gives the right result, or an error that explains."""

import numpy as np
import pytest
from pydensecrf import densecrf as original
from scipy.special import softmax

from densefield.pydensecrf import densecrf, utils

HEIGHT, WIDTH, LABELS = 6, 8, 3
POINTS = HEIGHT * WIDTH
ENERGY = np.random.default_rng(0).standard_normal((LABELS, POINTS)).astype(np.float32)
IMAGE = np.random.default_rng(1).integers(0, 40, (HEIGHT, WIDTH, 3)).astype(np.uint8)


def model(energy=ENERGY, image=IMAGE, *, sxy=3, srgb=13, compat=4, module=densecrf, **options):
    crf = module.DenseCRF2D(WIDTH, HEIGHT, len(energy))
    crf.setUnaryEnergy(energy)
    crf.addPairwiseBilateral(sxy, srgb, image, compat, **options)
    return crf


def with_value(array, index, value):
    changed = array.astype(np.float32)
    changed[index] = value
    return changed


def read_only(array):
    return np.broadcast_to(array, array.shape)


def assert_same(found, expected):
    np.testing.assert_allclose(found, np.asarray(expected), rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    "convert",
    [
        np.float64,
        np.asfortranarray,
        read_only,
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(">f4"),
        np.ndarray.tolist,
    ],
    ids=["float64", "Fortran", "read-only", "reversed", "big-endian", "lists"],
)
def test_any_dtype_and_layout(convert):
    features, compat = ENERGY[:2] * 2, ENERGY[:, :LABELS].copy()
    ours, theirs = model(convert(ENERGY), convert(IMAGE)), model(module=original)
    ours.addPairwiseEnergy(convert(features), convert(compat))
    theirs.addPairwiseEnergy(features, compat)
    expected = theirs.inference(3)
    assert_same(ours.inference(3), expected)
    assert ours.klDivergence(convert(np.array(expected))) == pytest.approx(theirs.klDivergence(expected), rel=1e-4)


def test_arrays_may_keep_the_images_axes():
    crf = model(ENERGY.reshape(LABELS, HEIGHT, WIDTH))
    posterior = crf.inference(0).reshape(LABELS, HEIGHT, WIDTH).astype(np.float64)
    crf.stepInference(posterior)
    assert_same(posterior.reshape(LABELS, -1), model(module=original).inference(1))


@pytest.mark.parametrize(
    ("image", "srgb"),
    [
        (IMAGE[..., 0], 13),
        (IMAGE.astype(np.uint16) * 1500, 20_000),
        (IMAGE[..., :2] / 255, 0.05),
        (np.tile(IMAGE, 10), 60),
        (np.full_like(IMAGE, 128), 13),
    ],
    ids=["grey", "16-bit", "two floats", "30 channels", "constant"],
)
def test_any_image_is_its_channels_as_features(image, srgb):
    y, x = np.indices((HEIGHT, WIDTH), np.float32).reshape(2, -1) / 3
    crf = original.DenseCRF(POINTS, LABELS)
    crf.setUnaryEnergy(ENERGY)
    crf.addPairwiseEnergy(np.array([x, y, *image.reshape(POINTS, -1).T.astype(np.float32) / srgb]), 4)
    assert_same(model(image=image, srgb=srgb).inference(3), crf.inference(3))


@pytest.mark.parametrize("sigma", [1e-4, 1e6])
def test_extreme_sigmas_leave_each_point_alone_or_join_them_all(sigma):
    expected = softmax(-ENERGY, axis=0)
    for _ in range(3):
        expected = softmax(4 * (expected if sigma < 1 else expected.mean(1, keepdims=True)) - ENERGY, axis=0)
    assert_same(model(sxy=sigma, srgb=sigma).inference(3), expected)


def test_one_pixel_hears_only_itself():
    crf = densecrf.DenseCRF2D(1, 1, LABELS)
    crf.setUnaryEnergy(ENERGY[:, :1])
    crf.addPairwiseGaussian(3, 2)
    crf.addPairwiseBilateral(80, 13, IMAGE[:1, :1], 1)
    assert_same(crf.inference(1), softmax(3 * softmax(-ENERGY[:, :1]) - ENERGY[:, :1]))


def test_one_class_is_certain():
    crf = model(ENERGY[:1])
    posterior, *spare = crf.startInference()
    crf.stepInference(posterior, *spare)
    assert_same([posterior, crf.inference(2)], np.ones((2, 1, POINTS)))


def test_an_exact_zero_rules_its_label_out():
    probabilities = with_value(softmax(-ENERGY, axis=0), np.s_[:2, ::5], 0)  # and they no longer sum to one
    energy = utils.unary_from_softmax(probabilities, clip=None)
    ours, theirs = model(energy), model(energy.clip(max=80), module=original)
    found, expected = ours.inference(3), theirs.inference(3)
    assert_same(found, expected)
    assert (found[:2, ::5] == 0).all()
    assert ours.klDivergence(found) == pytest.approx(theirs.klDivergence(expected), rel=1e-4)


def test_probabilities_need_not_sum_to_one():
    scores = softmax(-ENERGY, axis=0) * np.linspace(0.1, 1, POINTS)
    assert_same(model(utils.unary_from_softmax(scores)).inference(3), model(module=original).inference(3))


MISTAKES = {
    "holds NaN, -inf.* at 1 of 48": lambda: model(with_value(ENERGY, (1, 5), np.nan)),
    "holds NaN, -inf.* at 2 of 48": lambda: model(with_value(ENERGY, np.s_[1, :2], -np.inf)),
    r"\+inf for every label, at 3 of 48": lambda: model(with_value(ENERGY, np.s_[:, :3], np.inf)),
    "rgbim holds NaN": lambda: model(image=with_value(IMAGE, 0, np.inf)),
    "features holds NaN": lambda: model().addPairwiseEnergy(with_value(ENERGY, 0, np.nan), 1),
    "compat holds NaN": lambda: model(compat=np.nan),
    "Q holds NaN": lambda: model().stepInference(with_value(ENERGY, 0, np.nan)),
    "f holds NaN": lambda: densecrf.LogisticUnary(np.eye(3), with_value(ENERGY, 0, np.nan)),
    r"expected \(labels, K\) and \(K, points\)": lambda: densecrf.LogisticUnary(np.eye(2), ENERGY),
    "sxy is 0; expected a number above zero": lambda: model(sxy=0),
    "srgb is nan": lambda: model(srgb=np.nan),
    "too few sigmas": lambda: model(srgb=(1, 2)),
    "features overflow float32": lambda: model(sxy=1e-60),
    "energies overflowed": lambda: model(compat=3e38, normalization=densecrf.NO_NORMALIZATION).inference(2),
    r"compat has shape \(2,\)": lambda: model(compat=[1, 2]),
    "normalization is 4; choose one of": lambda: model(normalization=4),
    "kernel is 'diag'": lambda: model(kernel="diag"),
    "niter is -1": lambda: model().inference(-1),
    "w is 0": lambda: densecrf.DenseCRF2D(0, 4, 2),
    "must be a writable array": lambda: model().stepInference(read_only(ENERGY)),
    r"Q has shape \(2, 48\); expected \(3, 48\)": lambda: model().klDivergence(ENERGY[:2]),
    r"rgbim has shape \(5, 8, 3\); expected \(6, 8\).* Resize": lambda: model(image=IMAGE[1:]),
    "rgbim is a NoneType": lambda: model(image=None),
    "channels should come last": lambda: model(image=IMAGE.transpose(2, 0, 1)),
    r"energy has shape \(3, 47\); expected \(3, 48\)": lambda: model(ENERGY[:, 1:]),
    r"energy has shape \(3, 4, 12\); expected \(3, 6, 8\)": lambda: model(ENERGY.reshape(3, 4, 12)),
    "last axis should come first": lambda: model().setUnaryEnergy(ENERGY.T),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(
    "use",
    [
        lambda crf: crf.addPairwiseBilateral(3, 13, IMAGE, 1),
        lambda crf: crf.addPairwiseBilateral(3, 13, IMAGE[..., 0], 1),
        lambda crf: crf.setUnaryEnergy(ENERGY.reshape(LABELS, HEIGHT, WIDTH)),
        lambda crf: crf.addPairwiseEnergy(IMAGE.transpose(2, 0, 1), 1),
    ],
    ids=["image", "grey image", "unary", "features"],
)
def test_a_swapped_width_and_height_is_named(use):
    with pytest.raises(ValueError, match=r"Width and height are swapped.*DenseCRF2D\(8, 6, 3\)"):
        use(densecrf.DenseCRF2D(HEIGHT, WIDTH, LABELS))
