"""What works, and what is said, where packages are missing."""

import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import densefield
from densefield.extras import EXTRAS, import_extra

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]

LAYER_AND_DROP_IN = """
import numpy as np, torch, densefield
from densefield.pydensecrf import densecrf, utils

model = densefield.WithCRF(torch.nn.Conv2d(1, 2, 1), densefield.DenseCRF(2, learn_sigmas=True))
model(torch.rand(1, 1, 8, 8)).square().sum().backward()
assert model.crf.weights.grad.any()
assert densefield.gaussian_filter(torch.ones(1, 1, 8, 8), torch.rand(1, 2, 8, 8)).allclose(torch.ones(1))
crf = densecrf.DenseCRF2D(8, 8, 2)
crf.setUnaryEnergy(utils.unary_from_labels(np.ones((8, 8), int), 2, 0.7, zero_unsure=False))
crf.addPairwiseGaussian(sxy=1, compat=3)
assert (crf.inference(2)[1] > 0.7).all()

from densefield.__main__ import main
for needs_more in (lambda: densefield.train, main):
    try:
        needs_more()
    except (ImportError, SystemExit) as error:
        print(error)
"""

DROP_IN_AND_ENGINE = """
import numpy as np
from densefield.engine import mean_field
from densefield.engine.grid import ArrayGrid
from densefield.engine.normalization import NormalizedFilter
from densefield.pydensecrf import densecrf, utils

crf = densecrf.DenseCRF2D(8, 8, 2)
crf.setUnaryEnergy(utils.unary_from_labels(np.ones((8, 8), int), 2, 0.7, zero_unsure=False))
crf.addPairwiseGaussian(sxy=1, compat=3)
Q, *spare = crf.startInference()
before = crf.klDivergence(Q)
crf.stepInference(Q, *spare)
assert crf.klDivergence(Q) < before
np.testing.assert_allclose(Q, crf.inference(1), atol=1e-6)

# Every message is a mean of halves, and a gradient that all classes share goes straight to the unary.
unary, mixing = np.zeros((1, 2, 64), np.float32), np.eye(2, dtype=np.float32)[None]
filters = [NormalizedFilter.build(ArrayGrid((8, 8), [np.array([0.5, 1, 0.5])] * 2), "mean", None, unary)]
posteriors = [mean_field.first_posterior(unary)]
np.testing.assert_allclose(mean_field.iterate(unary, posteriors, filters, mixing, 2, keep=True), 0.5, atol=1e-6)
np.testing.assert_allclose(mean_field.pull_back(np.ones_like(unary), posteriors, filters, mixing)[0], 1, atol=1e-6)
"""


def with_what_they_need(*names):
    found = set(map(canonicalize_name, names))
    for name in names:
        for needed in map(Requirement, requires(name) or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": ""}):
                found |= with_what_they_need(needed.name)
    return found


def modules_absent_with_only(*names):
    present = with_what_they_need(*names) | {"densefield"}
    return [
        module
        for module, sources in packages_distributions().items()
        if not present & set(map(canonicalize_name, sources)) and module not in sys.stdlib_module_names
    ]


def run_without(absent, program):
    code = f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n{program}"
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_layer_and_the_drop_in_need_only_torch_numpy_and_numba():
    absent = modules_absent_with_only("torch", "numpy", "numba")
    assert {"scipy", "safetensors", "monai"} <= set(absent)
    assert run_without(absent, LAYER_AND_DROP_IN).count("Add them with: pip install densefield") == 2


def test_the_drop_in_and_the_engine_need_only_numpy_and_numba():
    absent = modules_absent_with_only("numpy", "numba")
    assert {"torch", "scipy"} <= set(absent)
    run_without(absent, DROP_IN_AND_ENGINE)


def test_refining_on_a_cpu_loads_no_torch(phantom, speckled_phantom, tmp_path):
    command = ["refine", str(speckled_phantom), "--image", str(phantom), "--probabilities", "--out"]
    run_without(
        ["torch"],
        f"""
import numpy as np, densefield
from densefield import cli, devices

devices._GPU_FILES = ()
assert densefield.refine(np.random.default_rng(0).dirichlet([1] * 3, (20, 30)).T).shape == (3, 30, 20)
cli.main({[*command, str(tmp_path / "whole")]})
cli.main({[*command, str(tmp_path / "tiled"), "--tile", "16", "--device", "CPU"]})
""",
    )
    for folder in ("whole", "tiled"):
        assert len(list((tmp_path / folder).glob("*.nii.gz"))) == 6


def test_the_version_is_the_projects():
    assert densefield.__version__ == PROJECT["version"]


@pytest.mark.parametrize(("package", "extra"), EXTRAS.items())
def test_a_missing_package_names_the_extra_that_installs_it(package, extra, monkeypatch):
    assert any(line.startswith(package) for line in PROJECT["optional-dependencies"][extra])
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match=rf'^This needs {package} .* pip install "densefield\[{extra}\]"$'):
        import_extra(package, "This")


def test_a_cluster_asks_for_its_extra_before_anything_is_written(speckled_phantom, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ValueError, match=r"densefield\[cluster\]"):
        densefield.refine_files(speckled_phantom, out=tmp_path / "out", scheduler="tcp://127.0.0.1:1")
    assert not any(tmp_path.iterdir())
