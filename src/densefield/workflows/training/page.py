"""The page of a finished run. It shows no part of a scan, since people share run folders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from densefield.reports.crf_curves import CRF_HEADING, CRF_NOTE
from densefield.reports.curves import CURVES_HEADING, WARM_UP_NOTE
from densefield.reports.evolution import Evolution
from densefield.reports.pages import PAGE_FILE, Picture
from densefield.reports.report import write_report
from densefield.reports.tables import means_table
from densefield.reports.text_tables import TextTable, as_cell
from densefield.workflows.training.checkpoint import Run
from densefield.workflows.training.crf_history import CRF_CURVES_FILE
from densefield.workflows.training.plan_text import plan_lines
from densefield.workflows.training.snapshots import as_evolution

CURVES_FILE = "curves.png"
JOINT_TRAINING_CAVEAT = (
    "The network and its CRF were trained together, so scores before and after the CRF do not show whether a CRF "
    "helps. The command densefield compare measures that, against a network trained without one."
)


def write_run_page(
    folder: Path, run: Run, snapshots: Mapping[str, Tensor], tested: Mapping[str, Any] | None = None
) -> None:
    """`tested` is the summary of the test cases' scores."""
    progress = run.progress
    kept = (
        f"The model of step {progress.best_step} of {progress.step} was kept, "
        f"with a validation Dice of {progress.best_dice:.4f}."
    )
    measured = (
        f"That Dice is of patches from {len(run.validation_cases)} case(s), which also chose the model, so it can "
        "flatter."
    )
    if tested is None:
        verdict = kept
        remark = f"{measured} For whole, unseen scans, train with --test-share, or run densefield predict and evaluate."
    else:
        dice = as_cell(tested["mean"]["dice"], ".3f")
        verdict = f"On {tested['cases']} unseen case(s), the model has a mean Dice of {dice}."
        remark = f"{kept} {measured}"
    write_report(
        folder / PAGE_FILE,
        title="Training",
        verdict=verdict,
        remarks=[remark] + [JOINT_TRAINING_CAVEAT] * (run.description.crf is not None),
        tables=[means_table(tested, "unseen case")] if tested else [],
        pictures=run_pictures(folder),
        evolutions=run_evolutions(snapshots, run),
        details=[TextTable("The plan", ("", ""), list(plan_lines(run.description).items()))],
    )


def run_pictures(folder: Path) -> dict[str, list[Picture]]:
    """Those that the run has drawn, by their heading."""
    of_crf = folder / CRF_CURVES_FILE
    drawn = [(CURVES_HEADING, folder / CURVES_FILE, WARM_UP_NOTE * of_crf.exists()), (CRF_HEADING, of_crf, CRF_NOTE)]
    return {heading: [Picture(file.read_bytes(), note=note)] for heading, file, note in drawn if file.exists()}


def run_evolutions(snapshots: Mapping[str, Tensor], run: Run) -> dict[str, Evolution]:
    evolution = as_evolution(snapshots, run)
    return {"": evolution} if evolution else {}
