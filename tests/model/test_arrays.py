"""`Model.predict` takes arrays, and gives what it gives for a file with those voxels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from small_scans import save
from untrained import blobs, saved, untrained

import densefield
from densefield.preprocessing.intensities import EightBit, Raw

SPACING = (2.0, 1.0, 1.5)
VOLUME = (blobs((5, 12, 14)) * 100).round()[None]
PHOTO = (blobs((3, 20, 24)) * 255).astype(np.uint8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return densefield.load(untrained(tmp_path_factory.mktemp("model") / "run", spacing=(1.0,) * 3, unit="mm"))


@pytest.fixture(scope="module")
def colour_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "run"
    return densefield.load(untrained(folder, (16, 16), normalization=(EightBit(128, 50),) * 3, colour=True))


def scores(model, *arguments, **options):
    return model.predict(*arguments, probabilities=True, **options).probabilities.data


LAYOUTS = {
    "float32": lambda array: array,
    "float64": lambda array: array.astype(np.float64),
    "big-endian": lambda array: array.astype(">i2"),
    "Fortran": np.asfortranarray,
    "reversed": lambda array: array[..., ::-1].copy()[..., ::-1],
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "tensor with gradients": lambda array: torch.tensor(array, requires_grad=True),
    "bfloat16": lambda array: torch.tensor(array).bfloat16(),
    "uint8 tensor": lambda array: torch.tensor(array).byte(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_gives_what_its_file_gives(model, tmp_path, layout):
    expected = model.predict(saved(tmp_path / "a.h5", VOLUME, SPACING), probabilities=True)
    found = model.predict(LAYOUTS[layout](VOLUME), SPACING, probabilities=True)
    assert found.labels.data.shape == VOLUME.shape
    assert (found.labels.spacing, found.labels.unit) == (SPACING, "mm")
    np.testing.assert_array_equal(found.labels.data, expected.labels.data)
    np.testing.assert_array_equal(found.probabilities.data, expected.probabilities.data)


def test_the_callers_arrays_are_not_changed(tmp_path):
    model = densefield.load(untrained(tmp_path / "run", normalization=(Raw(),), masked=True))
    array, mask = VOLUME.copy(), VOLUME[0] > 50
    model.predict(array, mask=mask, probabilities=True)
    np.testing.assert_array_equal(array, VOLUME)
    np.testing.assert_array_equal(mask, VOLUME[0] > 50)


def test_a_mask_may_be_an_array_a_tensor_or_a_file(model, tmp_path):
    inside = VOLUME > 50
    expected = scores(model, VOLUME, SPACING, mask=saved(tmp_path / "mask.tif", inside.astype(np.uint8)))
    assert (expected[0][~inside[0]] == 1).all()
    for mask in (inside, inside[0], torch.tensor(inside[0]) * 0.5):
        np.testing.assert_array_equal(scores(model, VOLUME, SPACING, mask=mask), expected)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (VOLUME[0], {"spacing": SPACING}, r"shape \(5, 12, 14\).*takes \(1, z, y, x\).*array\[None\]"),
        (VOLUME[None], {}, r"takes \(1, z, y, x\).*batch"),
        (np.moveaxis(VOLUME, 0, -1), {}, r"takes \(1, z, y, x\).*moveaxis"),
        (VOLUME.repeat(2, axis=0), {}, r"takes \(1, z, y, x\)"),
        (VOLUME[:, 0], {}, r"takes \(1, z, y, x\)"),
        (VOLUME[:, :0], {}, "empty"),
        (VOLUME.astype(complex), {}, "dtype complex128; expected integers"),
        (None, {}, "dtype object; expected integers"),
        (VOLUME.astype(float) * 1e300, {}, "NaN or infinite"),
        (VOLUME, {"spacing": (1, 1)}, "Expected 3 sizes"),
        (VOLUME, {"spacing": (1, 0, 1)}, "above zero"),
        (VOLUME, {"spacing": 1.0}, "Expected 3 sizes"),
        (VOLUME, {"mask": np.ones((5, 12))}, r"mask has shape \(5, 12\)"),
        (VOLUME, {"mask": VOLUME * np.nan}, "mask holds NaN"),
        (VOLUME, {"mask": VOLUME * 0}, "empty brain mask"),
    ],
)
def test_a_wrong_array_is_refused_with_what_was_expected(model, array, options, message):
    with pytest.raises(ValueError, match=message):
        model.predict(array, **options)


def test_spacing_states_what_a_file_does_not(model, tmp_path):
    path = saved(tmp_path / "plain.tif", VOLUME)
    expected = scores(model, VOLUME, SPACING)
    with pytest.raises(ValueError, match=r"no voxel size.*--voxel-size, or spacing="):
        model.predict(path)
    for source in (path, densefield.read_image(path)):
        np.testing.assert_array_equal(scores(model, source, SPACING), expected)
    densefield.write_image(tmp_path / "labels.tif", model.predict(path, SPACING).labels)
    assert densefield.read_image(tmp_path / "labels.tif").spacing == pytest.approx(SPACING)


@pytest.mark.parametrize("name", ["a.tif", "a.nii"])
def test_spacing_may_repeat_what_a_file_states_but_not_contradict_it(model, tmp_path, name):
    path = saved(tmp_path / name, VOLUME, SPACING)
    np.testing.assert_array_equal(scores(model, path, SPACING), scores(model, path))
    with pytest.raises(ValueError, match=r"spacing is \(1.0, 1.0, 1.0\), but the image states .*\(2.0, 1.0, 1.5\)"):
        model.predict(path, (1, 1, 1))


def test_a_model_of_photos_takes_colour_and_grey_arrays(colour_model, tmp_path):
    colour, grey = save(tmp_path / "a.png", np.moveaxis(PHOTO, 0, -1)), save(tmp_path / "b.png", PHOTO[0])
    np.testing.assert_array_equal(scores(colour_model, PHOTO), scores(colour_model, colour))
    np.testing.assert_array_equal(scores(colour_model, PHOTO[:1]), scores(colour_model, grey))
    with pytest.raises(ValueError, match=r"takes \(3, y, x\).*moveaxis"):
        colour_model.predict(np.moveaxis(PHOTO, 0, -1))
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        colour_model.predict(PHOTO / 255)


@pytest.mark.parametrize("training", [False, True])
def test_threads_share_a_model_and_leave_it_as_it_was(tmp_path, training):
    model = densefield.load(untrained(tmp_path / "run"))
    expected = scores(model, VOLUME)
    model.train(training)
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: scores(model, VOLUME), range(6)):
            np.testing.assert_allclose(found, expected, atol=1e-5)
    assert model.training == training
    np.testing.assert_array_equal(scores(model.eval(), VOLUME), expected)
