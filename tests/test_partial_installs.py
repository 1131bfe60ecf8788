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


def with_what_they_need(*names):
    found = set(map(canonicalize_name, names))
    for name in names:
        for needed in map(Requirement, requires(name) or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": ""}):
                found |= with_what_they_need(needed.name)
    return found


def test_the_layer_and_the_drop_in_need_only_torch_numpy_and_numba():
    present = with_what_they_need("torch", "numpy", "numba") | {"densefield"}
    absent = [
        module
        for module, sources in packages_distributions().items()
        if not present & set(map(canonicalize_name, sources)) and module not in sys.stdlib_module_names
    ]
    assert {"scipy", "safetensors", "monai"} <= set(absent)
    code = f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n{LAYER_AND_DROP_IN}"
    said = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert said.count("Add them with: pip install densefield") == 2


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
