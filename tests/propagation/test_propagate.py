import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stroked_scenes import ball, compartments, dice, material, noisy, organ

import densefield
from densefield import Image, Propagator, propagate
from densefield.crf.fixed_logits import FixedLogitsCRF
from densefield.images import guards
from densefield.propagation.features import Features


def labels_of(*arguments, **options):
    return propagate(*arguments, **options).labels.data[0]


def test_a_ringed_organ_is_found_without_its_twin():
    image, strokes, truth = organ()
    assert dice(labels_of(image, strokes) == 2, truth == 2) > 0.96


@pytest.mark.parametrize("shape", [(96, 96), (24, 48, 48)])
def test_a_material_is_found_far_from_its_strokes(shape):
    image, strokes, truth = material(shape)
    assert (labels_of(image, strokes) == truth).mean() > 0.93


def test_a_material_is_found_however_much_lies_beyond_the_strokes():
    image, strokes, truth = material((400, 400))
    assert (labels_of(image, strokes) == truth)[200:, 200:].mean() > 0.93


@pytest.mark.parametrize("side", [2, 3, 17])
def test_labels_that_look_alike_are_parted_by_their_walls(side):
    image, strokes, truth = compartments(side)
    assert (labels_of(image, strokes) == truth)[truth > 0].mean() > 0.97


def test_the_crf_removes_noise():
    image, strokes, truth = material()
    with_crf, without = (np.mean(labels_of(image, strokes, crf=crf) != truth) for crf in (True, False))
    assert with_crf < 0.9 * without


def test_errors_lie_where_it_is_unsure():
    image, strokes, truth = material(noise=0.8)
    result = propagate(image, strokes)
    doubt = 1 - result.probabilities.data.max(0)
    is_wrong = result.labels.data[0] != truth
    assert doubt[is_wrong].mean() > 2 * doubt[~is_wrong].mean()


def test_slices_without_strokes_are_filled():
    shape = (32, 48, 72)
    meant = ball(shape, (16, 24, 22), 11)
    strokes = np.zeros(shape, np.uint8)
    strokes[16] = ball(shape[1:], (24, 22), 17) & ~ball(shape[1:], (24, 22), 16)
    strokes[16, 24, 16:28] = 2
    image = noisy(meant | ball(shape, (20, 20, 58), 9))[None]
    assert dice(labels_of(image, strokes) == 2, meant) > 0.95


def test_spacing_decides_which_stroke_is_nearer():
    strokes = np.zeros((21, 21), np.uint8)
    strokes[0, 10:13] = 1
    strokes[10:13, 0] = 2
    image = np.zeros((1, 21, 21))
    assert labels_of(image, strokes, spacing=(1, 4))[10, 10] == 1
    assert labels_of(image, strokes, spacing=(4, 1))[10, 10] == 2


def test_only_the_ratios_of_the_spacing_matter():
    image, strokes, _ = organ()
    result = propagate(image, strokes, spacing=(0.002, 0.001))
    assert result.labels.spacing == (0.002, 0.001)
    np.testing.assert_array_equal(result.labels.data[0], labels_of(image, strokes, spacing=(20, 10)))


@given(
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=3).filter(lambda shape: np.prod(shape) > 1),
    channels=st.sampled_from([1, 2, 5]),
    values=st.lists(st.integers(-5, 70000), min_size=3, max_size=5, unique=True),
    drawn=st.floats(0, 1),
    contrast=st.sampled_from([0, 1e-30, 1, 1e30]),
)
def test_drawn_voxels_never_change_and_probabilities_agree(shape, channels, values, drawn, contrast):
    random = np.random.default_rng(0)
    unlabelled, *labels = (value or 7777777 for value in values)
    strokes = np.where(random.random(shape) < drawn, random.choice(labels, shape), unlabelled)
    strokes.flat[[0, -1]] = labels[:2]
    result = propagate(contrast * random.random((channels, *shape)), strokes, unlabelled=unlabelled)
    is_drawn = strokes != unlabelled
    np.testing.assert_array_equal(result.labels.data[0][is_drawn], strokes[is_drawn])
    probabilities = result.probabilities
    assert probabilities.label_values == tuple(np.unique(strokes[is_drawn]))
    np.testing.assert_allclose(probabilities.data.sum(0), 1, atol=1e-5)
    classes = np.searchsorted(probabilities.label_values, result.labels.data)
    np.testing.assert_array_equal(np.take_along_axis(probabilities.data, classes, 0)[0], probabilities.data.max(0))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image * 1e-6,
        lambda image: image.astype(np.float64) + 1e9,
        lambda image: (1000 * image - 1000).astype(np.int16),
        lambda image: -image,
        lambda image: image.repeat(3, 0),
        lambda image: np.concatenate([image, np.ones_like(image)]),
        lambda image: np.where(np.arange(96 * 96).reshape(96, 96) % 997 == 0, 1e7, image),
        lambda image: np.asfortranarray(image),
        lambda image: image[0],
        lambda image: torch.tensor(image, requires_grad=True),
    ],
    ids=["tiny", "offset", "int16", "inverted", "grey as RGB", "alpha", "hot pixels", "order", "no channel", "tensor"],
)
def test_how_the_intensities_are_stored_does_not_matter(change):
    image, strokes, _ = material()
    assert (labels_of(change(image), strokes) == labels_of(image, strokes)).mean() > 0.985


@pytest.mark.parametrize("channels", [3, 8, 40])
def test_one_telling_channel_is_found_among_many(channels):
    image, strokes, truth = material(noise=0.3)
    stack = noisy(np.zeros((channels, 96, 96)), 1, seed=5)
    stack[-1] = image[0]
    assert (labels_of(stack, strokes) == truth).mean() > 0.92


@pytest.mark.parametrize("outside", [-1000, -3024, 60000])
def test_a_faint_organ_is_found_beside_air_or_padding(outside):
    image, strokes, truth = organ()
    hounsfield = 40 + 20 * image
    hounsfield[:, :, 58:] = outside
    strokes[5, 50:70] = 1
    assert dice(labels_of(hounsfield, strokes) == 2, truth == 2) > 0.94


@pytest.mark.parametrize("noise", [0, 0.1, 0.3])
def test_a_large_object_needs_only_short_strokes(noise):
    disc = ball((400, 400), (200, 200), 137)
    strokes = np.zeros(disc.shape, np.uint8)
    strokes[12, 20:120] = 1
    strokes[200, 170:230] = 2
    assert dice(labels_of(noisy(disc, noise)[None], strokes) == 2, disc) > 0.99


@pytest.mark.parametrize("noise", [0, 0.1])
def test_two_examples_find_all_of_their_kind(noise):
    dots = np.tile(ball((32, 32), (16, 16), 8), (6, 6))
    strokes = np.zeros(dots.shape, np.uint8)
    strokes[32, 10:100] = 1
    strokes[16, 12:20] = strokes[48, 44:52] = 2
    assert dice(labels_of(noisy(dots, noise)[None], strokes) == 2, dots) > 0.95


def test_thin_lines_stay_thin_if_the_background_is_drawn_up_to_them():
    y, x = np.mgrid[:160, :160]
    lines = (x % 40 < 2) | (y % 40 < 2)
    strokes = np.zeros(lines.shape, np.uint8)
    strokes[100, 42:80] = 1
    strokes[50:70, 40] = strokes[80, 90:110] = 2
    assert dice(labels_of(noisy(lines, 0.05)[None], strokes) == 2, lines) > 0.9


def test_a_scan_gives_one_result_however_it_is_stored():
    image, strokes, _ = material((12, 48, 48))
    affine = np.eye(4)[:, [2, 1, 0, 3]]
    upright = Image(image, (1.0, 1.0, 1.0), "mm", affine)
    flip = np.array([[-1, 0, 0, 47], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    turned = Image(image.transpose(0, 3, 2, 1)[:, ::-1], (1.0, 1.0, 1.0), "mm", affine[:, [2, 1, 0, 3]] @ flip)
    result = propagate(turned, replace(upright, data=strokes[None])).labels
    np.testing.assert_array_equal(result.affine, turned.affine)
    np.testing.assert_array_equal(result.data[0][::-1].T, labels_of(upright, strokes))


def test_a_correction_reuses_the_features_and_the_lattice_and_equals_a_fresh_call(monkeypatch):
    image, strokes, _ = organ()
    corrected = strokes.copy()
    corrected[30, 70:78] = 2
    fresh = propagate(image, corrected)
    propagator = Propagator(image)
    assert propagator(strokes).labels.data[0, 24, 74] == 1
    monkeypatch.delattr(Features, "__init__")
    monkeypatch.delattr(FixedLogitsCRF, "filter")
    again = propagator(corrected)
    assert again.labels.data[0, 24, 74] == 2
    np.testing.assert_array_equal(again.probabilities.data, fresh.probabilities.data)


def test_the_inputs_are_not_changed():
    image, strokes, _ = organ()
    propagate(image, strokes)
    for used, original in zip((image, strokes), organ(), strict=False):
        np.testing.assert_array_equal(used, original)


def test_zero_is_a_label_when_another_value_is_unlabelled():
    image, strokes, _ = organ()
    renumbered = np.array([255, 0, 1], np.uint8)[strokes]
    np.testing.assert_array_equal(labels_of(image, renumbered, unlabelled=255), labels_of(image, strokes) - 1)
    with pytest.raises(ValueError, match=r"255 fills 9\d% .* Give 255 as the option unlabelled"):
        propagate(image, renumbered)


def test_a_band_left_open_in_a_full_mask_is_filled():
    truth = organ()[2]
    image = noisy(truth)[None]
    trimap = np.where(ball(truth.shape, (36, 28), 18) & ~ball(truth.shape, (36, 28), 6), 0, truth)
    assert dice(labels_of(image, trimap) == 2, truth == 2) > 0.96


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda image, strokes: (image, strokes * 0), "no strokes"),
        (lambda image, strokes: (image, strokes // 2), "only one label, 1"),
        (lambda image, strokes: (image, strokes > 0), "only one label"),
        (lambda image, strokes: (image, strokes.T), r"shape \(96, 72\).*Expected strokes of shape \(72, 96\)"),
        (lambda image, strokes: (image.repeat(3, 0).transpose(1, 2, 0), strokes), "moveaxis"),
        (lambda image, strokes: (Image.from_array(image), Image.from_array(strokes[None, 1:])), "image's grid"),
        (lambda image, strokes: (image, strokes / 4), "fractions"),
        (lambda image, strokes: (np.where(strokes == 2, np.nan, image), strokes), "NaN"),
        (lambda image, strokes: (image.astype(complex), strokes), "dtype complex"),
        (lambda image, strokes: ("scan.png", strokes), "propagate_files"),
        (lambda image, strokes: (image, (strokes > 0) * np.arange(96)), "soft brush"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        propagate(*change(*organ()[:2]))


def test_too_large_a_job_is_refused_before_any_work(monkeypatch):
    image, strokes, _ = compartments(17)
    monkeypatch.setattr(guards, "memory_limit", lambda: 10**8)
    monkeypatch.delattr(Features, "__init__")
    with pytest.raises(ValueError, match="289 labels over 340×340 voxels needs about"):
        densefield.propagate(image, strokes)


def test_it_loads_no_torch():
    program = (
        "import densefield, sys; densefield.propagate([[[0, 0, 1, 1]]], [[1, 0, 0, 2]]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
