"""A model that keeps the largest component of some labels does so alike, whole and in tiles."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiled_results import PICTURE, VOLUME, assert_same
from untrained import blobs, saved, untrained

import densefield
from densefield.images.image import Image
from densefield.images.label_codes import as_code
from densefield.images.lazy import whole
from densefield.images.windows import split
from densefield.metrics.components import count_components
from densefield.model.postprocessing import TileResult, keep_largest
from densefield.prediction.components import keep_largest_in_tiles
from densefield.tiling.store import TileStore


def cleaning(folder, count=2, **model):
    """A model that cleans its first `count` foreground labels."""
    loaded = densefield.load(untrained(folder, **model))
    config = loaded.description
    loaded.description = replace(config, largest_component=config.label_values[1 : 1 + count])
    loaded.save(folder, overwrite=True)
    return folder


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    runs = [cleaning(folder / "3d"), cleaning(folder / "2d", patch=(8, 8))]
    return [densefield.load(run).description for run in runs]


@given(st.integers(0, 2**16), st.tuples(*[st.integers(1, 6)] * 3), st.sampled_from([0.02, 0.1, 0.3]), st.booleans())
def test_tiles_of_any_shape_keep_the_same_voxels(tmp_path_factory, configs, seed, tile, density, is_pictures):
    shape, config = (4, 7, 9), configs[is_pictures]
    classes = np.random.default_rng(seed).choice(3, shape, p=[1 - 2 * density, density, density]).astype(np.uint8)
    store = TileStore(tmp_path_factory.mktemp("tiles"), "labels", (1, *shape), tile)
    for window in split(whole(shape), tile):
        store.write(window, classes[None, *window])
    job = SimpleNamespace(run=lambda _, work, windows, __: [work(window) for window in windows])
    keep_largest(TileResult(classes, None, np.zeros((3, 3))), config)
    for _ in range(2):  # as after a stop
        keep_largest_in_tiles(job, config, Image.from_array(np.zeros((1, 1, 1, 1))), store, None)
        np.testing.assert_array_equal(store.read(whole(shape))[0], classes)


def test_only_the_chosen_labels_lose_components_and_the_probabilities_follow(tmp_path):
    model, picture = densefield.load(cleaning(tmp_path / "run", 1, patch=(16, 16))), blobs(PICTURE)[None]
    plain = model.predict(picture, postprocess=False).labels.data[0]
    cleaned = model.predict(picture, probabilities=True)
    labels = cleaned.labels.data[0]
    assert count_components(plain == 1) > count_components(labels == 1) == 1
    assert count_components(labels == 2) == count_components(plain == 2) > 1
    np.testing.assert_array_equal(cleaned.probabilities.data.argmax(0), labels)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ({"labels": (0, 255, 1000)}, VOLUME),
        ({"patch": (16, 16), "slices": True}, (3, 40, 50)),
        ({"patch": (16, 16), "labels": (0, as_code("#ff0000"), as_code("#00ff80"))}, PICTURE),
    ],
    ids=["volume", "slices", "colours"],
)
def test_a_tiled_prediction_is_cleaned_as_the_whole_one(tmp_path, model, shape):
    run, source = cleaning(tmp_path / "run", **model), saved(tmp_path / "in/a.tif", blobs(shape)[None])
    cleaned = assert_same(run, source, tmp_path, tile=28)
    (plain,) = densefield.predict(run, source, out=tmp_path / "plain", tile=28, postprocess=False, progress=False)
    assert np.mean(densefield.read_image(plain).data != cleaned.data) > 1e-3


def test_one_slice_of_a_model_of_volumes_keeps_every_component(tmp_path):
    model = densefield.load(cleaning(tmp_path / "run", patch=(16, 16), slices=True))
    assert count_components(model.predict(blobs(PICTURE)[None]).labels.data[0] == 1) > 1


def test_tiles_with_nothing_to_remove_are_left_as_they_are(tmp_path):
    run = cleaning(tmp_path / "run", patch=(16, 16))
    model = densefield.load(run)
    *_, last_bias = model.network.head.parameters()
    last_bias.detach()[0] = 100  # so that all is background
    model.save(run, overwrite=True)
    source = saved(tmp_path / "in/a.tif", blobs(PICTURE)[None])
    (result,) = densefield.predict(run, source, out=tmp_path / "out", tile=28, progress=False)
    assert not densefield.read_image(result).data.any()
