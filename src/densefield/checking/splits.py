"""Check that a data set's own splits can give honest scores."""

from collections.abc import Iterator, Sequence

from densefield.checking.findings import Findings
from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import Problem
from densefield.datasets.cases import Dataset
from densefield.datasets.grouping import IF_MISREAD, subject_faults
from densefield.datasets.splits import group_linked_cases
from densefield.images.guards import first_few
from densefield.images.label_codes import as_label


def split_problems(dataset: Dataset, findings: Findings) -> list[Problem]:
    """What keeps a new run from using these splits. A resumed one keeps the split that it began with."""
    problems = [Problem("listing", fault) for fault in dataset.split_faults]
    problems += [Problem("subjects", f"{fault} {IF_MISREAD}") for fault in subject_faults(dataset)]
    return [*problems, *_labels_not_in_validation(dataset, findings)]


def subjects_of(cases: Sequence[Fingerprint]) -> list[list[str]]:
    """The names of each subject's cases, with any copies of their images."""
    return group_linked_cases({case.name: (case.subject, case.digest) for case in cases})


def _labels_not_in_validation(dataset: Dataset, findings: Findings) -> Iterator[Problem]:
    """Find the labels on which a model that predicts nothing would score as well as any."""
    is_validation = {case.name: case.is_validation for case in dataset.cases}
    validation = [case for case in findings.cases if is_validation.get(case.name)]
    training = [case for case in findings.cases if is_validation.get(case.name) is False]
    if not validation:
        return
    names = tuple(case.name for case in validation)
    for label in findings.label_values[1:]:
        if any(label in case.structures for case in validation):
            continue
        holders = [case for case in training if label in case.structures]
        # Training cannot spare a label's only subject, and so scores the label on that.
        if len(subjects_of(holders)) > 1:
            text = (
                f"No validation case ({first_few(names)}) holds the label {as_label(label)}, so validation cannot tell "
                f"a model that finds it from one that never does. Move a subject that has it to validation "
                f"({first_few([case.name for case in holders])}), or list no validation cases and have them drawn."
            )
            yield Problem("label not in validation", text, names)
