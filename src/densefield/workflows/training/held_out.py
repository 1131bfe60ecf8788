"""Scores the finished model on the cases that `test_share` kept from it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from densefield.datasets.loading import load_case, naming_case
from densefield.reports.data_files import write_csv
from densefield.reports.progress import counted
from densefield.reports.tables import means_table, print_table
from densefield.saved.model import Model
from densefield.workflows.evaluate import COLUMNS, score_pairs
from densefield.workflows.folder_lock import locked
from densefield.workflows.results import ResultFiles
from densefield.workflows.scoring import Scorer
from densefield.workflows.training.checkpoint import read_checkpoint
from densefield.workflows.training.job import Job
from densefield.workflows.training.page import write_run_page
from densefield.workflows.training.records import TEST_FILE


def score_held_out(job: Job, model: Model, *, progress: bool) -> None:
    """Through files, as `predict` and `evaluate` would. Only the scores stay, since people share run folders."""
    if not job.settings.test_share:
        return
    folder, (run, tensors) = job.folder, read_checkpoint(job.folder)
    cases = [case for case in job.data.cases if case.name in run.test_cases]
    background, *foreground = values = run.description.label_values
    score = Scorer(
        labels=foreground,
        background=background,
        ignore_label=run.settings.ignored_code,
        protocol="standard",
        axes=run.settings.axes,
        tile=None,
        progress=progress,
    )
    with locked(folder), TemporaryDirectory() as scratch:
        pairs = []
        for case in counted(cases, "Predicting the test cases", show=progress):
            files = ResultFiles.in_folder(Path(scratch), case.name, case.images[0], False, values)
            with naming_case(case.name):
                loaded = load_case(case)
                files.write(model.predict(loaded.image, mask=loaded.mask).labels, None)
            pairs.append((case.name, files.labels, case.label or Path()))
        tested = score_pairs(score, pairs, None, "the model's output", "the data set")
        write_csv(folder / TEST_FILE, tested.rows, columns=COLUMNS)
        write_run_page(folder, run, tensors["snapshots"], tested.summary)
    if progress:
        print_table(means_table(tested.summary, "unseen case"))
