"""A tiled refinement is the whole one, with the same checks and the same defaults."""

import numpy as np
import pytest
import tifffile
from result_folders import results_in
from small_scans import save
from untrained import blobs, saved

from densefield import read_image, refine_files
from densefield.images import guards
from densefield.images.guards import TooLarge
from densefield.refinement import cases, inputs, plan, refiner
from densefield.refinement import tiles as refining
from densefield.simulation.corruption import Corruption, corrupt
from densefield.tiling import job, runner

VOLUME, PICTURE = (20, 36, 50), (90, 110)


def noisy(shape, seed=0):
    """A foreground probability, and the 8-bit image that it came from."""
    field = blobs(shape, seed)
    image = corrupt(np.uint8(255) * (field > np.median(field)), Corruption(), np.random.default_rng(seed))
    return (0.1 + 0.8 * image / 255).astype(np.float32), image


def refined(prediction, image, out, **options):
    (result,) = refine_files(prediction, image, out=out, probabilities=True, progress=False, **options)
    (scores,) = (out / "probabilities").iterdir()
    assert sorted(entry.name for entry in results_in(out)) == sorted([result.path.name, "probabilities"])
    return result, read_image(result.path), read_image(scores)


def assert_same(prediction, image, folder, tile=24, **options):
    whole, labels, scores = refined(prediction, image, folder / "whole", **options)
    tiled, tiled_labels, tiled_scores = refined(prediction, image, folder / "tiled", tile=tile, **options)
    assert whole.changed > 0
    assert (tiled.path.name, tiled.changed, tiled.voxels) == (whole.path.name, whole.changed, whole.voxels)
    assert tiled.settings == whole.settings
    assert (tiled_labels.spacing, tiled_labels.data.dtype) == (labels.spacing, labels.data.dtype)
    np.testing.assert_array_equal(tiled_labels.affine, labels.affine)
    np.testing.assert_array_equal(tiled_labels.data, labels.data)
    np.testing.assert_allclose(tiled_scores.data, scores.data, atol=1e-3)
    return tiled_labels


@pytest.mark.parametrize("suffix", [".ome.zarr", ".h5", ".tif", ".nrrd"])
def test_tiles_give_the_whole_result_in_each_format(tmp_path, suffix):
    probability, image = noisy(VOLUME)
    prediction = saved(tmp_path / f"in/p{suffix}", probability[None])
    scan = saved(tmp_path / f"in/i{suffix}", image[None], (2.0, 1.0, 1.0))
    if suffix == ".nrrd":
        prediction = saved(prediction, probability[None], (2.0, 1.0, 1.0))
    assert assert_same(prediction, scan, tmp_path).spacing == (2.0, 1.0, 1.0)


@pytest.mark.parametrize(
    ("kind", "convert", "options"),
    [
        ("probabilities", lambda p: np.stack([1 - p, 0.7 * p, 0.3 * p]), {"label_values": (0, 7, 300)}),
        ("probabilities", lambda p: np.rint(255 * p).astype(np.uint8)[None], {"threshold": 0.4}),
        ("probabilities", lambda p: p[None], {"reference": "posterior", "normalize": "symmetric", "iterations": 8}),
        ("probabilities", lambda p: p[None], {"spacing": (0.5, 2.0), "position_sigma": 3, "feature_sigma": 60}),
        ("logits", lambda p: np.log(p / (1 - p))[None], {}),
        # Most tiles lack the label 900, and each must still count it as a class.
        ("labels", lambda p: np.where(np.indices(p.shape).sum(0) < 9, 900, 5 * (p > 0.5))[None].astype("f4"), {}),
    ],
)
def test_every_kind_of_prediction_is_tiled(tmp_path, kind, convert, options):
    probability, image = noisy(PICTURE)
    prediction, scan = saved(tmp_path / "in/p.h5", convert(probability)), saved(tmp_path / "in/i.tif", image[None])
    assert_same(prediction, scan, tmp_path, tile=40, kind=kind, **options)


@pytest.mark.parametrize(
    "stored",
    [
        lambda p, volume: volume,
        lambda p, volume: np.stack([1 - volume, volume]),
        lambda p, volume: np.stack([1 - volume, volume], axis=-1),
        lambda p, volume: np.stack([1 - p, p]),
        lambda p, volume: np.stack([1 - p, p], axis=-1),
    ],
    ids=["ZYX", "CZYX", "ZYXC", "CYX", "YXC"],
)
def test_a_tiff_that_names_no_axes_means_the_same_in_tiles(tmp_path, stored):
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/p.tif", stored(noisy(PICTURE)[0], noisy((9, 20, 40))[0]), photometric="minisblack")
    assert_same(tmp_path / "in/p.tif", None, tmp_path)


@pytest.mark.parametrize("form", ["logits", "three samples"])
def test_axes_that_a_file_names_are_trusted_without_reading_it_whole(tmp_path, monkeypatch, form):
    monkeypatch.delattr(inputs, "read_image")
    monkeypatch.delattr(cases.LazyImage, "view")
    if form == "logits":
        probability = noisy(VOLUME)[0]
        path = saved(tmp_path / "p.ome.zarr", np.log(probability / (1 - probability))[None])
    else:
        probability, path = noisy(PICTURE)[0], tmp_path / "p.tif"
        classes = np.stack([1 - probability, 0.6 * probability, 0.4 * probability], axis=-1)
        tifffile.imwrite(path, classes, photometric="rgb", metadata={"axes": "YXC"})
    kind = "logits" if form == "logits" else "probabilities"
    (result,) = refine_files(path, out=tmp_path / "out.tif", kind=kind, tile=64, progress=False)
    assert read_image(result.path).data.shape == (1, *probability.shape)


@pytest.mark.parametrize("tile", [None, 16])
def test_unnamed_logits_whose_classes_may_be_last_need_their_axes(tmp_path, tile):
    tifffile.imwrite(tmp_path / "p.tif", np.random.default_rng(0).normal(size=(6, 20, 24, 3)), photometric="rgb")
    options = {"out": tmp_path / "out.tif", "kind": "logits", "tile": tile, "progress": False}
    with pytest.raises(ValueError, match="classes may come last"):
        refine_files(tmp_path / "p.tif", **options)
    (result,) = refine_files(tmp_path / "p.tif", axes="ZYXC", **options)
    assert read_image(result.path).data.shape == (1, 6, 20, 24)


def test_a_huge_array_with_no_axes_asks_for_them(tmp_path, monkeypatch):
    np.save(tmp_path / "p.npy", noisy(PICTURE)[0])
    monkeypatch.setattr(guards, "memory_limit", lambda: 30_000)
    with pytest.raises(ValueError, match="give --axes"):
        refine_files(tmp_path / "p.npy", out=tmp_path / "out.npy", progress=False)


def test_a_reach_that_leaves_tiles_all_halo_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "memory_limit", lambda: 1_500_000)
    prediction = saved(tmp_path / "p.h5", noisy((300, 300))[0][None])
    with pytest.raises(ValueError, match=r"times the work\. The CRF reaches too far"):
        refine_files(prediction, out=tmp_path / "out.h5", position_sigma=10, progress=False)


def test_a_turned_scan_comes_back_on_its_own_grid(tmp_path):
    affine = np.array([[0, -1.0, 0, 9], [0, 0, 2, -3], [0.9, 0, 0, 5], [0, 0, 0, 1]])
    files = [save(tmp_path / f"in/{name}.nii", data, affine) for name, data in zip("pi", noisy(VOLUME), strict=True)]
    assert_same(*files, tmp_path)


def test_an_input_that_is_dear_to_read_in_tiles_is_copied_first(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(job, "_VALUES_IN_BATCH", 20_000)
    monkeypatch.setitem(refining._TYPICAL_READ, 3, 8)
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/p.tif", noisy((6, 90, 110))[0], compression="zlib", photometric="minisblack")
    assert_same(tmp_path / "in/p.tif", None, tmp_path, tile=32)
    refine_files(tmp_path / "in/p.tif", out=tmp_path / "again.tif", tile=32)
    assert "Copying the input: 3" in capsys.readouterr().err


@pytest.mark.parametrize("module", [runner, refiner], ids=["by its size", "by its lattice"])
def test_a_case_that_would_not_fit_is_tiled_unasked(tmp_path, monkeypatch, capsys, module):
    probability, image = noisy((200, 300))
    files = saved(tmp_path / "in/p.h5", probability[None]), saved(tmp_path / "in/i.h5", image[None])
    _, labels, _ = refined(*files, tmp_path / "whole")
    if module is runner:
        monkeypatch.setattr(runner, "memory_limit", lambda: 4_000_000)
    else:
        errors = iter([TooLarge()])

        def too_large_once(*_):
            if error := next(errors, None):
                raise error

        monkeypatch.setattr(refiner.Refiner, "_check_memory", too_large_once)
    (result,) = refine_files(*files, out=tmp_path / "tiled")
    assert "Tiles: " in capsys.readouterr().err
    np.testing.assert_array_equal(read_image(result.path).data, labels.data)


def test_defaults_from_a_sample_are_close_to_the_whole_ones_though_most_of_it_is_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_TYPICAL_BYTES", 3e6)
    monkeypatch.setitem(plan._BLOCK_SIDES, 2, 64)
    probability = np.pad(noisy((256, 256))[0], (0, 512), constant_values=0.1)
    prediction = saved(tmp_path / "in/p.h5", probability[None])
    whole, labels, _ = refined(prediction, None, tmp_path / "whole")
    tiled, tiled_labels, _ = refined(prediction, None, tmp_path / "tiled", tile=256)
    assert 1 < tiled.settings.smoothness_weight != whole.settings.smoothness_weight
    assert np.mean(tiled_labels.data == labels.data) > 0.999


@pytest.mark.parametrize("finding", [0, 6])
def test_one_small_finding_anywhere_keeps_the_defaults_gentle(tmp_path, monkeypatch, finding):
    monkeypatch.setattr(plan, "_TYPICAL_BYTES", 1)
    monkeypatch.setattr(plan, "_VALUES_IN_RADIUS_TILE", 2 * 50**2)
    monkeypatch.setitem(plan._BLOCK_SIDES, 2, 32)
    inside = np.hypot(*(np.indices((200, 200)) - 80)) < 60
    inside[147 : 147 + finding, 147 : 147 + finding] = True
    files = [saved(tmp_path / f"in/{name}.h5", (0.05 + 0.9 * inside[None]).astype("f4")) for name in "pi"]
    whole, tiled = (refined(*files, tmp_path / str(tile), tile=tile)[0].settings for tile in (None, 100))
    assert tiled == whole
    assert (tiled.appearance_weight < 1) == bool(finding)


def spoiled(data, value):
    data = data.copy()
    data[-1, 61, 67] = value
    return data


@pytest.mark.parametrize(
    ("convert", "options", "message"),
    [
        (lambda p: spoiled(p[None], np.inf), {}, r"infinite .* voxel \(61, 67\)"),
        (lambda p: spoiled(p[None], 1.5), {}, "do not look like probabilities"),
        (lambda p: spoiled(np.stack([0.5 + 0 * p] * 2), 0.9), {}, "sum to between"),
        (lambda p: spoiled(np.stack([0.5 + 0 * p] * 2), 0.1), {}, "sum to between"),
        (lambda p: p[None], {"kind": "logits"}, "these are probabilities"),
        (lambda p: spoiled(np.uint8(p > 0.5)[None], 9), {"kind": "labels", "label_values": (0, 1)}, r"holds \[9\]"),
        (lambda p: spoiled(np.uint8(p > 0.5)[None], 9), {"kind": "labels", "unknown": 9}, "cannot be refined in tiles"),
        (lambda p: p[None], {"format": "zarr"}, "End it in .ome.zarr"),
    ],
)
def test_one_bad_voxel_is_found_before_any_tile(tmp_path, monkeypatch, convert, options, message):
    monkeypatch.setattr(plan, "_SAMPLED_VOXELS", 100)
    monkeypatch.setattr(job, "_VALUES_IN_BATCH", 2000)
    prediction = saved(tmp_path / "in/p.h5", convert(noisy(PICTURE)[0]))
    with pytest.raises(ValueError, match=message):
        refine_files(prediction, out=tmp_path / "out/a.tif", tile=32, progress=False, **options)
    assert not list(tmp_path.glob("out/*"))


def test_corrupted_rock_shows_no_seams(real_data, tmp_path):
    clean = tifffile.imread(real_data / "rocks/ketton_256.tif")[:96]
    image = corrupt(clean, Corruption(), np.random.default_rng(0))
    files = (
        saved(tmp_path / "in/p.h5", np.float32(0.1 + 0.8 * image[None] / 255)),
        saved(tmp_path / "in/i.h5", image[None]),
    )
    whole, labels, _ = refined(*files, tmp_path / "whole")
    _, tiled, _ = refined(*files, tmp_path / "tiled", tile=64, settings=whole.settings)
    np.testing.assert_array_equal(tiled.data, labels.data)
