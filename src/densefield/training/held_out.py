"""Scores the finished model on the cases that `test_share` kept from it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from densefield.datasets.cases import Case
from densefield.evaluation.evaluate import COLUMNS, Evaluation, MixedUnitsError, score_pairs
from densefield.evaluation.report import means_table
from densefield.evaluation.scoring import Scorer
from densefield.model.model import Model
from densefield.outputs.checks import locked
from densefield.outputs.result_files import ResultFiles
from densefield.outputs.tables import write_csv
from densefield.prediction.predict import Predictor
from densefield.prediction.shared_model import SharedModel
from densefield.reports.tables import print_table
from densefield.tiling.runner import Runner
from densefield.training.checkpoint import read_checkpoint
from densefield.training.records import TEST_FILE
from densefield.training.report import write_run_page
from densefield.training.run_folder import RunConfig

_CHUNK = 256
_SIDES = ("the model's output", "the data set")


def score_held_out(job: RunConfig, model: Model, *, progress: bool) -> None:
    """As `predict` and `evaluate` would. Only the scores stay, since people share run folders."""
    if not job.settings.test_share:
        return
    with locked(job.folder), TemporaryDirectory() as scratch:
        run, tensors = read_checkpoint(job.folder)
        by_name = {case.name: case for case in job.data.cases}
        cases = [by_name[name] for name in run.test_cases]
        try:
            tested = _scores(job, model, cases, _predicted(job, model, cases, Path(scratch), progress))
        except (ValueError, OSError) as error:
            raise ValueError(f"The model is saved in {job.folder}, but testing it failed: {error}") from error
        write_csv(job.folder / TEST_FILE, tested.rows, columns=COLUMNS)
        write_run_page(job.folder, run, tensors["snapshots"], tested)
    if progress:
        print_table(means_table(tested.summary, "unseen case"))


def _predicted(job: RunConfig, model: Model, cases: Sequence[Case], out: Path, progress: bool) -> list[Path]:
    device, values = str(model.device), model.description.label_values
    runner = Runner(None, None, device, progress=progress)
    predictor = Predictor(SharedModel(model, job.folder, device), runner, probabilities=False, crf=True)
    files = [ResultFiles.in_folder(out, case.name, case.images[0], False, values) for case in cases]
    predictor.run(cases, [predictor.record(*pair, overwrite=False) for pair in zip(cases, files, strict=True)], out)
    return [one.labels for one in files]


def _scores(job: RunConfig, model: Model, cases: Sequence[Case], predicted: Sequence[Path]) -> Evaluation:
    background, *foreground = model.description.label_values
    score = Scorer(
        labels=foreground,
        background=background,
        ignore_label=job.settings.ignored_code,
        protocol="standard",
        axes=job.settings.axes,
        tile=None,
        progress=False,
    )
    pairs = [(case.name, path, case.label or Path()) for case, path in zip(cases, predicted, strict=True)]
    try:
        return score_pairs(score, pairs, None, *_SIDES)
    except MixedUnitsError:
        warnings.warn(
            "The test cases differ in their unit of length, so they get no H95 or lesion metrics.", stacklevel=4
        )
        return score_pairs(replace(score, tile=_CHUNK), pairs, None, *_SIDES)
