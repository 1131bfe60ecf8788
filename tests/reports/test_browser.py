"""A page in headless Chromium, opened as a file."""

import json
import os
import shutil
import subprocess

import numpy as np
import PIL.Image
import pytest
from matplotlib.colors import to_rgb
from pages import ODD_NAME, comparison, texts

from densefield.reports.figures import SKY
from densefield.reports.report import write_report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --virtual-time-budget=10000 --window-size=500,2400"
)
PROBE = """<script>
const errors = [];
addEventListener("error", event => errors.push(event.message ?? event.target.tagName), true);
addEventListener("load", async () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const state = () => all(".case").map(one => [
    one.querySelector("output").textContent, ...[...one.querySelectorAll("svg")].map(svg => svg.viewBox.baseVal.y),
  ]);
  const before = state(), slider = all("input")[0];
  slider.focus();
  slider.stepDown(2);
  slider.dispatchEvent(new Event("input"));
  const widths = await Promise.all(all("img, image").map(one => new Promise(resolve => {
    const image = new Image();
    image.onload = image.onerror = () => resolve(image.naturalWidth);
    image.src = one.getAttribute("src") ?? one.getAttribute("href");
  })));
  const root = document.documentElement;
  document.body.appendChild(document.createElement("pre")).textContent = JSON.stringify({
    errors, before, widths, after: state(), focused: document.activeElement === slider, odd: all("#odd").length,
    caption: all(".case h3")[0].textContent, overflow: root.scrollWidth - root.clientWidth,
  });
});
</script>"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="install Chromium")


def opened(page, folder):
    """The document once it has loaded, and where its picture has the colour of missed voxels."""
    path, picture = folder / "page.html", folder / "page.png"
    path.write_text(page, encoding="utf-8")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    options = [f"--user-data-dir={folder / 'profile'}", f"--screenshot={picture}", "--dump-dom", *as_root]
    done = subprocess.run(
        [CHROMIUM, *FLAGS.split(), *options, path.as_uri()], capture_output=True, check=True, timeout=120
    )
    with PIL.Image.open(picture) as shot:
        return done.stdout.decode(), (np.asarray(shot.convert("RGB")) == np.rint(255 * np.array(to_rgb(SKY)))).all(2)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    write_report(path, **comparison(ODD_NAME))
    return path.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def seen(page, tmp_path_factory):
    document, missed = opened(page.replace("</head>", f"{PROBE}</head>"), tmp_path_factory.mktemp("probed"))
    return json.loads(texts(document, "pre")[0]) | {"missed": missed.sum()}


def test_the_slider_moves_every_panel_of_its_own_case(seen):
    assert seen["before"] == [["z = 3", 24, 24, 24]] * 2
    assert seen["after"] == [["z = 1", 8, 8, 8], ["z = 3", 24, 24, 24]]
    assert seen["focused"]


def test_without_scripts_the_starting_slices_show(page, seen, tmp_path):
    policy = """<meta http-equiv="Content-Security-Policy" content="script-src 'none'">"""
    document, missed = opened(page.replace("</head>", f"{policy}</head>"), tmp_path)
    assert texts(document, "output") == ["", ""]
    # The probe moved one of the two cases off its errors.
    assert missed.sum() == pytest.approx(2 * seen["missed"], rel=0.05)
    assert seen["missed"] > 5000


def test_every_picture_decodes_and_no_script_fails(seen):
    assert len(seen["widths"]) == 13
    assert all(seen["widths"])
    assert seen["errors"] == []


def test_a_name_that_looks_like_markup_is_only_text(seen):
    assert seen["caption"] == ODD_NAME.encode(errors="backslashreplace").decode()
    assert seen["odd"] == 0


def test_a_narrow_window_does_not_scroll_sideways(seen):
    assert seen["overflow"] == 0
