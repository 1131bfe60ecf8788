"""Find everything that is wrong with a data set, and show what it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from densefield.checking.findings import examine
from densefield.checking.problem import Problem
from densefield.checking.report import (
    Thumbnail,
    case_rows,
    cut_thumbnail,
    summarize_dataset,
    write_contact_sheet,
    write_dataset_page,
)
from densefield.checking.splits import split_problems
from densefield.datasets.cases import Case
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import LoadedCase
from densefield.images.label_codes import Label
from densefield.images.sparse_labels import EMPTY_SLICE
from densefield.options.base import Labelled, check_choice
from densefield.outputs.checks import check_outputs
from densefield.outputs.ledger import Ledger
from densefield.outputs.progress import counted
from densefield.outputs.tables import write_csv
from densefield.reports.figures import evenly
from densefield.reports.pages import PAGE_FILE

SHEET = "contact-sheet.png"
TABLE = "cases.csv"
_MOST_THUMBNAILS = 600


@dataclass(frozen=True)
class Check:
    """What `check` found.

    Attributes:
        problems: The errors, then the warnings.
        summary: The lines that the command prints, by their heading.
        rows: The rows of cases.csv.
    """

    problems: list[Problem]
    summary: dict[str, str]
    rows: list[dict[str, Any]]

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.is_error]


def check(
    dataset: str | Path,
    *,
    out: str | Path | None = None,
    label_file: str | None = None,
    channels: Sequence[str] | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    subject: str | None = None,
    ignore_label: Label | None = None,
    labelled: Labelled = "auto",
    allow_unusual: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Check:
    """Read every case, the test cases too, and make the checks that `train` does. Problems are returned, not raised.

    Args:
        dataset: A data set's folder, or a CSV of its cases. Its images are 2D or 3D, with any number of channels.
        out: A folder for the report, the contact sheet and the table of cases. Without one nothing is written.
        label_file: The name of the label map in each subject's folder, or its column in a CSV.
        channels: The names of the channels to use, in order.
        axes: The order of the stored axes, such as "CZYX", for files that do not name them.
        voxel_size: In millimetres, slowest axis first, for files that state none.
        subject: A CSV's column of subjects, a regular expression that finds them in the names, or "none".
        ignore_label: The value of unlabelled voxels.
        labelled: "slices" if only the slices that hold a label were painted, or "all" if the label maps are complete
            though they look like strokes. "auto" reports maps that look unfinished.
        allow_unusual: Accept cases whose intensities or voxel size are far from those of the others.
        overwrite: Replace an earlier report in `out`.
        progress: Show progress on standard error.

    Returns:
        The `problems`, the `errors` among them, a `summary`, and `rows` with one entry for each case.

    >>> import tempfile
    >>> from densefield.datasets import write_phantom_dataset
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_phantom_dataset(folder, training=3, test=1, shape=(32, 32))
    ...     result = check(folder, progress=False)
    >>> result.errors, result.summary["cases"]
    ([], '3 train, 1 test')
    """
    data = open_dataset(
        dataset, label_file=label_file, channels=channels, axes=axes, voxel_size=voxel_size, subject=subject
    )
    check_choice("labelled", labelled, get_args(Labelled))
    ignored_label = data.ignored(ignore_label)
    if labelled == "slices" and ignored_label is None:
        ignored_label = EMPTY_SLICE
    pictured_cases: set[Case] = set()
    if out is not None:
        out = Path(out)
        outputs = [out / PAGE_FILE, out / SHEET, out / TABLE]
        check_outputs(outputs, inputs=[Path(dataset), *data.files], overwrite=overwrite, ledger=Ledger(out))
        pictured_cases = set(evenly(data.every_case, _MOST_THUMBNAILS))
    thumbnails: dict[str, Thumbnail] = {}

    def keep_thumbnail(case: Case, loaded: LoadedCase) -> None:
        if case in pictured_cases:
            thumbnails[case.name] = cut_thumbnail(loaded.image, loaded.labels)

    cases = counted(data.every_case, "Checking cases", show=progress)
    findings = examine(
        data,
        cases,
        ignore_label=ignored_label,
        labelled=labelled,
        allow_unusual=allow_unusual,
        on_loaded=keep_thumbnail,
    )
    findings = replace(findings, problems=[*split_problems(data, findings), *findings.problems])
    summary = summarize_dataset(data, findings)
    rows = case_rows(data, findings)
    if out is not None:
        with Ledger(out).recording(outputs):
            write_csv(out / TABLE, rows)
            write_contact_sheet(out / SHEET, thumbnails, findings.label_values, findings.label_names)
            write_dataset_page(out / PAGE_FILE, Path(dataset).resolve().name, findings, summary, rows, thumbnails)
    return Check(findings.problems, summary, rows)
