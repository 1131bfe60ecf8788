import csv

import numpy as np
import pytest
import SimpleITK
from untrained import blobs, saved

from densefield import evaluate
from densefield.evaluation import scoring

SHAPE = (12, 30, 41)
OVERLAP, OTHERS = ("dice", "iou", "avd", "recall"), ("h95", "lesion_recall", "lesion_f1")


def labels(seed):
    return np.digitize(blobs(SHAPE, seed), [0.4, 0.6, 0.75]).astype(np.uint8)[None]


@pytest.mark.parametrize("options", [{}, {"ignore_label": 3}, {"protocol": "wmh"}, {"labels": [2, 9]}], ids=str)
@pytest.mark.parametrize("suffixes", [(".ome.zarr", ".tif"), (".h5", ".nii"), (".nii", ".nii")], ids=str)
def test_chunks_give_the_whole_overlap_metrics_and_no_others(tmp_path, suffixes, options):
    files = [saved(tmp_path / f"{seed}{suffix}", labels(seed)) for seed, suffix in enumerate(suffixes)]
    whole, chunked = (evaluate(*files, tile=tile, progress=False, **options) for tile in (None, 16))
    assert len(chunked.rows) == len(whole.rows) > 1
    for one, other in zip(whole.rows, chunked.rows, strict=True):
        assert [other[name] for name in ("label", *OVERLAP)] == [one[name] for name in ("label", *OVERLAP)]
        assert [other[name] for name in OTHERS] == [None] * len(OTHERS)
    for name in ("accuracy", "pooled_iou", "miou"):
        assert chunked.summary[name] == whole.summary[name]
    assert (whole.summary["scored_in_chunks"], chunked.summary["scored_in_chunks"]) == ([], ["1"])


def test_placed_maps_are_matched_by_their_directions(tmp_path):
    image = SimpleITK.GetImageFromArray(labels(0)[0])
    SimpleITK.WriteImage(image, tmp_path / "a.h5")
    SimpleITK.WriteImage(SimpleITK.Flip(image, [True, False, False]), tmp_path / "b.h5")
    assert evaluate(tmp_path / "a.h5", tmp_path / "b.h5", tile=7, progress=False).summary["accuracy"] == 1


def test_maps_that_would_not_fit_are_never_read_whole(tmp_path, monkeypatch):
    files = [saved(tmp_path / f"{seed}.h5", labels(seed)) for seed in range(2)]
    expected = evaluate(*files).rows[0]["dice"]
    monkeypatch.setattr(scoring, "memory_limit", lambda: 100_000)
    monkeypatch.delattr(scoring, "read_labels")
    evaluate(*files, out=tmp_path / "out", progress=False)
    first, *_ = csv.DictReader((tmp_path / "out/metrics.csv").read_text().splitlines())
    assert (float(first["dice"]), first["h95"]) == (pytest.approx(expected), "")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (labels(1)[..., 1:], "cannot score"),
        (np.indices(SHAPE).sum(0, dtype=np.int16)[None] + 80 * np.arange(41, dtype=np.int16), "more than 200"),
    ],
    ids=["another grid", "an image"],
)
def test_chunks_are_checked_as_whole_maps_are(tmp_path, other, message):
    with pytest.raises(ValueError, match=message):
        evaluate(saved(tmp_path / "a.h5", other), saved(tmp_path / "b.h5", labels(0)), tile=5, progress=False)
