import numpy as np
import pytest

from densefield.cli.demo_picture import draw_comparison
from densefield.reports.figures import save_figure


def test_a_volume_gets_two_rows_in_physical_proportions():
    truth = np.ones((3, 8, 8), int)
    figure = draw_comparison(truth * 1.0, {"Truth": truth, "CNN": truth}, {}, spacing=(4, 1, 1))
    assert [panel.get_aspect() for panel in figure.axes] == [1, 1, 1, 4, 4, 4]
    assert [panel.get_title() for panel in figure.axes[:3]] == ["Image", "Truth", "CNN"]


@pytest.mark.parametrize("count", [2, 12])
def test_a_label_has_its_own_colour_in_every_panel_and_the_legend(count):
    truth = np.arange(count + 1)[None] * 10
    figure = draw_comparison(truth * 1.0, {"Truth": truth, "CNN": truth * (truth != 10)}, {0: "air", 10: "aorta"})
    first, second = (panel.images[1].get_array()[0] for panel in figure.axes[1:])
    legend = figure.legends[0]
    assert first[0, 3] == second[1, 3] == 0
    assert (first[2:] == second[2:]).all()
    assert len({tuple(colour) for colour in first[1:]}) == count
    assert legend.get_patches()[0].get_facecolor()[:3] == pytest.approx(first[1, :3].tolist())
    assert [text.get_text() for text in legend.get_texts()][:2] == ["aorta", "label 20"]


def test_names_are_not_parsed_as_mathtext(tmp_path):
    image, broken = np.array([[0, 1], [np.nan, 1]]), r"$\nosuch{$"
    save_figure(tmp_path / "p.png", draw_comparison(image, {broken: np.eye(2, dtype=int)}, {1: broken}))
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
