"""The `compare` command, which takes the options of `train` too."""

from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from densefield.cli.app import (
    COMMON,
    Device,
    Overwrite,
    Switch,
    Typed,
    app,
    heading,
    only_typed,
    resumable,
)
from densefield.cli.train import BudgetFirst
from densefield.comparison.options import ComparisonOptions
from densefield.training.options import CRFKind, DataOptions, NetworkOptions, SparseOptions, TrainingCRFOptions

_HIDDEN = Parameter(show=False)


@dataclass(frozen=True, kw_only=True)
class _CompareRunOptions(BudgetFirst):
    """The options that mean something else in a comparison than in one run.

    Parameters
    ----------
    minutes
        The minutes for training all the arms in all the splits. By default 120, unless you give --steps.
        Reading, tuning and scoring come on top.
    steps
        The most training steps that an arm takes. By default as many as fit in --minutes.
    seed
        The random seed, which decides the splits, the starting weights and the patches.
    postprocess
        With sparse labels, let every arm keep only the largest component of the labels that the first arm chooses.
    patience
        End the shared warm-up after this many epochs in a row without improvement, and shorten every arm to match.
        An epoch is about a twentieth of an arm's training.
    """

    test_share: Annotated[float, _HIDDEN] = BudgetFirst.test_share  # --test-cases stands for it
    folds: Annotated[int | None, _HIDDEN] = None  # and --splits for this


@dataclass(frozen=True, kw_only=True)
class _CompareNetworkOptions(NetworkOptions):
    init: Annotated[str | None, _HIDDEN] = None


@dataclass(frozen=True, kw_only=True)
class _CompareCRFOptions(TrainingCRFOptions):
    crf: Annotated[CRFKind, _HIDDEN] = TrainingCRFOptions.crf  # --methods chooses it


@dataclass(frozen=True, kw_only=True)
class _CompareSparseOptions(SparseOptions):
    crf_loss: Annotated[float | None, _HIDDEN] = None  # --methods chooses it


@dataclass(frozen=True, kw_only=True)
class _ComparisonOptions(ComparisonOptions):
    splits: Annotated[int, COMMON] = ComparisonOptions.splits


# Of the table of changes, a terminal has room for the arm, the change, its interval and the corrected p.
_TERMINAL_COLUMNS = (0, 2, 3, 5)
_COMPARISON = _ComparisonOptions()
_RUN = _CompareRunOptions()
_NETWORK = _CompareNetworkOptions()
_CRF = _CompareCRFOptions()
_SPARSE = _CompareSparseOptions()
_DATA = DataOptions()


@app.command(sort_key=5.5)
def compare(
    dataset: Path,
    /,
    *,
    out: Path,
    methods: list[str] | None = None,
    comparison: Annotated[_ComparisonOptions, heading("Comparison")] = _COMPARISON,
    run: Annotated[_CompareRunOptions, heading("Training, for every arm")] = _RUN,
    network: Annotated[_CompareNetworkOptions, heading("Network, for every arm")] = _NETWORK,
    crf: Annotated[_CompareCRFOptions, heading("CRF, for every arm that trains one")] = _CRF,
    sparse: Annotated[_CompareSparseOptions, heading("Sparse labels, for every arm")] = _SPARSE,
    data: Annotated[DataOptions, heading("Data, for every arm")] = _DATA,
    predictions: list[str] | None = None,
    config: Path | None = None,
    resume: Switch = False,
    jobs: int = 1,
    device: Device = None,
    overwrite: Overwrite = False,
    typed: Typed = (),
) -> None:
    """Find out whether a CRF helps on your data: train and score it fairly beside a plain CNN.

    Example: densefield compare hippocampus --out comparison --minutes 60

    Parameters
    ----------
    dataset
        A folder of scans and label maps, laid out as `densefield check --help` lists, or a CSV of cases.
    out
        The folder for the report, the tables and each arm's model.
    methods
        The methods to compare, each of which is called an arm. By default postproc, spatial, intensity and posterior.
        postproc tunes a CRF on the CNN's outputs. The others, and e1 to e5 and d1 to d4, are those of train's --crf.
        An encoder's name is a method too. Add options of train with +, as in resnet50+intensity+iterations=10.
        For sparse labels, by default labelled-only, posterior, crf-loss, default and, with --dense, dense.
        The plain CNN, the same with another seed, and its largest components are always compared.
    predictions
        Also compare folders of label maps that were made elsewhere, each given as FOLDER or NAME=FOLDER.
    config
        A TOML file of these options, whose methods may also be tables.
    resume
        Go on with the comparison in --out. You may add predictions and splits, or list the methods anew.
    jobs
        How many arms run side by side. They share the cores, and take the GPUs in turn.
    """
    options = only_typed(typed, comparison, run, network, crf, sparse, data)
    with resumable():
        from densefield.comparison.compare import compare
        from densefield.reports.pages import PAGE_FILE
        from densefield.reports.tables import print_table

        result = compare(
            dataset,
            out,
            methods=methods,
            predictions=predictions,
            config=config,
            resume=resume,
            overwrite=overwrite,
            device=device,
            jobs=jobs,
            **options,
        )
    changes = result.tables[1]
    shown = itemgetter(*_TERMINAL_COLUMNS)
    print_table(replace(changes, columns=shown(changes.columns), rows=[shown(row) for row in changes.rows]))
    print(f"\n{result.verdict}")
    for remark in result.summary["remarks"]:
        print(remark)
    print(f"The report is {out / PAGE_FILE}")
