import re
from pathlib import Path

import pytest

from densefield.workflows.comparing.request import read_request
from densefield.workflows.training.settings import parse_settings, read_config

ROOT = Path(__file__).parent.parent


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "given", "result"),
    [
        ("README.md", "images", "logits"),
        ("docs/networks.md", "images", "logits"),
        ("docs/crf.md", "logits", "refined"),
        ("docs/refine.md", "probabilities", "refined"),
        ("docs/pydensecrf.md", "probabilities", "refined"),
    ],
)
def test_the_layers_examples_run(page, given, result):
    names = {}
    for example in examples(page, "python"):
        exec(example, names)
    assert names[result].shape[2:] == names[given].shape[2:]


def test_the_settings_file_is_valid(tmp_path):
    (text,) = examples("docs/training.md", "toml")
    (tmp_path / "settings.toml").write_text(text)
    kernels = parse_settings(read_config(tmp_path / "settings.toml")).kernels
    assert [kernel.reference for kernel in kernels] == ["posterior", "image", None]


def test_the_comparisons_file_is_valid(tmp_path):
    (text,) = examples("docs/compare.md", "toml")
    (tmp_path / "compare.toml").write_text(text)
    arms = read_request(None, None, {}, tmp_path / "compare.toml", None).arms
    assert [arm.title for arm in arms[3:]] == ["Posterior-CRF", "Two kernels", "nnU-Net"]
