"""Predicts a scan whole and in tiles, and compares the two."""

import numpy as np
from result_folders import results_in

import densefield
from densefield import read_image

VOLUME, PICTURE = (14, 30, 53), (70, 85)


def both_ways(run, source, folder, tile=20, **options):
    """The label map and the probabilities, whole and then tiled."""
    results = []
    for name, size in (("whole", None), ("tiled", tile)):
        out = folder / name
        (path,) = densefield.predict(run, source, out=out, tile=size, probabilities=True, progress=False, **options)
        (scores,) = (out / "probabilities").iterdir()
        assert sorted(entry.name for entry in results_in(out)) == sorted([path.name, "probabilities"])
        results.append((path.name, read_image(path), read_image(scores)))
    return results


def assert_same(run, source, folder, tile=20, **options):
    (name, labels, scores), (tiled_name, tiled_labels, tiled_scores) = both_ways(run, source, folder, tile, **options)
    assert name == tiled_name
    assert len(np.unique(labels.data)) > 1
    for whole, tiled in ((labels, tiled_labels), (scores, tiled_scores)):
        for field in ("spacing", "unit", "channel_names", "palette"):
            assert getattr(tiled, field) == getattr(whole, field)
        assert tiled.data.dtype == whole.data.dtype
        np.testing.assert_array_equal(tiled.affine, whole.affine)
    np.testing.assert_allclose(tiled_scores.data, scores.data, atol=2e-3)
    assert np.mean(tiled_labels.data != labels.data) < 2e-4
    return tiled_labels
