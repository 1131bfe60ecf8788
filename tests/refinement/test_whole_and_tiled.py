"""Arrays, whole files and tiles agree in shape, values and errors, however the prediction is stored."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from result_folders import results_in
from scipy.special import softmax
from speckle import ball, speckled

from densefield import read_image, refine, refine_files
from densefield.refinement import axes, inputs
from densefield.refinement.inputs import PredictedCase, open_prediction
from densefield.refinement.refiner import FixedLogitsCRF
from densefield.tiling import job

MASKS = ["none", "top rows", "middle rows", "columns", "all but a corner", "slices", "everything"]
FORMS = {
    "probabilities": "probabilities",
    "bytes": "probabilities",
    "logs": "logits",
    "logits": "logits",
    "labels": "labels",
}


def mask_of(name, shape):
    """1 where the prediction is kept, and 0 where it is empty."""
    mask = np.ones(shape, np.float32)
    rows, columns = shape[-2:]
    if name == "top rows":
        mask[..., : rows * 2 // 3, :] = 0
    elif name == "middle rows":
        mask[..., 1:-1, :] = 0
    elif name == "columns":
        mask[..., : columns * 2 // 3] = 0
    elif name == "all but a corner":
        mask[..., :-2, :] = mask[..., :-2] = 0
    elif name == "slices":
        mask[:-1] = 0
    elif name == "everything":
        mask[...] = 0
    return mask


def prediction_of(form, channels, shape, mask, seed=0):
    """(channels, *shape), where one channel is the foreground. A label map always has one."""
    logits = 2 * np.random.default_rng(seed).normal(size=(max(channels, 2), *shape)).astype(np.float32)
    probabilities = softmax(logits, axis=0)
    values = {
        "probabilities": probabilities,
        "bytes": np.rint(255 * probabilities),
        "logs": np.log(probabilities),
        "logits": logits,
        "labels": 3 * logits.argmax(0)[None],
    }[form][-channels:]
    return (values * mask_of(mask, shape)).astype(np.uint8 if form in ("bytes", "labels") else np.float32)


def write_tiff(path, prediction, *, channels_last, metadata, **options):
    """`metadata` is "named" axes, tifffile's "shape" alone, or "none"."""
    letters = "CZYX" if prediction.ndim == 4 else "CYX"
    if len(prediction) == 1:
        prediction, letters = prediction[0], letters[1:]
    elif channels_last:
        prediction, letters = np.moveaxis(prediction, 0, -1), letters[1:] + "C"
    content = {"named": {"axes": letters}, "shape": {}, "none": None}[metadata]
    tifffile.imwrite(path, prediction, photometric="minisblack", metadata=content, **options)
    return path


@dataclass
class Outcome:
    probabilities: np.ndarray | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()


def outcome_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return Outcome(run(), warnings=tuple(str(warning.message) for warning in caught))
        except ValueError as error:
            return Outcome(error=str(error).removeprefix("case p: "))


def assert_agree(outcome, expected):
    assert (outcome.error, outcome.warnings) == (expected.error, expected.warnings)
    if not expected.error:
        assert outcome.probabilities.shape == expected.probabilities.shape
        np.testing.assert_allclose(outcome.probabilities, expected.probabilities, atol=1e-3)


@settings(max_examples=60)
@given(
    shape=st.one_of(
        st.tuples(st.integers(5, 30), st.integers(5, 30)),
        st.tuples(st.integers(5, 8), st.integers(5, 18), st.integers(5, 18)),
    ),
    form=st.sampled_from(list(FORMS)),
    channels=st.integers(1, 5),
    channels_last=st.booleans(),
    metadata=st.sampled_from(["named", "shape", "none"]),
    mask=st.sampled_from(MASKS),
    bad_value=st.sampled_from([None, None, None, np.nan, np.inf, 1.7, -0.5]),
    with_image=st.booleans(),
    tile=st.integers(16, 32),
    seed=st.integers(0, 99),
)
def test_arrays_whole_files_and_tiles_agree(
    shape, form, channels, channels_last, metadata, mask, bad_value, with_image, tile, seed
):
    prediction = prediction_of(form, channels, shape, mask, seed)
    is_spoiled = bad_value is not None and prediction.dtype.kind == "f"
    if is_spoiled:
        prediction.flat[np.random.default_rng(seed).integers(prediction.size)] = bad_value
    image = np.random.default_rng(seed).integers(256, size=(1, *shape), dtype=np.uint8) if with_image else None
    options = {"kind": FORMS[form]}
    if form == "labels":
        options["label_values"] = tuple(range(0, 3 * max(channels, 2), 3))

    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        # Small batches, so that even these files are measured in several parts.
        patch.setattr(job, "_VALUES_IN_BATCH", 600)
        patch.setattr(axes, "_VALUES_AT_ONCE", 600)
        folder = Path(name)
        path = write_tiff(folder / "p.tif", prediction, channels_last=channels_last, metadata=metadata)
        scan = write_tiff(folder / "i.tif", image, channels_last=False, metadata="named") if with_image else None

        def from_files(out, tile):
            (result,) = refine_files(path, scan, out=out, tile=tile, probabilities=True, progress=False, **options)
            probabilities = read_image(out / "probabilities" / result.path.name).data
            assert read_image(result.path).data.shape == (1, *probabilities.shape[1:])
            return probabilities

        whole = outcome_of(lambda: from_files(folder / "whole", None))
        tiled = outcome_of(lambda: from_files(folder / "tiled", tile))
    assert_agree(tiled, whole)

    # Only names, an image or sound probabilities tell the file's axes. An array's are told by their order.
    spacing = (1,) * len(shape)
    shows_axes = with_image or (form == "probabilities" and mask != "everything" and not is_spoiled)
    keeps_shape = metadata == "shape" or (metadata == "none" and len(shape) == 2)
    if metadata == "named" or (shows_axes and keeps_shape):
        assert_agree(whole, outcome_of(lambda: refine(prediction, image, spacing=spacing, **options)))


@pytest.mark.parametrize("mask", MASKS[:-1])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("form", "shape"),
    [("probabilities", (20, 24)), ("bytes", (20, 24)), ("logs", (20, 24)), ("probabilities", (6, 9, 8))],
)
def test_empty_regions_do_not_hide_the_classes(tmp_path, monkeypatch, form, shape, channels_last, mask):
    monkeypatch.setattr(axes, "_VALUES_AT_ONCE", 100)
    prediction = prediction_of(form, 3, shape, mask)
    path = write_tiff(tmp_path / "p.tif", prediction, channels_last=channels_last, metadata="shape")
    for is_large in (None, lambda *_: True):
        opened = open_prediction(PredictedCase("p", path), FORMS[form], is_large).prediction
        np.testing.assert_array_equal(opened.read().data, prediction)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("mask", ["none", "all but a corner"])
@pytest.mark.parametrize(
    ("channels", "shape", "channels_last"),
    [
        (1, (30, 40, 50), False),
        (3, (100, 120), False),
        (5, (100, 120), True),
        (2, (20, 40, 50), False),
        (5, (20, 40, 50), True),
    ],
)
def test_a_large_file_is_read_in_parts_to_decide_its_axes(
    tmp_path, monkeypatch, channels, shape, channels_last, mask, compression
):
    prediction = prediction_of("probabilities", channels, shape, mask)
    options = {"channels_last": channels_last, "metadata": "shape", "compression": compression, "rowsperstrip": 20}
    path = write_tiff(tmp_path / "p.tif", prediction, **options)
    sizes = []

    def view(voxels, window, view=axes.view):
        values = view(voxels, window)
        sizes.append(values.size)
        return values

    monkeypatch.setattr(axes, "view", view)
    monkeypatch.setattr(axes, "_VALUES_AT_ONCE", 2000)
    monkeypatch.delattr(inputs, "read_unnamed")
    monkeypatch.delattr(inputs, "read_image")
    opened = open_prediction(PredictedCase("p", path), "probabilities", lambda *_: True).prediction
    assert opened.voxels.shape == prediction.shape
    assert 0 < max(sizes) <= prediction.size / 4


def test_one_channel_saved_as_three_is_told_by_every_voxel(tmp_path, monkeypatch):
    monkeypatch.setattr(axes, "_VALUES_AT_ONCE", 100)
    colours = np.moveaxis(prediction_of("bytes", 3, (20, 24), "all but a corner"), 0, -1)
    for stored, channels in ((colours, 3), (colours[..., [1, 1, 1]], 1)):
        tifffile.imwrite(tmp_path / "p.tif", stored, photometric="rgb")
        for is_large in (None, lambda *_: True):
            opened = open_prediction(PredictedCase("p", tmp_path / "p.tif"), "probabilities", is_large).prediction
            np.testing.assert_array_equal(opened.read().data, np.moveaxis(stored, -1, 0)[:channels])


def test_unknown_voxels_are_filled_in_one_tile_that_leaves_no_scratch_files(tmp_path, monkeypatch):
    monkeypatch.delattr(job.TiledJob, "__init__")
    labels = np.full((1, 20, 60), 9, np.uint8)
    labels[..., :4], labels[..., -4:] = 0, 1
    path = write_tiff(tmp_path / "p.tif", labels, channels_last=False, metadata="named")
    (result,) = refine_files(path, out=tmp_path / "out", kind="labels", unknown=9, progress=False)
    assert results_in(tmp_path / "out") == [result.path]
    np.testing.assert_array_equal(read_image(result.path).data[0], refine(labels, kind="labels", unknown=9).argmax(0))


@pytest.mark.parametrize("tile", [None, 16])
def test_an_image_that_is_not_finite_is_refused(tmp_path, tile):
    prediction = prediction_of("probabilities", 2, (20, 24), "none")
    image = prediction[:1].copy()
    image[0, 17, 19] = np.nan
    path = write_tiff(tmp_path / "p.tif", prediction, channels_last=False, metadata="named")
    scan = write_tiff(tmp_path / "i.tif", image, channels_last=False, metadata="named")
    with pytest.raises(ValueError, match="has NaN or infinite values"):
        refine_files(path, scan, out=tmp_path / "out.tif", tile=tile, progress=False)


def test_the_trial_that_chose_the_defaults_is_not_run_again(monkeypatch):
    solves = []

    def solve(*arguments, solve=FixedLogitsCRF.solve):
        solves.append(solve(*arguments))
        return solves[-1]

    monkeypatch.setattr(FixedLogitsCRF, "solve", solve)
    refine(speckled(ball((40, 48))))
    assert len(solves) == 1
