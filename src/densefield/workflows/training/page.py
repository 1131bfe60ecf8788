"""The page of a finished run. It shows no part of a scan, since people share run folders."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from densefield.reports.crf_curves import CRF_HEADING
from densefield.reports.curves import CURVES_HEADING
from densefield.reports.evolution import Evolution
from densefield.reports.pages import PAGE_FILE, Picture
from densefield.reports.report import write_report
from densefield.reports.text_tables import TextTable
from densefield.workflows.training.checkpoint import Run
from densefield.workflows.training.crf_history import CRF_CURVES_FILE
from densefield.workflows.training.plan_text import plan_lines
from densefield.workflows.training.snapshots import as_evolution

CURVES_FILE = "curves.png"
JOINT_TRAINING_CAVEAT = (
    "The network and its CRF were trained together, so scores before and after the CRF do not show whether a CRF "
    "helps. The command densefield compare measures that, against a network trained without one."
)


def write_run_page(folder: Path, run: Run, snapshots: Mapping[str, Tensor]) -> None:
    progress = run.progress
    measured = (
        f"That Dice is of patches from {len(run.validation_cases)} case(s), which also chose the model, so it can "
        "flatter. For whole, unseen scans, run densefield predict and densefield evaluate."
    )
    write_report(
        folder / PAGE_FILE,
        title="Training",
        verdict=(
            f"The model of step {progress.best_step} of {progress.step} was kept, "
            f"with a validation Dice of {progress.best_dice:.4f}."
        ),
        remarks=[measured] + [JOINT_TRAINING_CAVEAT] * (run.description.crf is not None),
        pictures=run_pictures(folder),
        evolutions=run_evolutions(snapshots, run),
        details=[TextTable("The plan", ("", ""), list(plan_lines(run.description).items()))],
    )


def run_pictures(folder: Path) -> dict[str, list[Picture]]:
    """Those that the run has drawn, by their heading."""
    files = {CURVES_HEADING: folder / CURVES_FILE, CRF_HEADING: folder / CRF_CURVES_FILE}
    return {heading: [Picture(file.read_bytes())] for heading, file in files.items() if file.exists()}


def run_evolutions(snapshots: Mapping[str, Tensor], run: Run) -> dict[str, Evolution]:
    evolution = as_evolution(snapshots, run)
    return {"": evolution} if evolution else {}
