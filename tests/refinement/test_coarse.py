"""Predictions that are coarser than their image, masks that overlap, and batches."""

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage
from scipy.special import expit, softmax
from small_scans import save
from torch.nn.functional import interpolate

import densefield
from densefield.refinement.blur import blur_of
from densefield.refinement.coarse import is_coarser

SETTINGS = {
    "appearance_weight": 3,
    "position_sigma": 6,
    "feature_sigma": 20,
    "smoothness_weight": 1,
    "smoothness_sigma": 1,
}


def resized(field, shape, mode=None):
    mode = mode or ("bilinear" if len(shape) == 2 else "trilinear")
    return interpolate(torch.from_numpy(field).float()[None], shape, mode=mode)[0].numpy()


def scene(shape=(64, 80), stride=8, seed=0):
    """A blob's mask, its noisy image, and logits that have only the share of each coarse voxel that it fills."""
    random = np.random.default_rng(seed)
    truth = ndimage.gaussian_filter(random.normal(size=shape), 0.7 * stride) > 0
    image = (60 + 100 * truth + random.normal(0, 6, shape)).clip(0, 255).astype(np.uint8)
    share = resized(truth[None], tuple(size // stride for size in shape), "area")
    return truth, image, np.concatenate([np.zeros_like(share), 8 * (share - 0.5)])


def errors(scores, truth):
    return np.count_nonzero(scores.argmax(0) != truth)


@pytest.mark.parametrize(("shape", "stride"), [((64, 80), 8), ((24, 32, 28), 4)])
@pytest.mark.parametrize("form", ["logits", "probabilities", "upsampled", "labels"])
def test_the_defaults_pull_a_coarse_prediction_to_the_edges(shape, stride, form):
    truth, image, logits = scene(shape, stride)
    prediction, kind = {
        "logits": (logits, "logits"),
        "probabilities": (softmax(logits, 0), "probabilities"),
        "upsampled": (resized(logits, shape), "logits"),
        "labels": (logits.argmax(0), "labels"),
    }[form]
    refined = densefield.refine(prediction, image, kind=kind)
    assert errors(refined, truth) < errors(resized(logits, shape), truth) / 2


def test_a_coarse_prediction_is_upsampled_as_torch_does():
    _, image, logits = scene()
    colour = np.stack([image] * 3, axis=-1)
    expected = densefield.refine(resized(logits, image.shape), colour, kind="logits", **SETTINGS)
    np.testing.assert_allclose(densefield.refine(logits, colour, kind="logits", **SETTINGS), expected, atol=1e-4)


def test_blur_is_told_from_sharp_edges_and_from_noise():
    truth, _, logits = scene()
    sharp = np.stack([~truth, truth]) * np.float32(1)
    noise = np.random.default_rng(0).normal(0, 0.3, sharp.shape)
    blocks = resized(logits, truth.shape, "nearest")
    found = [
        blur_of(field, field.argmax(0), (0, 1), 1) for field in (sharp, noise, resized(logits, truth.shape), blocks)
    ]
    assert found[:2] == [0, 0]
    assert all(4 <= blur <= 12 for blur in found[2:])


@pytest.mark.parametrize(
    ("coarse", "fine", "expected"),
    [
        ((32, 24), (500, 375), True),
        ((16, 16), (500, 375), True),
        ((9, 9), (128, 128), True),
        ((10, 64, 54), (10, 256, 216), True),
        ((48, 48, 20), (192, 192, 40), True),
        ((10, 20, 11), (40, 20, 44), True),
        ((2, 8, 10), (3, 64, 80), False),
        ((24, 32), (512, 384), False),
        ((100, 90), (128, 128), False),
        ((20, 50), (128, 128), False),
        ((7, 64, 54), (10, 256, 216), False),
    ],
)
def test_a_crop_or_a_turn_is_not_taken_for_a_stride(coarse, fine, expected):
    assert is_coarser(coarse, fine) == expected


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("names", [("a.npy", "image.png"), ("a.npy", "image.npy"), ("a.tif", "image.tif")])
def test_coarse_files_give_the_result_of_their_arrays(tmp_path, names, tile):
    _, image, logits = scene()
    prediction, scan = (tmp_path / name for name in names)
    probabilities = softmax(logits, 0)
    if prediction.suffix == ".npy":
        np.save(prediction, probabilities)
    else:
        tifffile.imwrite(prediction, probabilities, metadata={"axes": "CYX"})
    (np.save if scan.suffix == ".npy" else save)(scan, image)
    densefield.refine_files(prediction, scan, out=tmp_path / "out.tif", tile=tile, progress=False)
    labels = densefield.read_image(tmp_path / "out.tif").data[0]
    assert np.count_nonzero(labels != densefield.refine(probabilities, image).argmax(0)) <= 2


@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_a_coarse_scan_is_placed_by_its_header(tmp_path, kind):
    _, image, logits = scene((24, 32, 28), 4)
    save(tmp_path / "image.nii", image)
    stored = logits if kind == "logits" else logits.argmax(0).astype(np.uint8)
    flipped = np.array([[-4, 0, 0, 25.5], [0, 4, 0, 1.5], [0, 0, 4, 1.5], [0, 0, 0, 1]])
    save(tmp_path / "a.nii", stored[..., ::-1], flipped)
    densefield.refine_files(
        tmp_path / "a.nii", tmp_path / "image.nii", kind=kind, out=tmp_path / "out.nii", progress=False
    )
    result = nibabel.load(tmp_path / "out.nii")
    assert np.array_equal(result.affine, np.eye(4))
    assert np.mean(densefield.refine(stored, image, kind=kind).argmax(0) != result.get_fdata().T) < 1e-3

    save(tmp_path / "crop.nii", stored)
    with pytest.raises(ValueError, match="grids differ"):
        densefield.refine_files(tmp_path / "crop.nii", tmp_path / "image.nii", kind=kind, out=tmp_path / "b.nii")


def test_tune_takes_coarse_predictions_and_its_settings_serve_refine(tmp_path):
    (tmp_path / "coarse").mkdir()
    for seed in range(6):
        truth, image, logits = scene(seed=seed)
        np.save(tmp_path / f"coarse/{seed}.npy", logits)
        save(tmp_path / f"images/{seed}.png", image)
        save(tmp_path / f"labels/{seed}.png", truth.astype(np.uint8))
    folders = [tmp_path / name for name in ("coarse", "labels", "images")]
    with pytest.raises(ValueError, match="Give the images"):
        densefield.tune(*folders[:2], out=tmp_path / "without", kind="logits", progress=False)
    densefield.tune(*folders, out=tmp_path / "tuned", kind="logits", trials=16, progress=False)
    refined = densefield.refine(logits, image, kind="logits", settings=tmp_path / "tuned/settings.toml")
    assert errors(refined, truth) < 0.7 * errors(resized(logits, truth.shape), truth)


def test_balance_keeps_a_small_structure_that_the_image_does_not_show():
    logits = np.full((1, 48, 48), -2, np.float32)
    logits[0, 20:26, 20:26] = 2
    settings = SETTINGS | {"appearance_weight": 6, "position_sigma": 12, "smoothness_weight": 0}
    worn, kept = (densefield.refine(logits, np.ones((48, 48)), kind="logits", balance=b, **settings) for b in (0, 1))
    assert (worn > 0.5).sum() == 0
    assert np.array_equal(kept > 0.5, logits > 0)


@pytest.mark.parametrize("settings", [SETTINGS, {}, {"threshold": 0.4, "normalize": "symmetric"}], ids=str)
@pytest.mark.parametrize("kind", ["probabilities", "logits", "labels"])
@pytest.mark.parametrize("form", ["coarse", "sharp", "no image"])
def test_masks_together_equal_a_call_for_each(settings, kind, form):
    image = None if form == "no image" else scene()[1]
    odds = np.stack([scene(seed=seed)[2][1] * (1 + seed) / 2 for seed in range(4)])
    if form != "coarse":
        odds = 5 * resized(odds, (64, 80))
    masks = {"probabilities": expit(odds), "logits": odds, "labels": odds > 0}[kind]
    found = densefield.refine(masks, image, kind=kind, multilabel=True, **settings)
    expected = [densefield.refine(mask[None], image, kind=kind, **settings)[-1] for mask in masks]
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_masks_are_checked_and_may_be_none():
    image = scene()[1]
    assert densefield.refine(np.empty((0, 8, 10)), image, multilabel=True).shape == (0, 64, 80)
    with pytest.raises(ValueError, match="NaN"):
        densefield.refine(np.full((2, 64, 80), np.nan), image, multilabel=True)
    with pytest.raises(ValueError, match="do not look like"):
        densefield.refine(np.full((2, 64, 80), -3.0), image, multilabel=True)


def test_a_batch_is_refined_item_by_item():
    _, images, logits = map(np.stack, zip(*(scene(seed=seed) for seed in range(3)), strict=True))
    spacings = [(1, 1), (1, 2), (3, 1)]
    found = densefield.refine(logits, images, kind="logits", batch=True, spacing=spacings)
    for result, item, image, spacing in zip(found, logits, images, spacings, strict=True):
        assert np.array_equal(result, densefield.refine(item, image, kind="logits", spacing=spacing))
    with pytest.raises(ValueError, match="as many of each"):
        densefield.refine(logits, images[:2], kind="logits", batch=True)


@pytest.mark.parametrize(
    "shape", [(2, 1, 8, 10), (2, 2, 8, 10), (2, 3, 8, 10), (1, 1, 8, 10), (1, 3, 8, 10), (1, 3, 64, 80)]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_coarse_batch_is_not_taken_for_a_volume(shape, channels):
    logits = np.random.default_rng(0).normal(size=shape)
    with pytest.raises(ValueError, match="batch=True"):
        densefield.refine(logits, np.ones((shape[0], channels, 64, 80)), kind="logits")


def test_a_detectors_masks_keep_their_axis_of_one_channel():
    _, image, logits = scene()
    masks = np.stack([logits[1], -logits[1]])
    expected = densefield.refine(masks, image, kind="logits", multilabel=True)
    found = densefield.refine(masks[:, None], np.stack([image]), kind="logits", multilabel=True)
    assert np.array_equal(found, expected[:, None])


def test_rectangles_are_not_taken_for_coarse_voxels():
    mask = np.zeros((128, 128), int)
    mask[20:40, 20:40] = mask[60:80, 60:100] = mask[100:120, 100:120] = 1
    assert blur_of(np.stack([1 - mask, mask]), mask, (0, 1), 1) == 0


@pytest.mark.parametrize("arrange", [lambda x: x[None], lambda x: x[:, None], lambda x: np.moveaxis(x, 0, -1)])
def test_a_coarse_array_may_be_laid_out_as_a_fine_one(tmp_path, arrange):
    _, image, logits = scene()
    np.save(tmp_path / "a.npy", arrange(logits))
    save(tmp_path / "image.png", image)
    files = tmp_path / "a.npy", tmp_path / "image.png"
    (result,) = densefield.refine_files(*files, kind="logits", out=tmp_path / "out.png", progress=False)
    assert result.was_upsampled
    expected = densefield.refine(logits, image, kind="logits").argmax(0)
    assert np.count_nonzero(densefield.read_image(result.path).data[0] != expected) <= 2
