"""The page of a finished run. It shows no part of a scan, since people share run folders."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from densefield.evaluation.pairs import Evaluation
from densefield.evaluation.report import dice_by_case, explain_means, means_table, score_name
from densefield.reports.evolution import Evolution
from densefield.reports.pages import PAGE_FILE, Picture
from densefield.reports.plots import draw_ranked
from densefield.reports.report import write_report
from densefield.reports.tables import TextTable, as_cell
from densefield.training.checkpoint import TrainingState
from densefield.training.crf_history import CRF_CURVES_FILE, CRF_HEADING, CRF_NOTE
from densefield.training.curves import CURVES_HEADING, WARM_UP_NOTE
from densefield.training.plan_text import run_lines
from densefield.training.snapshots import as_evolution
from densefield.training.whole_validation import closing_remarks

CURVES_FILE = "curves.png"
JOINT_TRAINING_CAVEAT = (
    "The network and its CRF were trained together, so scores before and after the CRF do not show whether a CRF "
    "helps. The command densefield compare measures that, against a network trained without one."
)


def write_run_page(
    folder: Path, run: TrainingState, snapshots: Mapping[str, Tensor], tested: Evaluation | None = None
) -> None:
    progress = run.progress
    best_model = (
        f"The model of step {progress.best_step} of {progress.step} was kept, "
        f"with a validation {run.score_name} of {progress.best_dice:.4f}."
    )
    caveat = (
        f"That {run.score_name} is of patches from {len(run.validation_cases)} case(s), which also chose the model, "
        "so it can flatter."
    )
    if not run.validation_cases:
        caveat = f"No case was kept for validation, so that {run.score_name} is of training cases, and flatters."
    caveat = " ".join([caveat, *run.caveats])
    if tested is None:
        verdict = best_model
        remarks = [f"{caveat} For whole, unseen scans, train with --test-share, or run predict and evaluate."]
    else:
        verdict = f"On {tested.summary['cases']} unseen case(s), the model has a mean {_mean_score(tested, 'of')}."
        remarks = [f"{best_model} {caveat}", explain_means(tested.summary)]
    whole = closing_remarks(run)
    if whole:
        remarks.append(" ".join(whole))
    if run.description.crf is not None:
        warm_up_steps = progress.step - progress.crf_steps
        crf_steps = (progress.best_step or 0) - warm_up_steps
        remarks.append(f"The kept model's CRF had trained for {crf_steps:,} step(s). {JOINT_TRAINING_CAVEAT}")
    write_report(
        folder / PAGE_FILE,
        title="Training",
        verdict=verdict,
        remarks=remarks,
        **_test_sections(tested),
        pictures=run_pictures(folder),
        evolutions=run_evolutions(snapshots, run),
        details=[TextTable("The plan", ("", ""), list(run_lines(run).items()))],
    )


def write_folds_page(folder: Path, folds: Mapping[str, TrainingState], tested: Evaluation) -> None:
    """`folds` are the finished runs, by the names of their folders."""
    dice_of = dice_by_case(tested.rows)
    rows = []
    caveats: dict[str, None] = {}
    for name, run in folds.items():
        scores = [dice_of[case] for case in run.test_cases if case in dice_of]
        mean = fmean(scores) if scores else None
        rows.append((name, str(len(run.test_cases)), as_cell(mean, ".3f"), " ".join(closing_remarks(run))))
        caveats |= dict.fromkeys(run.caveats)
    plan = run_lines(next(iter(folds.values())))
    write_report(
        folder / PAGE_FILE,
        title="Cross-validation",
        verdict=(
            f"On {tested.summary['cases']} cases, each scored by the one of {len(folds)} models that had not seen it, "
            f"the mean {_mean_score(tested, 'is')}."
        ),
        remarks=[
            "The folder predicts with all the models together. That ensemble has seen every case, so it has no score "
            "here. Each fold's folder has its own report. The voxel size, the intensity scale and the size of the "
            "network were planned once, from all the cases.",
            *caveats,
            explain_means(tested.summary),
        ],
        **_test_sections(tested),
        details=[
            TextTable("The folds", ("fold", "test cases", score_name(tested.summary), "validation"), rows),
            TextTable("The plan", ("", ""), list(plan.items())),
        ],
    )


def _mean_score(tested: Evaluation, link: str) -> str:
    """Such as "Dice of 0.812"."""
    return f"{score_name(tested.summary)} {link} {as_cell(tested.summary['mean']['dice'], '.3f')}"


def _test_sections(tested: Evaluation | None) -> dict[str, Any]:
    if tested is None:
        return {}
    scores = list(dice_by_case(tested.rows).values())
    name = score_name(tested.summary)
    return {
        "tables": [means_table(tested.summary, "unseen case")],
        "ranked": {name: draw_ranked(name, {"unseen cases": scores})},
    }


def run_pictures(folder: Path) -> dict[str, list[Picture]]:
    """The pictures that the run has drawn, by their heading."""
    curves_file = folder / CURVES_FILE
    crf_file = folder / CRF_CURVES_FILE
    pictures = {}
    if curves_file.exists():
        note = WARM_UP_NOTE if crf_file.exists() else ""
        pictures[CURVES_HEADING] = [Picture(curves_file.read_bytes(), note=note)]
    if crf_file.exists():
        pictures[CRF_HEADING] = [Picture(crf_file.read_bytes(), note=CRF_NOTE)]
    return pictures


def run_evolutions(snapshots: Mapping[str, Tensor], run: TrainingState) -> dict[str, Evolution]:
    evolution = as_evolution(snapshots, run)
    if evolution is None:
        return {}
    return {"": evolution}
