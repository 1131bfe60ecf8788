import numpy as np
import pytest
from untrained import saved

import densefield
from densefield.checking import findings

QUICK = {"steps": 1, "filters": 4, "crf": "none", "progress": False}


@pytest.fixture
def mixed(tmp_path):
    """Three CT scans, of which the last is shifted."""
    labels = np.pad(np.ones((1, 8, 8), np.uint8), ((0, 0), (8, 8), (8, 8)))
    for seed in range(3):
        units = np.random.default_rng(seed).normal(40 + 160 * labels, 20).astype(np.float32)
        units[:, :4] = -1000
        saved(tmp_path / f"data/images/{seed}.nii", units + 1024 * (seed == 2), (1.0, 1.0))
        saved(tmp_path / f"data/labels/{seed}.nii", labels, (1.0, 1.0))
    return tmp_path / "data"


def test_scales_may_differ_if_each_scan_is_normalised_alone(mixed, tmp_path):
    with pytest.raises(ValueError, match="case 2 is unlike"):
        densefield.train(mixed, tmp_path / "run", **QUICK)
    densefield.train(mixed, tmp_path / "run", intensities="per-image", **QUICK)


def test_a_run_that_began_without_the_check_resumes(mixed, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(findings, "unusual_scans", lambda *_, **__: [])
        densefield.train(mixed, tmp_path / "run", **QUICK)
    densefield.train(mixed, tmp_path / "run", resume=True, steps=2, progress=False)


def test_so_does_one_whose_label_values_are_now_in_doubt(mixed, tmp_path, monkeypatch):
    labels = np.pad(np.ones((1, 8, 8), np.uint8), ((0, 0), (1, 1), (1, 1)), constant_values=255)
    for path in (mixed / "labels").iterdir():
        path.unlink()
        saved(path, np.pad(labels, ((0, 0), (7, 7), (7, 7))), (1.0, 1.0))
    with pytest.raises(ValueError, match="--ignore-label 255"):
        densefield.train(mixed, tmp_path / "run", allow_unusual=True, **QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(findings, "label_problems", lambda *_, **__: [])
        densefield.train(mixed, tmp_path / "run", allow_unusual=True, **QUICK)
    model = densefield.train(mixed, tmp_path / "run", resume=True, steps=2, progress=False)
    assert model.description.label_values == (0, 1, 255)
