"""A tiled prediction is the whole one, down to its probabilities."""

import numpy as np
import pytest
import SimpleITK
import tifffile
import torch
from result_folders import results_in
from small_scans import save
from spies import spying
from tiled_results import PICTURE, VOLUME, assert_same, both_ways
from untrained import blobs, saved, untrained

import densefield
from densefield import read_image
from densefield.images.label_codes import as_code
from densefield.model import tile_plan as regions
from densefield.prediction import tiles as predicting
from densefield.preprocessing.intensities import Clipped, EightBit, NonZero, PerImage
from densefield.tiling import runner


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("model") / "run")


@pytest.mark.parametrize("suffix", [".ome.zarr", ".h5", ".tif", ".nrrd"])
def test_tiles_give_the_whole_result_in_the_inputs_format_and_scale(run, tmp_path, suffix):
    source = saved(tmp_path / f"in/scan{suffix}", blobs(VOLUME)[None], (0.004, 0.002, 0.002))
    labels = assert_same(run, source, tmp_path, tile=28)
    assert (tmp_path / f"tiled/scan{suffix}").exists()
    assert labels.spacing == pytest.approx((0.004, 0.002, 0.002))


def test_without_its_halo_a_tile_would_differ(run, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "reach", lambda *_: (0, 0, 0))
    (_, _, whole), (_, _, tiled) = both_ways(run, saved(tmp_path / "in/a.tif", blobs(VOLUME)[None]), tmp_path, 28)
    assert np.abs(whole.data - tiled.data).max() > 0.02


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"patch": (15, 21)},
        {"patch": (128, 16)},
        {"reference": "image", "normalization": (NonZero(),)},
        {"reference": "features", "level": "d1", "normalization": (Clipped(0.2, 0.8, 0.5, 0.2),)},
        {"spacing": (0.7, 1.6), "unit": "mm"},
        {"crop": (31, 40)},
        {"crop": (60, 60), "resize": (24, 24)},
        {"labels": (0, 255, 1000)},
        {"labels": (0, as_code("#ff0000"), as_code("#00ff80"))},
    ],
    ids=str,
)
def test_a_picture_is_tiled_under_any_preprocessing(tmp_path, model):
    picture = blobs(PICTURE) * (blobs(PICTURE, 1) > 0.3)
    source = saved(tmp_path / "in/a.tif", picture[None], (1.0, 1.0))
    assert_same(untrained(tmp_path / "run", **{"patch": (16, 16)} | model), source, tmp_path, tile=27)


def test_a_resampled_scan_that_is_stored_turned_comes_back_on_its_own_grid(tmp_path):
    run = untrained(tmp_path / "run", spacing=(1.5, 1.0, 1.4), unit="mm")
    affine = np.array([[0, -1.0, 0, 9], [0, 0, 2, -3], [0.9, 0, 0, 5], [0, 0, 0, 1]])
    assert_same(run, save(tmp_path / "in/a.nii.gz", blobs((12, 30, 34)), affine), tmp_path)


def test_an_hdf5_file_that_itk_placed_is_turned_like_any_scan(run, tmp_path):
    (tmp_path / "in").mkdir()
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(blobs((8, 20, 30))), tmp_path / "in/a.h5")
    assert_same(run, tmp_path / "in/a.h5", tmp_path)


@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize("name", ["a.ome.zarr", "a.nii"])
def test_a_2d_model_takes_a_stack_slice_by_slice(tmp_path, slices, name):
    stack = blobs((5, 30, 41)) * np.arange(1, 6, dtype=np.float32)[:, None, None]
    turned = np.array([[0, -1.0, 0, 0], [1, 0, 0, 0], [0, 0, -3, 0], [0, 0, 0, 1]])
    path = tmp_path / "in" / name
    source = save(path, stack, turned) if name.endswith(".nii") else saved(path, stack[None])
    assert_same(untrained(tmp_path / "run", (16, 16), slices=slices), source, tmp_path, tile=24)


def test_a_folder_of_slices_becomes_one_stack(run, tmp_path):
    (tmp_path / "in/scan").mkdir(parents=True)
    for index, picture in enumerate(blobs((9, 20, 40))):
        tifffile.imwrite(tmp_path / f"in/scan/slice_{index}.tif", picture, compression="zlib")
    assert assert_same(run, tmp_path / "in/scan", tmp_path).data.shape == (1, 9, 20, 40)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("suffix", [".h5", ".nrrd"])
def test_channels_and_a_brain_mask_come_from_files_of_their_own(tmp_path, masked, suffix):
    run = untrained(tmp_path / "run", (16, 16), normalization=(PerImage(), NonZero()), masked=masked)
    inside = np.zeros(PICTURE, np.uint8)
    inside[5:40, 10:] = 1
    for name, data in (("a", blobs(PICTURE)), ("b", blobs(PICTURE, 1)), ("brain", inside)):
        saved(tmp_path / f"in/{name}{suffix}", data[None])
    table = tmp_path / "in/cases.csv"
    table.write_text(f"case,a,b,brain_mask\none,a{suffix},b{suffix},brain{suffix}\n")
    assert not assert_same(run, table, tmp_path, tile=27).data[0][inside == 0].any()


def test_a_grey_photo_suits_a_colour_model_in_tiles_too(tmp_path):
    run = untrained(tmp_path / "run", (16, 16), normalization=(EightBit(128, 50),) * 3, colour=True)
    assert_same(run, save(tmp_path / "in/a.png", (blobs(PICTURE) * 255).astype(np.uint8)), tmp_path, tile=40)


def test_a_nearly_constant_image_is_scaled_by_all_its_voxels(tmp_path):
    picture = np.full(PICTURE, 7, np.uint8)
    picture[10:14, 20:26], picture[50:52, 70:74] = 200, 0
    source = saved(tmp_path / "in/a.tif", picture[None])
    assert_same(untrained(tmp_path / "run", (16, 16), reference="image"), source, tmp_path, tile=40)


@pytest.mark.parametrize("name", ["a.tif", "a.nii.gz"])
@pytest.mark.parametrize("tile", [None, 40])
def test_format_zarr_writes_ome_zarr_with_the_inputs_scale(run, tmp_path, name, tile):
    source = saved(tmp_path / "in" / name, blobs((8, 12, 50))[None], (3.0, 0.5, 0.25))
    (path,) = densefield.predict(run, source, out=tmp_path / "out", format="Zarr", tile=tile, progress=False)
    assert path.name == "a.ome.zarr"
    assert read_image(path).spacing == pytest.approx((3.0, 0.5, 0.25))
    np.testing.assert_array_equal(read_image(path).data, densefield.load(run).predict(source).labels.data)


def test_a_scan_that_would_not_fit_is_tiled_unasked(run, tmp_path, monkeypatch):
    source = saved(tmp_path / "in/a.h5", blobs((8, 12, 200))[None])
    expected, tiles = densefield.load(run).predict(source).labels.data, []
    monkeypatch.setattr(runner, "memory_limit", lambda: 4_000_000)
    work = predicting.PredictionTask.__call__
    monkeypatch.setattr(
        predicting.PredictionTask, "__call__", lambda self, tile: tiles.append(tile) or work(self, tile)
    )
    (path,) = densefield.predict(run, source, out=tmp_path / "out", progress=False)
    assert len(tiles) > 1
    np.testing.assert_array_equal(read_image(path).data, expected)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.ones((2, 8, 12, 12), np.float32), {"tile": 8}, "2 channel"),
        (np.ones((1, 12, 12), np.float32), {"tile": 8}, "is 2D"),
        (np.pad([[[[np.nan]]]], [(0, 0), (7, 0), (3, 8), (20, 1)]), {"tile": 8}, r"NaN .* voxel \(7, 3, 20\)"),
        (np.ones((1, 8, 12, 12), np.float32), {"tile": 0}, "tile is 0"),
        (np.ones((1, 101, 101, 101), np.uint8), {"tile": 1}, "1,030,301 tiles"),
        (np.ones((1, 8, 12, 12), np.float32), {"format": "gif"}, "format is 'gif'; expected one of zarr"),
        (np.ones((1, 8, 12, 12), np.float32), {"format": "png", "tile": 8}, "PNG"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(run, tmp_path, data, options, message):
    source = saved(tmp_path / "in/a.h5", data)
    with pytest.raises(ValueError, match=message):
        densefield.predict(run, source, out=tmp_path / "out", progress=False, **options)
    assert not list(tmp_path.glob("out/*"))


def test_running_out_of_memory_goes_on_in_smaller_tiles(run, tmp_path):
    source = saved(tmp_path / "in/a.tif", blobs((8, 20, 150))[None])
    expected, widths = densefield.load(run).predict(source).labels.data, []

    def fail_if_wide(_, __, logits, *___, **____):
        widths.append(logits.shape[-1])
        if logits.shape[-1] > 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with spying(densefield.DenseCRF, "forward", fail_if_wide):
        (path,) = densefield.predict(run, source, out=tmp_path / "out", progress=False)
    assert widths[0] == 150
    assert any(128 < width < 150 for width in widths)
    assert np.mean(read_image(path).data != expected) < 2e-4
    assert results_in(tmp_path / "out") == [path]


def test_running_out_of_memory_late_keeps_the_finished_tiles(run, tmp_path, thread_count):
    thread_count(1)
    source, calls = saved(tmp_path / "in/a.tif", blobs((8, 20, 200))[None]), []

    def fail_once(*_, **__):
        calls.append(1)
        if len(calls) == 4:
            raise MemoryError

    with spying(densefield.DenseCRF, "forward", fail_once):
        with pytest.raises(ValueError, match="out of memory"):
            densefield.predict(run, source, out=tmp_path / "out", tile=40, progress=False)
        densefield.predict(run, source, out=tmp_path / "out", tile=40, progress=False)
    assert len(calls) == 5 + 1
