"""Scores a finished run on the cases that `test_share` kept from it, or each fold on its own test cases."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from densefield.datasets.cases import Case
from densefield.evaluation.pairs import Evaluation, MixedUnitsError, score_pairs
from densefield.evaluation.report import means_table
from densefield.evaluation.scoring import Scorer
from densefield.model.inference import PredictOptions
from densefield.model.model import Model, load
from densefield.outputs.locks import locked
from densefield.outputs.result_files import ResultFiles
from densefield.outputs.tables import write_csv
from densefield.prediction.predict import Predictor
from densefield.prediction.shared_model import SharedModel
from densefield.reports.tables import print_table
from densefield.tiling.runner import Runner
from densefield.training.cases import warn_user
from densefield.training.checkpoint import read_checkpoint
from densefield.training.records import TEST_FILE
from densefield.training.report import write_folds_page, write_run_page
from densefield.training.run_folder import RunConfig, stored_folds

_TILE = 256
_SIDES = ("the model's output", "the data set")


def score_held_out(job: RunConfig, model: Model, *, progress: bool) -> None:
    """Score the test cases as `predict` and `evaluate` would. Only the scores stay, since people share run folders."""
    if not job.settings.test_share and not job.settings.folds:
        return
    with locked(job.folder), TemporaryDirectory() as scratch:
        run, tensors = read_checkpoint(job.folder)
        folders = stored_folds(job.folder) or [job.folder]
        runs = {folder.name: read_checkpoint(folder)[0] for folder in folders}
        by_name = {case.name: case for case in job.data.cases}
        predictions: dict[str, Path] = {}
        try:
            for folder in folders:
                cases = [by_name[name] for name in runs[folder.name].test_cases if by_name[name].label]
                # A fold's own post-processing was chosen without its test cases, and the ensemble's was not.
                shared = SharedModel(load(folder, device=model.device), folder, str(model.device))
                predictions |= _predict(shared, cases, Path(scratch), progress)
            evaluation = _evaluate(job, model, predictions)
        except (ValueError, OSError) as error:
            raise ValueError(f"The model is saved in {job.folder}, but testing it failed: {error}") from error
        write_csv(job.folder / TEST_FILE, evaluation.rows, columns=evaluation.columns)
        if run.folds:
            write_folds_page(job.folder, runs, evaluation)
        else:
            write_run_page(job.folder, run, tensors["snapshots"], evaluation)
    if progress:
        print_table(means_table(evaluation.summary, "unseen case"))


def _predict(model: SharedModel, cases: Sequence[Case], out: Path, progress: bool) -> dict[str, Path]:
    """Write a label map for each case in the folder `out`, and return their paths by the cases' names."""
    runner = Runner(None, None, str(model.get().device), progress=progress)
    # The test cases were checked beside the others, before training.
    predictor = Predictor(model, runner, PredictOptions(allow_unusual=True))
    manifests = []
    label_maps = {}
    for case in cases:
        files = ResultFiles.in_folder(out, case.name, case.images[0], False, model.get().description.label_values)
        manifests.append(predictor.record(case, files, overwrite=False, ledger=None))
        label_maps[case.name] = files.labels
    predictor.run(cases, manifests)
    return label_maps


def _evaluate(job: RunConfig, model: Model, predictions: Mapping[str, Path]) -> Evaluation:
    background = model.description.label_values[0]
    scorer = Scorer(
        labels=list(model.description.reported),
        structures=job.data.structures,
        background=background,
        ignore_label=job.settings.ignored_code,
        only_painted_slices=job.settings.labelled == "slices",
        protocol="standard",
        axes=job.settings.axes,
        voxel_size=job.settings.voxel_size,
        tile=None,
        progress=False,
    )
    pairs = []
    for case in sorted(job.data.cases, key=lambda case: case.name):
        if case.name in predictions:
            assert case.label is not None
            pairs.append((case.name, predictions[case.name], case.label))
    classes = model.description.label_values
    names = job.data.names
    try:
        return score_pairs(scorer, pairs, classes, *_SIDES, label_names=names)
    except MixedUnitsError:
        warn_user("The test cases differ in their unit of length, so they get no H95 or lesion metrics.")
        # Scoring by tiles counts overlaps alone, which need no unit.
        return score_pairs(replace(scorer, tile=_TILE), pairs, classes, *_SIDES, label_names=names)
