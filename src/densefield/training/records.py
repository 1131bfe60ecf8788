"""The files that are made from a checkpoint: the best model, and the account of the run."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from densefield.model.storage import save_model
from densefield.outputs.tables import write_csv, write_json
from densefield.reports.pages import PAGE_FILE
from densefield.training.checkpoint import TrainingState
from densefield.training.crf_history import CRF_CURVES_FILE, CRF_HISTORY_FILE, CRFHistory
from densefield.training.curves import plot_curves
from densefield.training.report import CURVES_FILE, write_run_page
from densefield.training.schedule import Schedule

HISTORY_FILE = "history.csv"
RECORD_FILE = "training.json"
TEST_FILE = "test_metrics.csv"
RECORD_FILES = (TEST_FILE, HISTORY_FILE, CURVES_FILE, RECORD_FILE, CRF_HISTORY_FILE, CRF_CURVES_FILE, PAGE_FILE)


def write_records(
    folder: Path,
    run: TrainingState,
    weights: Mapping[str, Tensor],
    crf_history: CRFHistory,
    snapshots: Mapping[str, Tensor],
    hardware: Mapping[str, Any],
    *,
    draws: bool,
) -> None:
    """If it `draws`, there are also pictures and, once the run is over, a page."""
    is_over = Schedule(run.settings, run.progress).is_over
    # They would describe another model: that of a run which this one replaces, or goes on from.
    for stale in (PAGE_FILE, TEST_FILE):
        (folder / stale).unlink(missing_ok=True)
    save_model(folder, run.description, weights)
    write_csv(folder / HISTORY_FILE, run.progress.history)
    crf_history.write(folder, run.description, is_last=is_over or not draws, draws=draws)
    record = {
        "settings": asdict(run.settings),
        "validation_cases": run.validation_cases,
        "test_cases": run.test_cases,
        **hardware,
    }
    for name in ("step", "crf_steps", "seconds", "best_step", "best_dice"):
        record[name] = getattr(run.progress, name)
    write_json(folder / RECORD_FILE, record)
    if draws:
        attached = run.progress.step - run.progress.crf_steps if run.progress.crf_steps else None
        plot_curves(folder / CURVES_FILE, run.progress.history, attached)
        if is_over:
            write_run_page(folder, run, snapshots)
