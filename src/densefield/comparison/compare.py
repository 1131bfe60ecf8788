"""Train and score a CNN with and without CRFs, fairly and over several splits, and say whether any CRF helped."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from densefield.checking.coverage import Coverage
from densefield.checking.findings import Findings
from densefield.checking.labels import label_order
from densefield.comparison.budget import affordable_steps, with_networks
from densefield.comparison.outcomes import gather_outcomes
from densefield.comparison.plan import DenseMasks, Plan
from densefield.comparison.report import Comparison, write_results
from densefield.comparison.request import Method, Predictions, Request, read_request
from densefield.comparison.scores import score_outside_predictions
from densefield.comparison.splits import Split, draw_splits
from densefield.comparison.state import (
    ComparisonState,
    check_folder,
    lock_folder,
    read_state,
    remove_results,
    remove_splits,
    write_state,
)
from densefield.comparison.tasks import run_tasks
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import raise_faults
from densefield.datasets.grouping import unassigned_faults
from densefield.devices import choose_device
from densefield.images.guards import first_few
from densefield.images.label_codes import listed
from densefield.outputs.progress import TrainingDisplay
from densefield.training.cases import checked_cases, open_for, with_ignore_label
from densefield.training.distributed.group import Ranks
from densefield.training.plan_text import aligned
from densefield.training.splits import absent_labels


def compare(
    dataset: str | Path,
    out: str | Path,
    *,
    methods: Method | Iterable[Method] | None = None,
    predictions: Predictions | None = None,
    config: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    jobs: int = 1,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Compare the methods on the labelled cases of `dataset`, and write the tables and the page to the folder `out`.

    Args:
        dataset: A folder of scans and label maps, or a CSV of cases. It needs at least three subjects.
        out: The folder for the report, the tables and each arm's model.
        methods: Names such as "posterior", "e1" or "resnet50+intensity+iterations=10", or dictionaries of `train`'s
            options with a "name". By default the first paper's five, or the ways to learn from sparse labels.
        predictions: Folders of label maps that were made elsewhere, or a dictionary of them by name.
        config: A TOML file of settings and methods. Keywords override it.
        resume: Go on with the comparison in `out`. Methods, splits and test cases may change.
        overwrite: Replace an earlier comparison in `out`, with all its models.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        jobs: How many arms run side by side, sharing the cores.
        settings: The command's options, such as `splits=3`, and `train`'s. `minutes` is for all the training together.

    Returns:
        A `Comparison`, with the `verdict` as a sentence, and the rows of its `results` and `tests`.

    Example:
        comparison = densefield.compare("hippocampus", "comparison", methods=["posterior"], splits=3, minutes=60)
        print(comparison.verdict)
    """
    folder = Path(out)
    display = TrainingDisplay(show=progress)
    if not isinstance(jobs, int) or jobs < 1:
        raise ValueError(f"jobs is {jobs!r}; expected a whole number above zero.")
    resumed = None
    if resume:
        resumed = read_state(folder)
    request = read_request(methods, predictions, settings, config, resumed)
    data = _open_dataset(Path(dataset), request)
    request = _with_ignore_label(request, data)

    outside_folders = [arm.predictions for arm in request.arms if arm.predictions]
    inputs = [Path(dataset), *data.files, *outside_folders]
    dense_data = None
    if request.options.dense:
        dense_data = open_for(Path(request.options.dense), [replace(request.arms[0].settings, label_file=None)])
        inputs += [Path(request.options.dense), *dense_data.files]
    check_folder(folder, inputs, resume=resume, overwrite=overwrite)
    with lock_folder(folder):
        # Another command may have begun or finished here in the meantime.
        if not overwrite and read_state(folder) != resumed:
            raise FileExistsError(f"Another comparison has just written to {folder}. Run the command again.")

        torch_device = choose_device(device)
        findings = _check_cases(data, request, resumed, display)
        test_names = {case.name for case in _test_set(data, request)}
        coverage = Coverage.of([case for case in findings.cases if case.name not in test_names])
        if coverage.is_sparse:  # which has arms of its own
            request = _with_ignore_label(read_request(methods, predictions, settings, config, resumed, coverage), data)
        plan = _draft_plan(data, findings, request, resumed, folder, torch_device, display)
        if dense_data is not None:
            plan = replace(plan, dense=_checked_dense_masks(dense_data, plan, display))
        if resumed:
            plan = resumed.continue_plan(plan)
        plan = with_networks(plan)
        outside_scores = {arm.title: score_outside_predictions(plan, arm) for arm in plan.arms if arm.predictions}
        if not resumed:
            plan = replace(plan, steps=affordable_steps(plan, progress=progress))
        display.note(_describe_plan(plan))

        # Nothing is removed until every check has passed.
        remove_results(folder)
        if not resumed:
            remove_splits(folder)
        write_state(plan, request.shared, resumed)
        run_tasks(plan, jobs, progress=progress)
        return write_results(gather_outcomes(plan, outside_scores))


def _open_dataset(source: Path, request: Request) -> Dataset:
    """Open the data set, without any validation split of its own: a comparison draws one for each split."""
    data = open_for(source, [arm.settings for arm in request.arms])
    if request.options.use_test_set and not _labelled_test_cases(data):
        raise ValueError(f"{source} has no test cases with label maps. Leave use_test_set out.")
    return data.with_each(lambda case: replace(case, is_validation=False))


def _with_ignore_label(request: Request, data: Dataset) -> Request:
    """Give every arm the data set's ignore label."""
    arms = [replace(arm, settings=with_ignore_label(arm.settings, data)) for arm in request.arms]
    return replace(request, arms=tuple(arms))


def _test_set(data: Dataset, request: Request) -> list[Case]:
    if request.options.use_test_set:
        return _labelled_test_cases(data)
    return []


def _check_cases(
    data: Dataset, request: Request, resumed: ComparisonState | None, display: TrainingDisplay
) -> Findings:
    if data.reading:
        display.note(f"Taking {data.reading}.")
    if not resumed:
        raise_faults(unassigned_faults(data.every_case))
    cases = [*data.cases, *_test_set(data, request)]
    return checked_cases(data, cases, request.arms[0].settings, Ranks(), display.show, is_resumed=resumed is not None)


def _checked_dense_masks(dense: Dataset, plan: Plan, display: TrainingDisplay) -> DenseMasks:
    """Check that `dense` has a full mask for each of the plan's training cases, on the same scan and numbered alike."""
    source = plan.options.dense
    cases = [case for case in dense.every_case if case.label and case.name in plan.fingerprints]
    missing = sorted({case.name for case in plan.data.cases} - {case.name for case in cases})
    if missing:
        raise ValueError(
            f"{source} has no mask for {first_few(missing)}. --dense needs one for every case, under the same name. If "
            "you have only a few, put them in the data set in place of those cases' sparse labels."
        )
    # As on resuming, the values are not judged: they need only match the data set's.
    settings = replace(plan.settings, labelled="all")
    findings = checked_cases(dense, cases, settings, Ranks(), display.show, is_resumed=True)
    other_scans = [case.name for case in findings.cases if case.digest != plan.fingerprints[case.name].digest]
    if other_scans:
        raise ValueError(
            f"In {source}, {first_few(other_scans)} have other scans than in the data set. Match the names."
        )
    not_dense = [case.name for case in findings.cases if case.labelling != "dense"]
    if not_dense or set(findings.label_values) != set(plan.label_values):
        raise ValueError(
            f"{source} must hold full masks with the labels {listed(plan.label_values)}, as the data set numbers them. "
            f"It has {listed(findings.label_values)}, and {len(not_dense)} of its masks are mostly unlabelled."
        )
    return DenseMasks(dense, {case.name: case for case in findings.cases})


def _draft_plan(
    data: Dataset,
    findings: Findings,
    request: Request,
    resumed: ComparisonState | None,
    folder: Path,
    device: torch.device,
    display: TrainingDisplay,
) -> Plan:
    """Draw the splits. The plan's networks and steps are filled in later."""
    settings = request.arms[0].settings
    test_set_names = {case.name for case in _test_set(data, request)}
    fingerprints = findings.cases
    if resumed and resumed.parts_a_subject(fingerprints):
        fingerprints = [replace(case, subject=None) for case in fingerprints]
        display.note(
            "This comparison began with splits that part a subject's cases, which flatters its scores. A new one keeps "
            "them together."
        )
    cases_to_split = [case for case in fingerprints if case.name not in test_set_names]
    splits: list[Split] = []
    if resumed:
        splits += resumed.stored_splits(request.options, test_set_names)
    if len(splits) < request.options.splits:
        splits += draw_splits(fingerprints, test_set_names, request.options, settings)[len(splits) :]
    plan = Plan(
        folder=folder,
        data=replace(data, label_names=findings.label_names),
        fingerprints={case.name: case for case in fingerprints},
        label_values=label_order(cases_to_split, findings.label_names),
        options=request.options,
        arms=request.arms,
        splits=splits,
        device=device,
        steps=0,
        networks={},
    )
    if not plan.scored_labels:
        raise ValueError(
            "The wmh protocol scores no label of this data set, as it counts 2 as background. Leave it out."
        )
    return plan


def _labelled_test_cases(data: Dataset) -> list[Case]:
    return [case for case in data.test_cases if case.label and case.images]


def _labels_absent_from_validation(plan: Plan) -> set[int]:
    absent = set()
    for split in plan.splits:
        absent.update(absent_labels([plan.fingerprints[name] for name in split.validation], plan.label_values))
    return absent


def _describe_plan(plan: Plan) -> str:
    split = plan.splits[0]
    lines = plan.network_lines()
    coverage = Coverage.of([plan.fingerprints[name] for name in split.training])
    if coverage.is_sparse:
        lines["cases"] = coverage.describe()
    lines["arms"] = "; ".join(arm.title for arm in plan.arms)
    lines["splits"] = (
        f"{len(plan.splits)}, the first with {len(split.training)} cases to train, "
        f"{len(split.validation)} to validate and {len(split.test)} to test on"
    )
    absent = sorted(_labels_absent_from_validation(plan))
    if absent:
        lines["validation"] = f"scores the label(s) {listed(absent)} on training cases, where it has none with them"
    lines["steps"] = f"up to {plan.steps:,} for each arm"
    return aligned(lines)
