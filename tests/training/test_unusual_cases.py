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
