"""Writes a run to its folder as it goes: the checkpoint, the best model, and the tables and pictures of the run."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from torch import Tensor

from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.cases import Split
from densefield.model.storage import save_model
from densefield.outputs.tables import write_csv, write_json
from densefield.prediction.training_scans import RECORD_FILE, TrainingScan
from densefield.reports.pages import PAGE_FILE
from densefield.training.checkpoint import Tensors, TrainingState, write_checkpoint
from densefield.training.crf_history import CRFHistory
from densefield.training.curves import plot_curves
from densefield.training.loop import Recorder, Trainer
from densefield.training.report import CURVES_FILE, write_run_page
from densefield.training.snapshots import Snapshots
from densefield.training.sparse import SparseRecipe

HISTORY_FILE = "history.csv"
TEST_FILE = "test_metrics.csv"

_SECONDS_BETWEEN_CHECKPOINTS = 60
# Drawing takes as long as several steps.
_SECONDS_BETWEEN_PICTURES = 30


class RunRecorder(Recorder):
    """Saves the run of `trainer` in `folder`. Only the first rank writes.

    Args:
        cases: All the run's cases, by which `predict` will recognise their scans.
        checkpoints_only: Write nothing else until `write_records` is called, and then no pictures or page.
        around_first_checkpoint: A context in which to write the first checkpoint.
    """

    def __init__(
        self,
        folder: Path,
        trainer: Trainer,
        *,
        cases: Sequence[Fingerprint] = (),
        checkpoints_only: bool = False,
        around_first_checkpoint: AbstractContextManager[None] | None = None,
    ) -> None:
        self._folder = folder
        self._trainer = trainer
        self._scans = describe_scans(cases, trainer.run)
        self._progress = trainer.run.progress
        self._checkpoints_only = checkpoints_only
        self._around_checkpoint = around_first_checkpoint or nullcontext()
        self._saved_at = self._progress.seconds
        self._drawn_at = -math.inf
        self._crf_history = CRFHistory()
        self._snapshots = Snapshots()

    def restore(self, tensors: Tensors) -> None:
        """Take up the records of the earlier epochs from a checkpoint."""
        self._crf_history = CRFHistory(tensors.get("crf history", {}))
        self._snapshots = Snapshots(tensors.get("snapshots", {}))

    def on_start(self) -> None:
        if not self._crf_history.tensors:
            self._record_crf()
        # A new run writes nothing before one step has worked, so one that cannot start replaces nothing.
        if self._progress.step > 0:
            self._save()

    def on_step(self) -> None:
        is_due = self._progress.seconds - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        if is_due or self._progress.step == 1:
            self._write_checkpoint()

    def on_first_batch(self, classes: Tensor, logits: Tensor, refined: Tensor) -> None:
        self._snapshots.record(self._progress.step, classes, logits, refined)

    def on_validation(self) -> None:
        self._record_crf()
        self._save()

    def on_finish(self) -> None:
        self._save()

    def write_records(self) -> None:
        """Write the files that are made from a checkpoint. The page waits until the run is finished."""
        folder = self._folder
        run = self._trainer.run
        is_due = run.is_finished or run.progress.seconds - self._drawn_at > _SECONDS_BETWEEN_PICTURES
        draws = is_due and not self._checkpoints_only
        # They would describe another model: that of a run which this one replaces, or goes on from.
        for stale in (PAGE_FILE, TEST_FILE):
            (folder / stale).unlink(missing_ok=True)
        save_model(folder, run.description, self._trainer.best_weights)
        write_csv(folder / HISTORY_FILE, run.progress.history)
        self._crf_history.write(folder, run.description, is_last=run.is_finished or self._checkpoints_only, draws=draws)
        write_json(folder / RECORD_FILE, self._summary())
        if not draws:
            return
        self._drawn_at = run.progress.seconds
        crf_attached_at = None
        if run.progress.crf_steps:
            crf_attached_at = run.progress.step - run.progress.crf_steps
        plot_curves(folder / CURVES_FILE, run.progress.history, crf_attached_at, run.score_name)
        if run.is_finished:
            write_run_page(folder, run, self._snapshots.tensors)

    def _summary(self) -> dict[str, object]:
        """The content of training.json. `predict` reads its "scans", and `compare` its "step"."""
        run = self._trainer.run
        whole_validation = None
        if run.whole_scores is not None:
            whole_validation = asdict(run.whole_scores)
        return {
            "settings": asdict(run.settings),
            "validation_cases": run.validation_cases,
            "test_cases": run.test_cases,
            "labels": asdict(run.coverage),
            "recipe": asdict(SparseRecipe.of(run)),
            "validated_on": run.validated_on,
            "devices": self._trainer.ranks.count,
            "precision": self._trainer.precision,
            "step": run.progress.step,
            "crf_steps": run.progress.crf_steps,
            "seconds": run.progress.seconds,
            "best_step": run.progress.best_step,
            "best_dice": run.progress.best_dice,
            "whole_validation": whole_validation,
            "scans": self._scans,
        }

    def _record_crf(self) -> None:
        crf = self._trainer.model.crf
        if crf is not None:
            self._crf_history.record(crf, len(self._progress.history), self._progress.step)

    def _save(self) -> None:
        # The checkpoint goes first: the other files are made from it, and made again on resuming.
        self._write_checkpoint()
        if self._trainer.ranks.is_first and self._trainer.best_weights and not self._checkpoints_only:
            self.write_records()

    def _write_checkpoint(self) -> None:
        self._saved_at = self._progress.seconds
        if not self._trainer.ranks.is_first:
            return
        records = {"crf history": self._crf_history.tensors, "snapshots": self._snapshots.tensors}
        with self._around_checkpoint:
            write_checkpoint(self._folder, self._trainer.run, self._trainer.state() | records)
        self._around_checkpoint = nullcontext()


def describe_scans(cases: Sequence[Fingerprint], run: TrainingState) -> dict[str, dict[str, object]]:
    splits: dict[str, Split] = dict.fromkeys(run.validation_cases, "validation")
    splits |= dict.fromkeys(run.test_cases, "test")
    scans = {}
    for case in cases:
        assert case.digest is not None
        scans[case.name] = asdict(TrainingScan.of(splits.get(case.name, "train"), case.shape, case.digest))
    for number, scan in enumerate(run.inherited_scans, start=1):
        scans[f"scan {number} of the initial model"] = asdict(replace(scan, split="train"))
    return scans
