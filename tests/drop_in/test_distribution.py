"""The second distribution, which provides the name `pydensecrf`."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]

# It also shows what is compiled, since it starts with nothing in the cache.
PROGRAM = """
import multiprocessing, sys
sys.modules.update(dict.fromkeys(["torch", "scipy", "densefield"]))

import numpy as np
import pydensecrf.densecrf as dcrf
from numba.core import event
from pydensecrf.utils import unary_from_softmax

def refine(labels, dcrf=dcrf):
    generator = np.random.default_rng(0)
    crf = dcrf.DenseCRF2D(60, 50, labels)
    crf.setUnaryEnergy(unary_from_softmax(generator.dirichlet([1] * labels, 3000).T))
    crf.addPairwiseGaussian(sxy=3, compat=3)
    crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=generator.integers(0, 60, (50, 60, 3), np.uint8), compat=10)
    return np.array(crf.inference(2))

def compiled_for(labels):
    with event.install_recorder("numba:compile") as recorder:
        refine(labels)
    names = [record.data["dispatcher"].__qualname__ for _, record in recorder.buffer if record.is_start]
    return [name for name in names if name.endswith("_jobs")]

with multiprocessing.get_context("fork").Pool(3) as pool:
    by_worker = pool.map(compiled_for, [2, 2, 2], chunksize=1)
assert sum(by_worker, []).count("forward_step_jobs") == 1, by_worker
assert [compiled_for(labels) for labels in (2, 3, 5, 8, 21, 150)] == [[]] * 6

assert dcrf.__file__.startswith(sys.argv[1])
del sys.modules["densefield"]
from densefield.pydensecrf import densecrf
for labels in (2, 21):
    np.testing.assert_array_equal(refine(labels), refine(labels, densecrf))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, as `python -m build` does."""
    folder = tmp_path_factory.mktemp("wheel")
    [sources] = SdistBuilder(str(ROOT / "distributions" / "pydensecrf")).build(directory=str(folder))
    shutil.unpack_archive(sources, folder, filter="data")
    [path] = WheelBuilder(sources.removesuffix(".tar.gz")).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_it_has_no_file_of_densefields_and_needs_only_the_same_numpy_and_numba(wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    records = f"densefield_pydensecrf-{project['version']}.dist-info"
    assert {name.partition("/")[0] for name in wheel.namelist()} == {"pydensecrf", records}
    lines = wheel.read(f"{records}/METADATA").decode().splitlines()
    needs = [line.removeprefix("Requires-Dist: ") for line in lines if line.startswith("Requires-Dist")]
    assert needs == [need for need in project["dependencies"] if need.startswith(("numba", "numpy"))]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork")
def test_a_program_runs_unchanged_compiles_once_for_all_workers_and_labels_and_may_load_densefield(wheel, tmp_path):
    wheel.extractall(tmp_path)
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", PROGRAM, str(tmp_path)], cwd=tmp_path, env=environment, check=True)
