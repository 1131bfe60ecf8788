"""A stopped job goes on from its tiles, and only that job does."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest
from result_folders import results_in
from untrained import blobs, saved, untrained

import densefield
from densefield import read_image
from densefield.prediction import predict as predict_workflow
from densefield.prediction import tiles as predicting
from densefield.tiling import job
from densefield.tiling import logit_cache as feed

SHAPE, TILE, TILES = (60, 80), 20, 12


@pytest.fixture
def tiles(monkeypatch):
    """The tiles that were computed. Once there are `stop_after`, the user interrupts."""

    class Seen(list):
        stop_after = None

    seen = Seen()
    fill = job.TiledJob.run_tiles

    def counting_fill(self, work, *arguments, **options):
        def counted(tile):
            if len(seen) == seen.stop_after:
                raise KeyboardInterrupt
            seen.append(tile)
            return work(tile)

        return fill(self, counted, *arguments, **options)

    monkeypatch.setattr(job.TiledJob, "run_tiles", counting_fill)
    return seen


@pytest.fixture
def predict(tmp_path, thread_count):
    thread_count(1)
    untrained(tmp_path / "run", (16, 16))
    saved(tmp_path / "in/a.ome.zarr", blobs(SHAPE)[None])

    def call(run="run", out="out", **options):
        options = {"tile": TILE, "progress": False} | options
        return densefield.predict(tmp_path / run, tmp_path / "in", out=tmp_path / out, **options)

    return call


def stopped(call, tiles, after, **options):
    tiles.stop_after = after
    with pytest.raises(KeyboardInterrupt) as stop:
        call(**options)
    tiles.stop_after = None
    return stop.value


@pytest.mark.parametrize("options", [{}, {"tile": None}, {"overwrite": True}], ids=str)
def test_no_tile_is_done_twice_and_nothing_looks_finished_until_it_is(predict, tiles, tmp_path, capsys, options):
    stop = stopped(predict, tiles, 5)
    assert ".a.ome.zarr.unfinished" in stop.__notes__[0]
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".a.ome.zarr.unfinished"]
    with pytest.raises((ValueError, OSError), match="holds no image files"):
        densefield.evaluate(tmp_path / "out", tmp_path / "in")

    (path,) = predict(progress=True, **options)
    assert f"Tiles: resuming after 5 of {TILES}" in capsys.readouterr().err
    assert len(tiles) == len({str(tile) for tile in tiles}) == TILES
    assert results_in(tmp_path / "out") == [path]
    np.testing.assert_array_equal(read_image(path).data, read_image(predict(out="fresh")[0]).data)


@pytest.mark.parametrize("change", ["model", "settings", "input", "tile size"])
def test_another_job_is_refused_and_overwrite_starts_it_afresh(predict, tiles, tmp_path, change):
    stopped(predict, tiles, 5)
    untrained(tmp_path / "other", (16, 16), seed=1)
    options = {"model": {"run": "other"}, "settings": {"crf": False}, "tile size": {"tile": 30}}.get(change, {})
    if change == "input":
        saved(tmp_path / "in/a.ome.zarr", blobs(SHAPE, 1)[None])
    before = sorted((tmp_path / "out").rglob("*"))
    with pytest.raises(FileExistsError, match=f"differs in its {change}, so"):
        predict(**options)
    assert sorted((tmp_path / "out").rglob("*")) == before

    (path,) = predict(overwrite=True, **options)
    np.testing.assert_array_equal(read_image(path).data, read_image(predict(out="fresh", **options)[0]).data)
    assert results_in(tmp_path / "out") == [path]


@pytest.mark.parametrize("stop", [2, 7])
def test_logits_are_made_once_and_dropped_as_the_result_advances(predict, tiles, tmp_path, monkeypatch, stop):
    expected, made, held = read_image(predict(out="at once")[0]).data, [], []
    tiles.clear()

    def counted(self, window, read=predicting.NetworkLogits.read):
        made.append(str(window))
        held.append(len(list((tmp_path / "out").glob(".*/*/tile-network-*.npy"))))
        return read(self, window)

    monkeypatch.setattr(predicting.NetworkLogits, "read", counted)
    monkeypatch.setattr(feed, "_BYTES_IN_ROUND", 1)
    stopped(predict, tiles, stop)
    np.testing.assert_array_equal(read_image(predict()[0]).data, expected)
    assert len(made) == len(set(made)) > max(held) + 1


def test_another_file_of_the_same_name_size_and_time_is_another_input(predict, tiles, tmp_path):
    stopped(predict, tiles, 5)
    shutil.copytree(tmp_path / "in", tmp_path / "twin")
    with pytest.raises(FileExistsError, match="differs in its input"):
        densefield.predict(tmp_path / "run", tmp_path / "twin", out=tmp_path / "out")


@pytest.mark.parametrize("options", [{}, {"crf": False, "overwrite": True}], ids=str)
def test_a_second_command_is_refused_and_harms_nothing_while_the_first_works(predict, monkeypatch, options):
    def with_a_rival(self, *arguments, fill=job.TiledJob.run_tiles):
        with pytest.raises(FileExistsError, match="Another command is making"):
            predict(**options)
        return fill(self, *arguments)

    expected = read_image(predict(out="alone")[0]).data
    monkeypatch.setattr(job.TiledJob, "run_tiles", with_a_rival)
    np.testing.assert_array_equal(read_image(predict()[0]).data, expected)


@pytest.mark.parametrize("tile", [TILE, None])
def test_an_output_that_appears_during_a_batch_is_not_replaced(predict, tmp_path, monkeypatch, tile):
    def after_a_rival(*arguments, opened=predict_workflow.open_image, **options):
        saved(tmp_path / "out/a.ome.zarr", np.full((1, *SHAPE), 9, np.uint8))
        return opened(*arguments, **options)

    monkeypatch.setattr(predict_workflow, "open_image", after_a_rival)
    with pytest.raises(ValueError, match="already exists"):
        predict(tile=tile)
    assert (read_image(tmp_path / "out/a.ome.zarr").data == 9).all()


def test_a_copy_of_the_input_outlives_a_stop_before_the_first_tile(predict, monkeypatch, capsys):
    monkeypatch.setattr(job, "_WORST_READING", 0)
    with mock.patch.object(job.TiledJob, "run_tiles", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        predict(progress=True)
    assert "Copying the input: 1\n" in capsys.readouterr().err
    predict(progress=True)
    assert "Copying the input: resuming after 1 of 1" in capsys.readouterr().err


def test_tiles_without_their_record_are_not_used(predict, tiles, tmp_path):
    stopped(predict, tiles, 5)
    (tmp_path / "out/.a.ome.zarr.unfinished/job.json").write_text("{")
    with pytest.raises(FileExistsError, match="lost its record"):
        predict()


def test_a_damaged_tile_is_named_and_no_output_appears(predict, tiles, tmp_path):
    stopped(predict, tiles, 5)
    (piece,) = (tmp_path / "out").glob(".*/*/labels-0-0.npy")
    os.truncate(piece, 200)
    with pytest.raises(ValueError, match=r"labels-0-0\.npy is missing or damaged"):
        predict()
    assert not (tmp_path / "out/a.ome.zarr").exists()


def test_an_earlier_output_stays_whole_until_its_replacement_is(predict, tiles):
    (path,) = predict(crf=False)
    before = read_image(path).data
    stopped(predict, tiles, TILES + 5, overwrite=True)
    np.testing.assert_array_equal(read_image(path).data, before)
    with pytest.raises(FileExistsError, match="already exists"):
        predict()


def test_a_batch_does_not_redo_or_refuse_the_scans_that_it_finished(predict, tiles, tmp_path):
    saved(tmp_path / "in/b.ome.zarr", blobs(SHAPE, 1)[None])
    stopped(predict, tiles, TILES + 3, probabilities=True)
    assert len(predict(probabilities=True)) == 2
    assert len(tiles) == 2 * TILES
    assert sorted(path.name for path in results_in(tmp_path / "out")) == ["a.ome.zarr", "b.ome.zarr", "probabilities"]


def test_a_finished_output_that_was_changed_since_is_not_taken_for_the_jobs_own(predict, tiles, tmp_path):
    saved(tmp_path / "in/b.ome.zarr", blobs(SHAPE, 1)[None])
    stopped(predict, tiles, TILES + 3)
    saved(tmp_path / "out/a.ome.zarr", np.ones((1, *SHAPE), np.uint8))
    with pytest.raises(FileExistsError, match=r"a\.ome\.zarr already exists"):
        predict()


def test_a_disk_that_fills_while_the_outputs_are_joined_loses_no_tile(predict, tiles, monkeypatch):
    def fails_on_probabilities(path, *others, write=job.write_lazy, **options):
        if path.parent.name == "probabilities":
            raise OSError("no space left.")
        write(path, *others, **options)

    with monkeypatch.context() as patch:
        patch.setattr(job, "write_lazy", fails_on_probabilities)
        with pytest.raises(ValueError, match=r"no space left\. What is finished is kept"):
            predict(probabilities=True)
    (path,) = predict(probabilities=True)
    assert len(tiles) == TILES
    np.testing.assert_array_equal(
        read_image(path.parent / "probabilities" / path.name).data.argmax(0), read_image(path).data[0]
    )


def test_a_disk_that_is_too_small_is_refused_before_any_tile(predict, tiles, monkeypatch):
    usage = job.shutil.disk_usage(".")
    monkeypatch.setattr(job.shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(ValueError, match="more on its disk"):
        predict()
    assert not tiles


def test_refining_resumes_to_the_same_result_and_count(tiles, tmp_path, thread_count):
    thread_count(1)
    noise = np.random.default_rng(0).normal(0, 0.1, SHAPE)
    prediction = saved(tmp_path / "p.h5", (blobs(SHAPE) + noise).clip(0, 1).astype(np.float32)[None])

    def refine(out="a.tif", **options):
        return densefield.refine_files(prediction, out=tmp_path / out, tile=TILE, progress=False, **options)[0]

    stopped(refine, tiles, 7)
    with pytest.raises(FileExistsError, match="differs in its settings"):
        refine(iterations=4)
    resumed = refine()
    assert len(tiles) == TILES
    fresh = refine("b.tif")
    assert (resumed.settings, resumed.changed) == (fresh.settings, fresh.changed)
    np.testing.assert_array_equal(read_image(resumed.path).data, read_image(fresh.path).data)
