"""Train and score a CNN with and without CRFs, fairly and over several splits, and say whether any CRF helped."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from densefield.checking.labels import label_order
from densefield.comparison.budget import affordable_steps, with_networks
from densefield.comparison.folder import check_folder, clear, taken
from densefield.comparison.methods import Method
from densefield.comparison.outcomes import gather
from densefield.comparison.outside import score_outside
from densefield.comparison.plan import Plan
from densefield.comparison.request import Predictions, Request, read_request
from densefield.comparison.results import Comparison, write_results
from densefield.comparison.splits import draw_splits
from densefield.comparison.state import read_record, write_record
from densefield.comparison.tasks import run_tasks
from densefield.datasets.cases import Case, Dataset
from densefield.devices import choose_device
from densefield.outputs.progress import TrainingDisplay
from densefield.training.cases import checked_cases, open_for, with_ignore_label
from densefield.training.distributed.group import Ranks
from densefield.training.planning import aligned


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
        methods: Names such as "posterior", "e1" or "resnet50+intensity+iterations=10", or dictionaries of `train`'s
            options with a "name". By default the first paper's five.
        predictions: Folders of label maps that were made elsewhere, or a dictionary of them by name.
        config: A TOML file of settings and methods. Keywords override it.
        resume: Go on with the comparison in `out`. Methods, splits and test cases may change.
        jobs: How many arms run side by side, sharing the cores.
        settings: The command's options, such as `splits=3`, and `train`'s. `minutes` is for all the training together.
    """
    source, folder, display = Path(dataset), Path(out), TrainingDisplay(show=progress)
    if not isinstance(jobs, int) or jobs < 1:
        raise ValueError(f"jobs is {jobs!r}; expected a whole number above zero.")
    resumed = read_record(folder) if resume else None
    request = read_request(methods, predictions, settings, Path(config) if config else None, resumed)
    data, request = _open(source, request)
    inputs = [source, *data.files, *(arm.predictions for arm in request.arms if arm.predictions)]
    check_folder(folder, inputs, resume=resume, overwrite=overwrite)
    with taken(folder):
        # Another command may have begun or finished here in the meantime.
        if not overwrite and read_record(folder) != resumed:
            raise FileExistsError(f"Another comparison has just written to {folder}. Run the command again.")
        plan = _plan(data, request, folder, device, display)
        if resumed:
            plan = resumed.continued(plan)
        plan = with_networks(plan)
        outside = {arm.title: score_outside(plan, arm) for arm in plan.arms if arm.predictions}
        if not resumed:
            plan = replace(plan, steps=affordable_steps(plan, progress=progress))
        display.note(_announcement(plan))
        clear(folder, splits_too=not resumed)
        write_record(plan, request.shared, resumed)
        run_tasks(plan, jobs, progress=progress)
        return write_results(gather(plan, outside))


def _open(source: Path, request: Request) -> tuple[Dataset, Request]:
    """The request takes on the data set's ignore label."""
    data = open_for(source, [arm.settings for arm in request.arms])
    if request.options.use_test_set and not _labelled_test_cases(data):
        raise ValueError(f"{source} has no test cases with label maps. Leave use_test_set out.")
    arms = tuple(replace(arm, settings=with_ignore_label(arm.settings, data)) for arm in request.arms)
    return data.with_each(lambda case: replace(case, is_validation=False)), replace(request, arms=arms)


def _plan(data: Dataset, request: Request, folder: Path, device: str | None, display: TrainingDisplay) -> Plan:
    """Still without its networks and steps."""
    shared, target = request.arms[0].settings, choose_device(device)
    if data.reading:
        display.note(f"Taking {data.reading}.")
    test_set = _labelled_test_cases(data) if request.options.use_test_set else []
    findings = checked_cases(data, [*data.cases, *test_set], shared, Ranks(), display.show)
    tested = {case.name for case in test_set}
    plan = Plan(
        folder=folder,
        data=replace(data, label_names=findings.label_names),
        fingerprints={case.name: case for case in findings.cases},
        label_values=label_order([case for case in findings.cases if case.name not in tested], findings.label_names),
        options=request.options,
        arms=request.arms,
        splits=draw_splits(findings.cases, tested, request.options, shared),
        device=target,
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


def _announcement(plan: Plan) -> str:
    split = plan.splits[0]
    lines = plan.network_lines | {
        "arms": "; ".join(arm.title for arm in plan.arms),
        "splits": f"{len(plan.splits)}, the first with {len(split.training)} cases to train, "
        f"{len(split.validation)} to validate and {len(split.test)} to test on",
        "steps": f"up to {plan.steps:,} for each arm",
    }
    return aligned(lines)
