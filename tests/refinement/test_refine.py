"""`refine` on arrays."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.special import expit, softmax
from speckle import ball, noisy_image, speckled

import densefield
from densefield import refine
from densefield.images import guards
from densefield.preprocessing.intensities import PerImage
from densefield.refinement import refiner

TRUTH = ball((40, 48))
PROBABILITIES, IMAGE = speckled(TRUTH), noisy_image(TRUTH)
FIXED = {"appearance_weight": 2, "position_sigma": 3, "smoothness_weight": 1, "smoothness_sigma": 1, "iterations": 4}


def errors(probabilities, truth=TRUTH):
    assert np.isfinite(probabilities).all()
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    return np.count_nonzero(probabilities.argmax(0) != truth)


def close(found, expected, tolerance=2e-3):
    np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize("reference", ["image", "posterior", None])
@pytest.mark.parametrize("normalize", ["mean", "symmetric"])
def test_it_is_the_layer_with_potts_compatibility(reference, normalize):
    image, widths = noisy_image(TRUTH, 2), (20, 50) if reference == "image" else 0.4
    options = {"reference": reference, "feature_sigma": widths, "normalize": normalize, **FIXED}
    with torch.no_grad():
        logits = torch.from_numpy(PROBABILITIES).log()[None]
        # The lattice moves with the origin of its features.
        centred = np.stack([channel - PerImage.statistics(channel)[0] for channel in image.astype(np.float32)])
        layer = densefield.DenseCRF(2, **options)(logits, torch.from_numpy(centred)[None], spacing=(2, 1))
    close(refine(PROBABILITIES, image, spacing=(2, 1), **options), layer.softmax(1)[0])


def test_the_torch_back_end_agrees():
    close(refine(PROBABILITIES, IMAGE, backend="torch"), refine(PROBABILITIES, IMAGE))


def test_every_kind_of_one_prediction_gives_one_result():
    expected, logits = refine(PROBABILITIES, IMAGE), np.log(PROBABILITIES)
    close(refine(logits.astype(float) + 1e9, IMAGE, kind="logits"), expected)
    close(refine(PROBABILITIES[1:], IMAGE), expected[1:])
    close(refine(PROBABILITIES[1], IMAGE), expected[1])
    close(refine(logits[1:] - logits[:1], IMAGE, kind="logits"), expected[1:])
    close(refine(np.rint(255 * PROBABILITIES[1:]).astype(np.uint8), IMAGE), expected[1:])
    close(refine(100 * PROBABILITIES[1:], IMAGE, full_scale=100), expected[1:])
    close(refine(100 * PROBABILITIES, IMAGE), expected)
    close(refine(torch.tensor(PROBABILITIES, requires_grad=True), torch.from_numpy(IMAGE)), expected)
    for labels in (PROBABILITIES.argmax(0), PROBABILITIES.argmax(0)[None] * 1.0, PROBABILITIES[1] > 0.5):
        close(refine(labels, IMAGE, kind="labels", confidence=0.6), expected)


def test_the_inputs_are_left_alone():
    logits, image = np.log(PROBABILITIES), IMAGE.astype(np.float32)
    for array in (logits, image):
        array.flags.writeable = False
    assert errors(refine(logits[:, ::-1], image[:, ::-1], kind="logits"), TRUTH[::-1]) < 20


@pytest.mark.parametrize(
    "image",
    [
        IMAGE[0],
        np.moveaxis(IMAGE, 0, -1),
        IMAGE.astype(np.uint16) * 257,
        IMAGE / 255,
        IMAGE.astype(">i4") - 1000,
        IMAGE + 1e12,
    ],
)
def test_the_images_layout_and_bit_depth_change_nothing(image):
    close(refine(PROBABILITIES, image), refine(PROBABILITIES, IMAGE))


def test_the_unit_of_length_changes_nothing_but_thick_slices_do():
    truth = ball((10, 24, 24))
    probabilities, image = speckled(truth), noisy_image(truth)
    in_millimetres = refine(probabilities, image, spacing=(3, 0.7, 0.7))
    close(refine(probabilities, image, spacing=(3000, 700, 700)), in_millimetres)
    assert np.abs(refine(probabilities, image) - in_millimetres).max() > 0.05


@pytest.mark.parametrize("shape", [(40, 48), (16, 28, 32)])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(("wrong", "confidence"), [(0.03, 0.6), (0.1, 0.55), (0.25, 0.75)])
def test_defaults_remove_most_speckle(shape, classes, wrong, confidence):
    truth = ball(shape)
    probabilities = speckled(truth, classes, wrong=wrong, confidence=confidence)
    for image in (None, noisy_image(truth), noisy_image(0 * truth)):
        assert errors(refine(probabilities, image), truth) < errors(probabilities, truth) / 2


def test_defaults_keep_a_few_small_unsure_findings_and_thin_lines():
    logits = np.full((1, 128, 128), -4.0)
    logits[0, 10::40, 20::60] = logits[0, 5:120, 64] = 0.2
    for image in (None, noisy_image(np.zeros((128, 128)))):
        assert np.array_equal(refine(logits, image, kind="logits") > 0.5, logits > 0)


@pytest.mark.parametrize("shape", [(64, 64), (12, 32, 32)])
def test_defaults_keep_oblique_lines_and_sheets(shape):
    sheets = np.indices(shape).sum(0) % 16 == 0
    assert errors(refine(sheets, kind="labels"), sheets) == 0
    assert errors(refine(speckled(sheets, wrong=0), noisy_image(0 * sheets)), sheets) == 0


def test_speckle_is_found_however_much_empty_space_surrounds_it():
    truth, labels = (np.pad(part, 300) for part in (TRUTH, PROBABILITIES.argmax(0)))
    assert errors(refine(labels, kind="labels"), truth) < errors(PROBABILITIES) / 2


def test_speckle_is_not_cleared_at_the_cost_of_thin_structures():
    tubes = np.zeros((24, 24, 24), int)
    tubes[3::8, 3::8] = tubes[4::8, 3::8] = 1
    probabilities = speckled(tubes, wrong=0.005)
    assert errors(refine(probabilities), tubes) <= errors(probabilities, tubes)
    assert errors(refine(probabilities, noisy_image(tubes)), tubes) < errors(probabilities, tubes) / 2


def test_many_classes_need_no_lattice_by_default(monkeypatch):
    monkeypatch.delattr(refiner.FixedLogitsCRF, "_build_lattice")
    truth = np.kron(np.arange(20).reshape(4, 5), np.ones((12, 12), int))
    probabilities = speckled(truth, 20, confidence=0.3)
    assert errors(refine(probabilities), truth) < errors(probabilities, truth) / 2


def test_defaults_draw_a_thick_structure_to_the_images_edges():
    truth = ball((96, 96))
    shifted = gaussian_filter(np.roll(truth, 2, axis=0) * 1.0, 4)
    prediction = np.stack([1 - shifted, shifted])
    assert errors(refine(prediction, noisy_image(truth)), truth) < errors(prediction, truth) / 2


def test_a_threshold_moves_the_point_of_indecision():
    foreground = np.linspace(0.01, 0.99, 100).reshape(1, 10, 10)
    assert np.array_equal(refine(foreground, threshold=0.8, use_crf=False) > 0.5, foreground > 0.8)


def test_channel_i_of_a_label_maps_result_is_label_i():
    labels = 5 * PROBABILITIES.argmax(0)
    assert errors(refine(labels, kind="labels"), 5 * TRUTH) < 40
    assert errors(refine(labels, kind="labels", label_values=[5, 0]), 1 - TRUTH) < 40
    with pytest.raises(ValueError, match=r"label_values=\[0, 5000\]"):
        refine(1000 * labels, kind="labels")


def test_unknown_voxels_are_filled_in_however_far_and_zero_is_background():
    labels = np.full((20, 200), 255)
    labels[:, :4], labels[:, -4:] = 0, 1
    filled = refine(labels, kind="labels", unknown=255)
    assert errors(filled, np.arange(200) >= 100) == 0
    assert filled[0, 0, 0] > 0.9
    corners = np.full((9, 9), 255)
    corners[0, 8], corners[8, 0] = 0, 1
    assert refine(corners, kind="labels", unknown=255, spacing=(10, 1), iterations=0).argmax(0)[2, 0] == 0


def test_the_image_decides_where_unknown_voxels_divide():
    truth = np.repeat([np.arange(60) >= 26], 60, axis=0)
    labels = np.where(np.abs(np.arange(60) - 30) < 6, 9, truth)
    assert errors(refine(labels, noisy_image(truth), kind="labels", unknown=9), truth) < 5


def test_exact_zeros_stay_out_and_voxels_of_zeros_are_background():
    probabilities = np.concatenate([PROBABILITIES, 0 * PROBABILITIES[:1]])
    probabilities[:, :, :3] = 0
    refined = refine(probabilities, IMAGE)
    assert errors(refined) < 20
    assert refined[2].max() < 1e-5


def test_a_hard_mask_given_as_probabilities_comes_back_with_a_hint():
    with pytest.warns(UserWarning, match="set kind to labels"):
        assert errors(refine(np.rint(PROBABILITIES), IMAGE), PROBABILITIES.argmax(0)) == 0


@pytest.mark.parametrize("label", [0, 3])
def test_a_map_of_one_label_keeps_it(label):
    assert errors(refine(np.full((6, 7), label), kind="labels"), label) == 0


@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 1)])
def test_one_voxel_keeps_its_label(shape):
    probabilities = np.reshape([0.3, 0.7], (2, *shape))
    assert errors(refine(probabilities), 1) == errors(refine(probabilities, np.ones(shape)), 1) == 0


def test_a_constant_image_and_thirty_channels_still_clean():
    assert errors(refine(PROBABILITIES, np.full_like(IMAGE, 7))) < 40
    assert errors(refine(PROBABILITIES, noisy_image(TRUTH, 30))) < 40


def test_tiny_sigmas_leave_each_voxel_to_itself_and_huge_ones_average_all():
    def with_sigmas(sigma):
        sigmas = dict.fromkeys(("position_sigma", "feature_sigma", "smoothness_sigma"), sigma)
        return refine(PROBABILITIES, IMAGE, appearance_weight=1, smoothness_weight=1, iterations=1, **sigmas)

    close(with_sigmas(1e-4), softmax(np.log(PROBABILITIES) + 2 * PROBABILITIES, axis=0))
    close(with_sigmas(1e6), softmax(np.log(PROBABILITIES) + 2 * PROBABILITIES.mean((1, 2), keepdims=True), axis=0))


def spoiled(array, value):
    array = array.astype(float)
    array.flat[5] = value
    return array


VOLUME = gaussian_filter(ball((12, 20, 24)) - 0.5, 1.5)
RANDOM = np.random.default_rng(0).normal(size=(3, 40, 48))


@pytest.mark.parametrize(
    ("prediction", "options", "message"),
    [
        (spoiled(PROBABILITIES, np.nan), {}, "prediction has NaN or infinite values in 1 of"),
        (spoiled(RANDOM, np.inf), {"kind": "logits"}, "NaN or infinite"),
        (PROBABILITIES, {"image": spoiled(IMAGE, -np.inf)}, "image has NaN or infinite"),
        (expit(RANDOM), {}, "probabilities sum to one"),
        (RANDOM, {}, "kind to logits"),
        (RANDOM[:1], {}, "labels or logits"),
        (PROBABILITIES, {"kind": "logits"}, "these are probabilities"),
        (PROBABILITIES, {"kind": "labels"}, "whole numbers"),
        (PROBABILITIES, {"kind": "softmax"}, "choose one of"),
        (2 * TRUTH, {}, "Set kind to labels"),
        (255 * TRUTH, {}, "Set kind to labels"),
        (np.rint(100 * PROBABILITIES[1]).astype(np.uint8), {}, "full_scale"),
        (np.moveaxis(PROBABILITIES, 0, -1), {}, "classes must come first"),
        (np.moveaxis(RANDOM, 0, -1), {"kind": "logits"}, "classes last"),
        (RANDOM[None], {"kind": "logits"}, "batch axis"),
        (VOLUME, {"kind": "logits"}, "one foreground volume"),
        (VOLUME, {"kind": "logits", "image": VOLUME}, "both have shape"),
        (2 * TRUTH, {"kind": "logits"}, "like labels"),
        (PROBABILITIES[None, :, None], {}, "no batch axis"),
        (PROBABILITIES[None], {}, "batch axis"),
        (PROBABILITIES.reshape(2, -1), {}, "flattened"),
        (PROBABILITIES[:, :0], {}, "real numbers"),
        (PROBABILITIES, {"image": IMAGE[:, 1:]}, r"shape \(1, 39, 48\), but the grid is \(40, 48\)"),
        (PROBABILITIES, {"image": IMAGE[0].T}, "seem reversed"),
        (PROBABILITIES, {"image": IMAGE, "feature_sigma": (1, 2)}, "each channel of the image"),
        (PROBABILITIES, {"image": np.zeros((65, 40, 48))}, "limit is 64"),
        (PROBABILITIES, {"reference": "image"}, "there is no image"),
        (PROBABILITIES, {"position_unit": "mm"}, "Give the spacing"),
        (PROBABILITIES, {"spacing": (1, 1, 1)}, "spacing has 3 values"),
        (PROBABILITIES, {"position_sigma": 0}, "above zero"),
        (PROBABILITIES, {"iteration": 3}, "Did you mean iterations"),
        (PROBABILITIES, {"label_values": (0, 1, 2)}, "has 2 classes"),
        (PROBABILITIES, {"confidence": 0.8}, "confidence is for labels"),
        (TRUTH, {"kind": "labels", "confidence": 0.4}, "no better than a guess"),
        (TRUTH, {"kind": "labels", "confidence": 1}, "between 0 and 1"),
        (TRUTH, {"kind": "labels", "unknown": 0}, "would be constant"),
        (TRUTH, {"kind": "labels", "label_values": (0, 2)}, r"holds \[1\]"),
    ],
)
def test_a_mistake_is_named(prediction, options, message):
    with pytest.raises(ValueError, match=message):
        refine(prediction, **options)


def test_a_lattice_too_large_for_the_machine_is_refused(monkeypatch):
    for module in (refiner, guards):
        monkeypatch.setattr(module, "memory_limit", lambda: 500_000)
    assert errors(refine(PROBABILITIES, IMAGE, device="cpu")) < 40
    with pytest.raises(ValueError, match=r"30 channel.* of memory"):
        refine(PROBABILITIES, noisy_image(TRUTH, 30), device="cpu")


def smooth_noise(shape, sigmas):
    return 30 * gaussian_filter(np.random.default_rng(0).normal(size=shape), sigmas)


@pytest.mark.parametrize("items", [1, 2, 8])
@pytest.mark.parametrize("classes", [2, 3, 6, 21])
def test_a_batch_of_logits_is_not_read_as_a_volume(items, classes):
    logits = smooth_noise((items, classes, 32, 32), (0, 0, 2, 2))
    with pytest.raises(ValueError, match="batch axis"):
        refine(logits, kind="logits")
    assert refine(logits, kind="logits", spacing=(1, 1, 1), reference="none").shape == logits.shape


def test_nor_is_it_beside_a_batch_of_colour_pictures():
    logits = smooth_noise((2, 3, 32, 32), (0, 0, 2, 2))
    with pytest.raises(ValueError, match="batch of pictures"):
        refine(logits, np.ones_like(logits), kind="logits")


@pytest.mark.parametrize("shape", [(1, 6, 32, 32), (1, 21, 32, 32), (2, 3, 32, 32), (4, 10, 32, 32)], ids=str)
def test_a_volume_of_logits_is_no_batch(shape):
    assert refine(smooth_noise(shape, (0, 1, 2, 2)), kind="logits", reference="none").shape == shape


@pytest.mark.parametrize(
    "shape", [(4, 1, 32, 32), (4, 3, 32, 32), (2, 21, 48, 48), (1, 32, 32, 3), (2, 40, 40, 21)], ids=str
)
def test_logits_that_nothing_shows_to_be_a_volume_may_be_a_batch(shape):
    with pytest.raises(ValueError, match="batch axis"):
        refine(np.random.default_rng(0).normal(size=shape), kind="logits")


def test_a_noisy_volume_is_still_one():
    logits = np.log(speckled(ball((12, 32, 32))))
    assert refine(logits, kind="logits", reference="none").shape == logits.shape
