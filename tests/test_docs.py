"""The manual's examples run, its commands parse, its links lead somewhere, and it shows all that is exported."""

import re
import shlex
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

import densefield
from densefield.cli import app
from densefield.comparison.request import read_request
from densefield.refinement.settings import read_settings
from densefield.training.settings import parse_settings, read_config

ROOT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def run_examples(page):
    names = {}
    for example in examples(page, "python"):
        exec(compile(example, page, "exec"), names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def has_gradients(module):
    return all(parameter.grad.abs().sum() > 0 for parameter in module.parameters())


CLAIMS = {
    "README.md": lambda logits, model, **_: logits.shape == (2, 3, 16, 64, 64) and has_gradients(model.crf),
    "docs/crf.md": lambda masks, model, total, **_: (
        masks.shape == (1, 5, 64, 64) and has_gradients(model.crf) and total.isfinite()
    ),
    "docs/reference/metrics.md": lambda scores, **_: (scores.scores[1].dice, scores.scores[1].h95) == (0.9, 1),
    "docs/pydensecrf.md": lambda refined, probabilities, **_: refined.shape == probabilities.shape,
    "docs/refine.md": lambda post, logits, image, **_: (
        post({"pred": logits, "image": image.transpose(2, 0, 1)})["pred"].shape == (1, 64, 96)
    ),
    "docs/strokes.md": lambda mask, disc, **_: ((mask == 2) == disc).mean() > 0.98,
    "docs/training.md": lambda prediction, segmented, **_: (
        prediction.probabilities.data.shape == (4, 32, 48, 48) and segmented.shape == (1, 16, 32, 32)
    ),
    "docs/tune.md": lambda refined, logits, truth, **_: (
        ((refined > 0.5) == truth).mean() > ((logits > 0) == truth).mean()
    ),
    "docs/reference/networks.md": lambda logits, **_: logits.shape == (2, 3, 45, 70),
}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_the_python_examples_run(page):
    assert CLAIMS[page](**run_examples(page))


@pytest.mark.parametrize(
    "line",
    sorted(
        {
            line
            for text in PAGES.values()
            for line in re.findall(r"(?:^|`)densefield +(\w+ .*--out [^`#\n]*)", text, re.M)
        }
    ),
)
def test_a_command_has_only_options_that_exist(line):
    words = shlex.split(line)
    assert app.parse_args(words, exit_on_error=False)[0].__name__ == words[0]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for file, anchor in re.findall(r'(?:\]\(|src=")(?!https:)([^)#"]*)#?([^)"]*)', PAGES[page]):
        target = ROOT / page if not file else (ROOT / page).parent / file
        headings = (
            re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor and target.exists() else []
        )
        anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
        if not target.exists() or anchor not in {"", *anchors}:
            broken.append(f"{file}#{anchor}")
    assert not broken


def test_whatever_is_exported_is_shown():
    packages = [import_module(f"densefield.{found.name}") for found in iter_modules(densefield.__path__) if found.ispkg]
    exported = {name for package in (densefield, *packages) for name in getattr(package, "__all__", ())}
    code = " ".join(re.findall("```.*?```|`.*?`", "\n".join(PAGES.values()), re.DOTALL))
    assert exported <= set(re.findall(r"\w+", code))
    assert all(callable(getattr(densefield, name)) for name in densefield.__all__)


def saved_example(page):
    (text,) = examples(page, "toml")
    Path("example.toml").write_text(text)
    return Path("example.toml")


def test_trains_settings_file_is_valid():
    kernels = parse_settings(read_config(saved_example("docs/training.md"))).kernels
    assert [kernel.reference for kernel in kernels] == ["posterior", "image", None]


def test_refines_settings_file_is_valid():
    assert read_settings(saved_example("docs/reference/saved.md")).feature_sigma == (0.7, 0.6)


def test_the_comparisons_file_is_valid():
    arms = read_request(None, None, {}, saved_example("docs/compare.md"), None).arms
    assert [arm.title for arm in arms[3:]] == ["Posterior-CRF", "Two kernels", "nnU-Net"]
