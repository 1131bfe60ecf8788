import json

import numpy as np
import pytest
import torch
from monai.metrics import compute_average_surface_distance, compute_surface_dice
from scipy import ndimage
from untrained import saved

import densefield
from densefield.metrics import score_case
from densefield.reports.overlays import CaseView, _SliceStack, draw_overlays
from densefield.reports.plots import draw_bland_altman


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("shape", "spacing"), [((40, 50), (0.7, 1.1)), ((14, 30, 30), (3.0, 0.8, 0.9))])
def test_the_surface_metrics_are_monais(shape, spacing):
    fields = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(size=(2, *shape)), 2, axes=range(1, len(shape) + 1)
    )
    reference, predicted = fields[0] > 0.02, fields[0] + 0.5 * fields[1] > 0.02
    scores = score_case(predicted.astype(int), reference.astype(int), spacing=spacing, tolerance=1.5).of(1)
    masks = [torch.tensor(mask)[None, None] for mask in (predicted, reference)]
    options = {"include_background": True, "spacing": spacing}
    assert scores.surface_dice == pytest.approx(compute_surface_dice(*masks, [1.5], **options).item(), abs=1e-6)
    distance = compute_average_surface_distance(*masks, symmetric=True, **options).item()
    assert scores.mean_surface_distance == pytest.approx(distance, rel=1e-5)
    assert 0.3 < scores.surface_dice < 0.99


def test_a_missed_structure_gets_the_worst_scores():
    scores = score_case(np.zeros((3, 4), int), np.eye(3, 4, dtype=int)).of(1)
    assert (scores.surface_dice, scores.mean_surface_distance) == (0, 5)


@pytest.fixture
def folders(tmp_path):
    """Boxes of 4×4×4 voxels of 0.5 mm, whose predictions are longer by one voxel and by three."""
    for name, extra in (("a", 1), ("b", 3)):
        for folder, length in (("data/labels", 4), ("data/images", 4), ("predicted", 4 + extra)):
            box = np.pad(np.ones((1, 4, 4, length), np.uint8), [(0, 0), (2, 2), (2, 2), (2, 8 - length)])
            saved(tmp_path / folder / f"{name}.nii", box, (0.5,) * 3)
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "<b>ox": 1}}))
    return tmp_path / "predicted", tmp_path / "data"


def test_the_tolerance_is_in_millimetres_and_by_default_two_voxels(folders):
    def is_within(**options):
        return [row["surface_dice"] == 1 for row in densefield.evaluate(*folders, **options).rows]

    assert is_within(tolerance=0.4) == [False, False]
    assert is_within() == is_within(tolerance=0.5) == [True, False]
    assert is_within(tolerance=1.5) == [True, True]
    with pytest.raises(ValueError, match="tolerance is -1"):
        is_within(tolerance=-1)


def test_sizes_and_names_reach_the_tables_and_the_page(folders, tmp_path, command, capsys):
    command("evaluate", *folders, "--out", tmp_path / "out", "--tolerance", 2)
    printed = capsys.readouterr().out
    assert printed.count("1 <b>ox") == 2
    assert "2 mm" in printed
    rows = (tmp_path / "out" / "metrics.csv").read_text(encoding="utf-8").splitlines()
    assert rows[1].endswith(",10.0,8.0,mm³")
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "Bias +4 mm³" in page
    assert "<b>ox" not in page


def test_the_limits_of_agreement():
    plot = draw_bland_altman("liver", "mL", [(11, 10), (22, 20), (33, 30)])
    assert (plot.mean, plot.interval) == (2, pytest.approx((0.04, 3.96)))


@pytest.mark.parametrize(
    ("spacing", "is_placed", "sides"), [((3, 1, 1), True, "LR"), ((1, 1, 3), True, "PA"), ((3, 1, 1), False, "")]
)
def test_sides_are_marked_where_they_are_known(spacing, is_placed, sides):
    truth = np.ones((4, 4, 4), int)
    view = CaseView(
        caption="", image=None, truth=truth, predictions={}, label_names={}, spacing=spacing, is_placed=is_placed
    )
    assert draw_overlays(view).sides == sides


@pytest.mark.parametrize(("labelled", "levels"), [(50, [0, 127, 133, 255]), (840, [0, 51, 53, 255])])
def test_ct_has_the_soft_tissues_window_widened_to_its_labels(labelled, levels):
    scan = np.repeat([[-1000.0, 40, 50, 840]], 20, axis=0)
    view = CaseView(caption="", image=scan[None], truth=(scan == labelled) * 1, predictions={}, label_names={})
    assert _SliceStack(view).scan_strip(view.image)[0].tolist() == levels
