"""Whatever the scan, `predict` gives the same result or the same refusal with tiles as without."""

import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from small_scans import save
from untrained import saved, untrained

import densefield
from densefield.preprocessing.intensities import Clipped, EightBit, NonZero

MODELS = {
    "3D": {"patch": (4, 8, 8), "spacing": (1.0, 1.0, 1.0), "unit": "mm"},
    "3D, masked": {"patch": (4, 8, 8), "masked": True, "normalization": (NonZero(),), "reference": "image"},
    "2D": {"patch": (8, 8), "spacing": (1.0, 1.0), "unit": "mm"},
    "2D, cropped": {"patch": (8, 8), "crop": (6, 9), "normalization": (Clipped(0.2, 0.8, 0.5, 0.2),)},
    "slices, cropped": {"patch": (8, 8), "slices": True, "crop": (10, 7)},
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    return cache(lambda name: untrained(tmp_path_factory.mktemp("model") / "run", **MODELS[name]))


def outcome(run, source, out, tile):
    """The labels and the probabilities, or else the message."""
    try:
        (path,) = densefield.predict(run, source, out=out, tile=tile, probabilities=True, progress=False)
    except ValueError as error:
        assert not [path for path in out.rglob("*") if path.is_file()]
        # Only a file that is read whole has its faulty voxels counted.
        return re.sub(r" in \d+ of [\d,]+ voxels", "", str(error))
    return densefield.read_image(path), densefield.read_image(out / "probabilities" / path.name)


def assert_agree(run, source, folder, tile):
    """Returns the two messages, if both refuse."""
    whole = outcome(run, source, folder / "whole", None)
    tiled = outcome(run, source, folder / "tiled", tile)
    if isinstance(whole, str) or isinstance(tiled, str):
        assert isinstance(whole, str), tiled
        assert isinstance(tiled, str), whole
        return whole, tiled
    for expected, found in zip(whole, tiled, strict=True):
        assert (found.data.shape, found.data.dtype) == (expected.data.shape, expected.data.dtype)
        assert (found.spacing, found.unit) == (expected.spacing, expected.unit)
        np.testing.assert_array_equal(found.affine, expected.affine)
    np.testing.assert_allclose(tiled[1].data, whole[1].data, atol=2e-3)
    second, best = np.sort(whole[1].data, axis=0)[-2:]
    is_clear = best - second > 4e-3
    np.testing.assert_array_equal(tiled[0].data[0][is_clear], whole[0].data[0][is_clear])
    return None, None


def write_case(folder, suffix, image, mask, spacing):
    files = {"image": image} if mask is None else {"image": image, "brain_mask": mask}
    for name, data in files.items():
        saved(folder / f"{name}{suffix}", data[None], spacing)
    (folder / "cases.csv").write_text(f"case,{','.join(files)}\none,{','.join(name + suffix for name in files)}\n")
    return folder / "cases.csv"


sides = st.sampled_from([1, 2, 7, 13, 18])


@settings(max_examples=30)
@given(
    model=st.sampled_from(list(MODELS)),
    shape=st.tuples(st.sampled_from([1, 2, 6]), sides, sides) | st.tuples(sides, sides),
    spacing=st.none() | st.tuples(*[st.sampled_from([1.0, 0.6, 1.7])] * 3),
    mask=st.sampled_from(["none", "partial"]),
    fault=st.sampled_from([None, None, None, "NaN", "empty mask", "coarse", "fine"]),
    suffix=st.sampled_from([".h5", ".nrrd"]),
    tile=st.integers(5, 20),
)
@example(model="2D, cropped", shape=(13, 18), spacing=None, mask="none", fault="NaN", suffix=".h5", tile=8)
@example(model="slices, cropped", shape=(2, 13, 18), spacing=None, mask="none", fault="NaN", suffix=".h5", tile=8)
@example(model="3D", shape=(2, 7, 7), spacing=None, mask="none", fault="empty mask", suffix=".h5", tile=5)
@example(model="3D", shape=(2, 2, 2), spacing=None, mask="none", fault="coarse", suffix=".h5", tile=5)
def test_whole_and_tiled_agree(run_of, model, shape, spacing, mask, fault, suffix, tile):
    image = np.random.default_rng(0).random(shape, np.float32)
    inside = None
    if mask == "partial":
        inside = np.zeros(shape, np.uint8)
        inside[..., : shape[-1] // 2 + 1] = 1
    if fault == "NaN":
        image.flat[-1] = np.nan  # beyond any crop and any mask
    elif fault == "empty mask":
        inside = np.zeros(shape, np.uint8)
    elif fault is not None:
        spacing = {"coarse": (30.0,) * 3, "fine": (0.01,) * 3}[fault]

    with TemporaryDirectory() as name:
        folder = Path(name)
        table = write_case(folder / "in", suffix, image, inside, spacing and spacing[-len(shape) :])
        whole, tiled = assert_agree(run_of(model), table, folder, tile)
    if fault in ("NaN", "empty mask"):
        assert whole is not None
    # With two faults, either may be the one that is reported.
    lacks_mask = MODELS[model].get("masked") and inside is None
    lacks_axis = len(MODELS[model]["patch"]) > sum(size > 1 for size in shape[:-2]) + 2
    lacks_size = "spacing" in MODELS[model] and spacing is None
    if fault is None or not (lacks_mask or lacks_axis or lacks_size):
        assert whole == tiled


@pytest.mark.parametrize("is_colour_model", [False, True])
def test_one_pixel_beyond_the_crop_decides_between_grey_and_colour_in_tiles_too(tmp_path, is_colour_model):
    if is_colour_model:
        run = untrained(tmp_path / "run", (8, 8), crop=(8, 8), normalization=(EightBit(128, 50),) * 3, colour=True)
        picture = np.full((20, 20), 100, np.uint16)
        picture[0, 0] = 300
    else:
        run = untrained(tmp_path / "run", (8, 8), crop=(8, 8))
        picture = np.full((20, 20, 3), 100, np.uint8)
        picture[0, 0, 0] = 200
    whole, tiled = assert_agree(run, save(tmp_path / "in/a.tif", picture), tmp_path, tile=8)
    assert "channel(s)" in whole
    assert whole == tiled
