import re

import numpy as np
from pages import ODD_NAME, comparison, decoded, evolution, history, texts

from densefield.comparison.report import arm_pictures
from densefield.reports.evolution import draw_evolution
from densefield.reports.figures import BLUE, GREY, ORANGE, VERMILION
from densefield.reports.plots import Paired, draw_pairs
from densefield.reports.report import write_report
from densefield.training.curves import draw_arm_curves

NOTHING = {"tables": [], "cases": [], "pictures": arm_pictures({}, {}), "evolutions": {}, "details": []}


def written(folder, page):
    write_report(folder / "report.html", **page)
    return (folder / "report.html").read_text(encoding="utf-8")


def paired(before, after, **changes):
    return Paired(**{"arm": "CRF", "baseline": "CNN", "metric": "Dice", "before": before, "after": after} | changes)


def test_the_page_opens_with_its_verdict_holds_all_it_needs_and_keeps_names_as_text(tmp_path):
    page = written(tmp_path, comparison(ODD_NAME))
    assert texts(page, "p ")[0] == "There is no detectable difference."
    assert texts(page, "h2")[1:-1] == [
        "The change in each case",
        "Where the errors are",
        "Training curves",
        "The CRF's parameters over training",
        "Outputs over the epochs",
    ]
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:", "#scan"}
    assert not re.search(r"://|url\(|@import|<b id", page)
    assert page.count("</script>") == 1


def test_sections_with_nothing_to_show_are_left_out(tmp_path):
    empty = NOTHING | {"pairs": [paired([], [])], "pictures": arm_pictures({"CNN": [[]]}, {"CNN": iter([])})}
    assert "<h2" not in written(tmp_path, comparison("a") | empty)


def test_panels_of_a_metric_share_a_scale_that_shows_small_changes():
    small, large = paired([0.5, 0.9], [0.501, 0.9]), paired([0.5, 0.9], [0.496, 0.9], interval=(-0.006, 0.002))
    panels = draw_pairs([small, paired([3, 4], [2, 6], metric="H95", lower_is_better=True), large])
    (one, other), (distance,) = panels["Dice"], panels["H95"]
    assert one.y_scale == other.y_scale
    assert one.top < one.y(0.002) < one.y(0.001) < one.y(0) - 15 < one.y(-0.006) < one.bottom
    assert (distance.points[BLUE], distance.points[VERMILION]) == ([[3, -1]], [[4, 2]])
    assert "1 better, 0 worse, 1 the same" in one.caption


def test_a_lone_case_that_does_not_change_lies_within_its_panel():
    (panel,) = draw_pairs([paired([0.0], [0.0])])["Dice"]
    assert panel.dots(GREY) == "M188 98h0"


def test_many_arms_and_cases_make_a_small_page(tmp_path):
    before, changes = np.random.default_rng(0).normal(size=(2, 3000))
    page = written(tmp_path, comparison("a") | NOTHING | {"pairs": [paired(before, before + changes)] * 25})
    assert page.count("<svg") == 25
    assert len(page) < 1_000_000


def test_a_shared_warm_up_is_drawn_once_and_in_grey():
    (figure,) = draw_arm_curves({"CNN": [history(0.1, 0.2, 0.3)], "CRF": [history(0.1, 0.2, 0.4)]})
    curves = [(line.get_color(), list(line.get_ydata())) for line in figure.axes[-1].lines]
    assert curves == [(BLUE, [0.2, 0.3]), (ORANGE, [0.2, 0.4]), (GREY, [0.1, 0.2])]


def test_arms_that_outnumber_the_colours_get_more_figures():
    figures = draw_arm_curves({str(arm): [history(arm / 10)] for arm in range(7)})
    assert ["".join(text.get_text() for text in one.legends[0].texts) for one in figures] == ["012", "3456"]


def test_the_epochs_shown_include_the_first_the_last_and_the_crfs_first():
    frames = draw_evolution(evolution([False] * 13 + [True] * 7))
    assert frames.steps == [1, 7, 13, 14, 17, 20]
    assert [url is not None for url in frames.rows["CRF"]] == [False] * 3 + [True] * 3
    assert decoded(frames.rows["CNN"][-1], "RGB")[0, 0].tolist() == [0xCC, 0x79, 0xA7]
    assert not decoded(frames.rows["CRF"][-1], "RGB").any()
    assert list(draw_evolution(evolution([False])).rows) == ["CNN"]
