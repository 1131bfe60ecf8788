"""Photos, stacks, crops and the ignore label, from files to predictions."""

from dataclasses import replace

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image as Picture
from scipy.ndimage import gaussian_filter

import densefield
from densefield.images.labels import read_labels
from densefield.preprocessing.intensities import NonZero, Raw
from densefield.preprocessing.pipeline import Preprocessing
from densefield.preprocessing.resampling import resample_sparse_classes
from densefield.training.patches import IGNORED, PatchSampler, Volume

QUICK = {"filters": 4, "levels": 2, "batch_size": 4, "learning_rate": 3e-2, "device": "cpu", "progress": False}


def blobs(shape, seed):
    return gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 3) > 0


def grey(mask):
    return (70 + 100 * mask + np.random.default_rng(0).normal(0, 10, mask.shape)).astype(np.uint8)


def dataset(folder, pairs, suffix):
    for number, pair in enumerate(pairs):
        for kind, array in zip(("images", "masks"), pair, strict=True):
            (path := folder / kind / f"{number}{suffix}").parent.mkdir(parents=True, exist_ok=True)
            if suffix == ".tif":
                tifffile.imwrite(path, array.astype(np.uint8))
            else:
                Picture.fromarray(array.astype(np.uint8)).save(path)
    return folder


def agreement(prediction, truth):
    return (prediction.data[0] == truth).mean()


@pytest.mark.parametrize("options", [{}, {"resize": (32, 32)}], ids=["own size", "resized"])
def test_photos_of_several_sizes_with_a_grey_one_among_them_train_and_predict(tmp_path, options):
    masks = [blobs((30 + 3 * seed, 44 - seed), seed) for seed in range(5)]
    images = [grey(masks[0]), *(np.dstack([grey(mask), grey(mask), grey(mask) // 2]) for mask in masks[1:])]
    data = dataset(tmp_path / "data", zip(images, (255 * mask for mask in masks), strict=True), ".png")
    model = densefield.train(data, tmp_path / "run", steps=80, **QUICK, **options)
    assert model.description.channel_names == ("red", "green", "blue")
    files = densefield.predict(tmp_path / "run", data / "images", out=tmp_path / "out", progress=False)
    assert all(agreement(read_labels(file), 255 * mask) > 0.9 for file, mask in zip(files, masks, strict=True))

    photo = densefield.read_image(data / "images" / "1.png")
    for rescaled in (photo.data * np.uint16(257), photo.data / 255):
        with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
            model.predict(replace(photo, data=rescaled))


@pytest.mark.parametrize("slices", [True, False])
def test_stacks_train_slice_by_slice_or_as_volumes(tmp_path, slices):
    masks = [blobs((12, 24, 28), seed) for seed in range(3)]
    data = dataset(tmp_path / "data", [(grey(mask), mask) for mask in masks[:2]], ".tif")
    model = densefield.train(data, tmp_path / "run", slices=slices, steps=80, **QUICK)
    assert model.network.settings.axes == (2 if slices else 3)

    # The model was trained with no spacing, so it has none to resample to.
    calibration = {"resolution": (2.0, 2.0), "metadata": {"spacing": 3.0, "unit": "um", "axes": "ZYX"}}
    tifffile.imwrite(tmp_path / "new.tif", grey(masks[2]), imagej=True, **calibration)
    (file,) = densefield.predict(
        tmp_path / "run", tmp_path / "new.tif", out=tmp_path / "out", probabilities=True, progress=False
    )
    assert agreement(read_labels(file), masks[2]) > 0.9
    assert read_labels(file).spacing == pytest.approx((3e-3, 5e-4, 5e-4))
    assert densefield.read_image(tmp_path / "out" / "probabilities" / "new.tif").data.shape == (2, 12, 24, 28)
    if slices:
        tifffile.imwrite(tmp_path / "one.tif", grey(masks[2])[5])
        assert agreement(model.predict(tmp_path / "one.tif").labels, masks[2][5]) > 0.9


def test_a_model_of_pictures_segments_a_stack_as_it_would_each_slice(tmp_path):
    stack = blobs((5, 24, 28), 0)
    data = dataset(tmp_path / "data", [(grey(stack)[z] + 10 * z, stack[z]) for z in range(5)], ".png")
    model = densefield.train(data, tmp_path / "run", steps=2, **QUICK)
    pictures = [densefield.read_image(path) for path in sorted((data / "images").iterdir())]
    tifffile.imwrite(tmp_path / "stack.tif", np.concatenate([picture.data for picture in pictures]))
    each = [model.predict(picture, probabilities=True).probabilities.data for picture in pictures]
    np.testing.assert_array_equal(
        model.predict(tmp_path / "stack.tif", probabilities=True).probabilities.data, np.stack(each, 1)
    )


@pytest.mark.parametrize(("ignored", "values"), [(255, (0, 1)), (0, (1, 2))])
def test_one_labelled_slice_in_twelve_teaches_the_rest(tmp_path, ignored, values):
    mask = blobs((12, 24, 28), 0)
    truth, sparse = np.array(values)[mask.astype(int)], np.full(mask.shape, ignored)
    sparse[4] = truth[4]
    data = dataset(tmp_path / "data", [(grey(mask), sparse)], ".tif")
    model = densefield.train(data, tmp_path / "run", slices=True, ignore_label=ignored, steps=80, **QUICK)
    assert sorted(model.description.label_values) == list(values)
    assert agreement(model.predict(data / "images" / "0.tif").labels, truth) > 0.85


def test_a_crop_warns_of_lost_foreground_and_leaves_the_rim_as_background(tmp_path):
    mask = blobs((40, 44), 0)
    data = dataset(tmp_path / "data", [(grey(mask), 7 * mask)], ".png")
    with pytest.warns(UserWarning, match="cuts off foreground in 1 case"):
        model = densefield.train(data, tmp_path / "run", crop=(24, 31), steps=80, **QUICK)
    prediction = model.predict(data / "images" / "0.png", probabilities=True)
    inner = np.zeros(mask.shape, bool)
    inner[8:32, 6:37] = True
    assert (prediction.labels.data[0] == 7 * mask)[inner].mean() > 0.9
    assert not prediction.labels.data[0][~inner].any()
    np.testing.assert_allclose(prediction.probabilities.data.sum(0), 1, atol=1e-5)


def test_ignored_voxels_keep_their_intensities_and_stay_in_the_crf():
    volume = Volume.of(np.full((1, 8, 8), 5, np.float32), np.full((8, 8), IGNORED, np.uint8))
    sampler = PatchSampler(
        patch_size=(8, 12), spacing=(1, 1), batch_size=1, seed=0, foreground_share=0, augmentation="none"
    )
    images, classes, inside = sampler.training_batch([volume], 0).on("cpu")
    assert (inside.sum(), images.sum()) == (64, 320)
    assert (classes == IGNORED).all()


def test_the_first_papers_augmentation_shifts_turns_and_flips_within_its_ranges():
    # Each voxel holds its own offset from the centre, so a patch shows where it came from.
    shape = (64, 90, 90)
    offsets = np.indices(shape, np.float32) - (np.array(shape, np.float32).reshape(3, 1, 1, 1) - 1) / 2
    volume = Volume.of(offsets, np.zeros(shape, np.uint8))
    options = {"spacing": (1, 1, 1), "batch_size": 1, "seed": 0, "foreground_share": 0, "augmentation": "posterior-crf"}
    sampler = PatchSampler(patch_size=shape, **options)
    centres = np.stack([sampler.training_batch([volume], step).images[0, :, 31:33, 44:46, 44:46] for step in range(60)])
    assert np.abs(centres.mean((2, 3, 4))).max(0) == pytest.approx((7, 24, 24), abs=1.01)
    along_x = centres[:, :, 0, 0, 1] - centres[:, :, 0, 0, 0]
    assert 20 < (along_x[:, 2] < 0).sum() < 40
    assert np.degrees(np.abs(np.arcsin(along_x[:, :2]))).max(0) == pytest.approx((5, 10), abs=1.1)


def test_a_tiffs_spacing_without_a_unit_is_not_taken_for_millimetres(tmp_path):
    mask = blobs((6, 24, 28), 0)
    data = dataset(tmp_path / "data", [(grey(mask), mask)], ".tif")
    tifffile.imwrite(data / "images" / "0.tif", grey(mask), imagej=True, metadata={"axes": "ZYX", "spacing": 4})
    assert densefield.train(data, tmp_path / "run", steps=1, **QUICK).description.preprocessing.spacing is None


def test_thick_sagittal_slices_are_trained_and_predicted_in_their_own_plane(tmp_path):
    mask = blobs((6, 24, 28), 0)  # left-right first
    for kind, array in (("images", grey(mask)), ("masks", mask.astype(np.uint8))):
        (tmp_path / kind).mkdir()
        nibabel.save(nibabel.Nifti1Image(array, np.diag([-6.0, 1, 1, 1])), tmp_path / kind / "a.nii")
    model = densefield.train(tmp_path, tmp_path / "run", slices=True, steps=80, **QUICK)
    assert (model.description.patch_size, model.description.preprocessing.spacing) == ((28, 24), (1, 1))
    assert agreement(model.predict(tmp_path / "images" / "a.nii").labels, mask.T) > 0.9


def test_shrinking_keeps_thin_scribbles():
    classes = np.full((400, 400), IGNORED, np.uint8)
    classes[3], classes[:, 205] = 0, 1
    small = resample_sparse_classes(classes, 2, (20, 20), IGNORED)
    assert (small[0, :10] == 0).all()
    assert (small[1:, 10] == 1).all()
    assert (small != IGNORED).sum() == 39


def test_resizing_averages_fine_texture_alike_in_a_stack_and_in_its_slices():
    noise = np.random.default_rng(0).standard_normal((1, 2, 128, 128), np.float32)
    shrink = Preprocessing(spacing=None, unit=None, normalization=(Raw(),), slices=True, resize=(16, 16))
    np.testing.assert_allclose(shrink(noise, None)[:, 1], shrink(noise[:, 1], None), atol=1e-6)
    assert shrink(noise, None).std() < 0.15


def test_non_zero_scaling_leaves_a_stripped_skull_out():
    assert NonZero()(np.array([0, 0, 10, 30], np.float32)).tolist() == [0, 0, -1, 1]


def test_the_first_papers_shifts_keep_a_small_patch_on_the_image():
    volume = Volume.of(np.ones((1, 20, 20, 20), np.float32), np.zeros((20, 20, 20), np.uint8))
    options = {
        "spacing": (1, 1, 1),
        "batch_size": 60,
        "seed": 0,
        "foreground_share": 0,
        "augmentation": "posterior-crf",
    }
    assert PatchSampler(patch_size=(8, 8, 8), **options).training_batch([volume], 0).images.flatten(1).any(1).all()


def test_slips_that_would_spoil_a_data_set_or_a_score_are_reported(tmp_path):
    mask = blobs((24, 28), 0)
    data = dataset(tmp_path / "data", [(grey(mask), mask)], ".png")
    Picture.open(png := data / "images" / "0.png").save(png.with_suffix(".jpg"))
    png.unlink()
    with pytest.warns(UserWarning, match="no label map holds the ignore label 7"):
        densefield.train(data, tmp_path / "run", steps=1, ignore_label=7, **QUICK)
    with pytest.raises(ValueError, match="holds inputs"):
        densefield.predict(tmp_path / "run", data / "images", out=data / "images")
    with pytest.raises(FileExistsError, match="would hide"):
        densefield.simulate([data / "masks" / "0.png"], data)
    Picture.fromarray(np.dstack([0 * mask] * 3 + [255 * mask]).astype(np.uint8)).save(tmp_path / "alpha.png")
    with pytest.raises(ValueError, match="drawn in its transparency"):
        read_labels(tmp_path / "alpha.png")
