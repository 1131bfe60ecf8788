"""Read every case of a data set once, and gather all that is wrong with it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.checks.images import image_problems
from densefield.datasets.checks.labels import label_order, label_problems, named_labels
from densefield.datasets.checks.problem import Problem
from densefield.datasets.fingerprint import Fingerprint, fingerprint
from densefield.datasets.loading import Loaded, load_case


@dataclass(frozen=True)
class Findings:
    """`cases` are those that could be read. `label_values` start with the background."""

    cases: list[Fingerprint]
    label_values: tuple[int, ...]
    label_names: dict[int, str]
    problems: list[Problem]


def examine(
    dataset: Dataset,
    cases: Iterable[Case],
    *,
    ignore_label: int | None = None,
    in_voxels: bool = False,
    slices: bool = False,
    on_loaded: Callable[[Case, Loaded], None] | None = None,
) -> Findings:
    """`cases` are the ones of `dataset` to read, one in memory at a time."""
    problems, read = list(_listing_problems(dataset)), []
    for case in filter(lambda case: case.images, cases):
        try:
            loaded = load_case(case).for_model(slices=slices)
            read.append(fingerprint(case, loaded, ignore_label=ignore_label, in_voxels=in_voxels))
        except ValueError as error:
            problems += [Problem("unusable file", text, (case.name,)) for text in str(error).splitlines()]
            continue
        if on_loaded:
            on_loaded(case, loaded)
    names = named_labels(read, dataset)
    values = label_order(read, names)
    if read:
        is_whole = not problems
        problems += [*image_problems(read, dataset), *label_problems(read, dataset, values, is_whole=is_whole)]
    return Findings(read, values, names, sorted(problems, key=lambda problem: not problem.is_error))


def _listing_problems(dataset: Dataset) -> Iterable[Problem]:
    yield from (Problem("listing", fault) for fault in dataset.faults)
    if not any(case.label for case in dataset.cases):
        yield Problem(
            "no labels", f"There are no labelled cases to train on. Expected label maps in {dataset.label_home}."
        )
        return
    if not any(case.images for case in dataset.cases):
        yield Problem("no images", "There are label maps but no images. Add the scans, or choose some with --channels.")
        return
    if all(case.is_validation for case in dataset.cases):
        yield Problem("listing", "Every labelled case is for validation or testing. Give some the split train.")
    yield from _partnerless(dataset.cases, dataset, is_error=True)
    if any(case.label for case in dataset.test_cases):
        yield from _partnerless(dataset.test_cases, dataset, is_error=False)


def _partnerless(cases: Sequence[Case], dataset: Dataset, *, is_error: bool) -> Iterable[Problem]:
    for case in cases:
        if not case.images:
            text = f"{case.label} has no partner among the images. Add or rename its image, or move it away."
            yield Problem("label map without an image", f"case {case.name}: {text}", (case.name,), is_error)
        elif not case.label:
            home = f" in {dataset.label_home}" * is_error
            text = f"{case.images[0]} has no partner{home}. Add or rename its label map, or move the case away."
            yield Problem("image without a label map", f"case {case.name}: {text}", (case.name,), is_error)
