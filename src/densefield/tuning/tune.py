"""Search for the CRF that best refines a model's outputs, and find out whether it helps."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Case, Dataset, background_of
from densefield.datasets.folders import raise_faults
from densefield.datasets.grouping import checked_subject, unassigned_faults, with_subjects
from densefield.datasets.layouts import open_dataset
from densefield.datasets.layouts.table import is_table
from densefield.devices import choose_device_name
from densefield.images.guards import first_few
from densefield.images.label_codes import as_label
from densefield.images.mask_files import undrawn_labels
from densefield.images.sparse_labels import NOT_MEASURED, labelling_of
from densefield.metrics.target import CustomMetric, TargetMetric
from densefield.options.files import SETTINGS_FILE, check_names
from densefield.outputs.checks import check_resumable
from densefield.outputs.ledger import noted_splits
from densefield.outputs.locks import locked
from densefield.outputs.progress import SearchDisplay, counted
from densefield.outputs.result_files import Paths, as_paths
from densefield.outputs.tables import write_csv, write_json
from densefield.refinement.cases import given_voxel_size
from densefield.refinement.inputs import PredictedCase
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.pairing import Predictions, find_predictions, find_references
from densefield.refinement.refiner import with_iterations
from densefield.refinement.settings import choose_settings, plain_numbers, write_settings
from densefield.reports.pages import PAGE_FILE
from densefield.tuning.cases import (
    LabelledCase,
    check_not_mirrored,
    ignored_code,
    load_cases,
    numbered_alike,
    scored_labels,
)
from densefield.tuning.explanation import draw_explanation, explain, why_unexplained
from densefield.tuning.options import Metric, SearchOptions
from densefield.tuning.report import write_tuning_page
from densefield.tuning.search import CaseChanges, Search
from densefield.tuning.space import Space, Trial, plan_space, rounded
from densefield.tuning.splits import split_cases, split_caveats
from densefield.tuning.state import RECORD_FILE, TRIALS_FILE, read_record, stored_cases, write_record, write_trials
from densefield.tuning.verdict import judge
from densefield.tuning.workers import Workers, usual_jobs

SUMMARY_FILE = "summary.json"
SHAP_TABLE = "shap.csv"
SHAP_PICTURE = "shap.png"
_RESULTS = (SETTINGS_FILE, SUMMARY_FILE, TRIALS_FILE, SHAP_TABLE, SHAP_PICTURE, PAGE_FILE)
_FEWEST_UNTRAINED = 2  # one to search on, and one to hold out


@dataclass(frozen=True)
class Tuning:
    """`settings` is settings.toml, which `refine` takes as it is, and `summary` is summary.json."""

    settings: RefineSettings
    verdict: str
    summary: dict[str, Any]


def tune(
    predictions: str | Path,
    labels: str | Path,
    images: Paths = None,
    *,
    out: str | Path,
    kind: Kind = "probabilities",
    metric: Metric | CustomMetric = "dice",
    voxel_size: Sequence[float] | None = None,
    spacing: Sequence[float] | None = None,
    label_file: str | None = None,
    channels: Sequence[str] | None = None,
    axes: str | None = None,
    subject: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Search on some of the cases, measure the gain on the others, and write the settings to the folder `out`.

    It searches the CRF's two weights, its three sigmas, with a feature sigma for each channel, and the iterations.
    Any of `refine`'s settings that you give is held fixed. All the cases are held in memory.

        tuning = tune("validation_output", "labelsTr", "imagesTr", out="tuned")
        print(tuning.verdict)
        refine_files("test_output", "imagesTs", settings=tuning.settings, out="refined")

    Args:
        predictions: A folder of a model's outputs for scans that it was not trained on, or one file.
        labels: The true label maps, under the same names, or a data set. If they hold 0 and as many values as there
            are classes, such as 0 and 255, those go to the channels in rising order. Otherwise give `label_values`.
        images: The scans, likewise. Each further folder or file adds its channels.
        kind: What the predictions are: "probabilities", "logits" or "labels".
        metric: The goal: one of `evaluate`'s, or a function of the predicted and the true label map to maximise.
        voxel_size: In millimetres, for files that state none. `spacing` is another name for it.
        label_file, channels, axes, subject: As in `train`.
        resume: Go on with the search in `out`. Only `trials` and `jobs` may change.
        search: "optuna" (the default) learns from earlier trials, on logarithmic scales, with position sigmas in
            millimetres if every case has a spacing. "paper" draws uniformly from Posterior-CRF's ranges, in voxels.
        trials: How many settings to try. By default 200, or the paper's 500.
        held_out: The share of cases kept out of the search, by default 0.33. A single case is cut in two.
        test_cases: The names of the cases to keep out, in place of a share.
        score_labels: The labels that the goal scores. By default all but the background.
        ignore_label, protocol: As in `evaluate`.
        seed: Decides the held-out cases and the trials.
        jobs: Refinements that run side by side. By default one for each core, as memory allows.

    Returns:
        The best `settings`, the `verdict` in words, and a `summary` with the figures.
    """
    check_names(options, SearchOptions, RefineSettings)
    search_options, refine_options = _split_options(plain_numbers(options), metric)
    settings = choose_settings(None, refine_options, kind)
    spacing = given_voxel_size(voxel_size, spacing)
    folder = Path(out)
    device_name = choose_device_name(device)

    source = Path(predictions)
    predicted = find_predictions(
        source, as_paths(images), is_labels=kind == "labels", channels=channels, label_file=label_file, axes=axes
    )
    predicted, trained = _prefer_untrained(predicted, source)
    names = [case.name for case in predicted.cases]
    references, dataset = _complete_references(names, Path(labels), source, label_file)
    grouped = _with_subjects(dataset, Path(labels), label_file, subject)
    search_options = _with_dataset_defaults(search_options, references, dataset)
    outputs = [folder / name for name in (RECORD_FILE, *_RESULTS)]
    inputs = [*predicted.protected, *dataset.files]
    check_resumable(folder / RECORD_FILE, outputs, "search", inputs=inputs, resume=resume, overwrite=overwrite)

    with locked(folder):
        stored = stored_cases(folder) if resume else []
        if not stored:
            raise_faults(unassigned_faults(grouped.every_case))
        files = _with_references(predicted.cases, references, grouped)
        cases = load_cases(counted(files, "Reading cases", show=progress), kind, settings, spacing, device_name)
        if background_of(dataset.label_names) and kind != "labels" and not all(case.knows_labels for case in cases):
            raise ValueError(
                f"The background of {labels} is not 0, and the predictions do not say which label each channel stands "
                "for. List those as label_values."
            )
        cases, classes = numbered_alike(cases, kind, search_options)
        if not stored:
            check_not_mirrored(cases)
        settings = _with_labels_and_channels(settings, cases[0], predicted.channel_names)
        scored = scored_labels(classes, search_options)
        goal = TargetMetric(metric, classes, scored, ignored_code(search_options), search_options.protocol)
        searched, unseen = split_cases(cases, goal.labels, search_options, stored)
        cases = [*searched, *unseen]  # a single case has been cut in two

        in_millimetres = all(case.refiner.in_millimetres for case in cases)
        fixed = [name for name, value in refine_options.items() if value is not None]
        refiners = [case.refiner for case in searched]
        space = plan_space(refiners, settings, fixed, in_millimetres, paper=search_options.search == "paper")
        identity = _identity(search_options, goal, kind, settings, cases, space)
        notes = _notes(len(searched), len(unseen), references, dataset, grouped, labels)

        jobs = search_options.jobs or usual_jobs(searched, space.base, device_name)
        with Workers(goal, jobs, in_millimetres=in_millimetres) as workers:
            search = Search(goal, space, searched, workers)
            trials = _run_recorded(search, search_options, folder, identity, notes, resume=resume, progress=progress)
            tuning, changes = _conclude(search, trials, unseen, trained, has_threshold=kind != "labels")
        _write_results(folder, tuning, trials, goal)
        if not tuning.summary["unexplained"]:
            tuning = _write_explanation(folder, tuning, trials, goal)
        write_tuning_page(
            folder / PAGE_FILE,
            tuning.summary,
            tuning.settings,
            goal,
            cases,
            changes,
            label_names=dataset.label_names,
            shap_picture=folder / SHAP_PICTURE,
        )
    return tuning


def _split_options(options: Mapping[str, Any], metric: Metric | CustomMetric) -> tuple[SearchOptions, dict[str, Any]]:
    """Separate the search's options from the others, which are `refine`'s."""
    search_names = {field.name for field in fields(SearchOptions)}
    search_options = {name: value for name, value in options.items() if name in search_names}
    refine_options = {name: value for name, value in options.items() if name not in search_names}
    if not callable(metric):
        search_options["metric"] = metric
    return SearchOptions(**search_options), refine_options


def _prefer_untrained(predicted: Predictions, source: Path) -> tuple[Predictions, list[str]]:
    """Leave out the cases that trained the model, if enough others remain. Also returns the names of any that stay."""
    splits = noted_splits(source)
    untrained = [case for case in predicted.cases if splits.get(case.name) != "train"]
    if len(untrained) >= _FEWEST_UNTRAINED:
        return replace(predicted, cases=untrained), []
    return predicted, [case.name for case in predicted.cases if splits.get(case.name) == "train"]


def _complete_references(
    names: list[str], labels: Path, source: Path, label_file: str | None
) -> tuple[dict[str, Case], Dataset]:
    """Find the references that have a mask of every structure, and the data set that they are from.

    A search could not tell a false structure from one that was not drawn.
    """
    references, dataset = find_references(names, labels, source, label_file=label_file)
    complete = {name: case for name, case in references.items() if not undrawn_labels(case.structures)}
    if not complete:
        raise ValueError(f"No case of {labels} has a mask of every structure. Choose some with --label-file.")
    return complete, dataset


def _with_references(
    cases: Sequence[PredictedCase], references: Mapping[str, Case], grouped: Dataset
) -> list[PredictedCase]:
    """Give each case its reference's labels and subject, and leave out those that have no reference."""
    subjects = {case.name: case.subject for case in grouped.every_case}
    labelled = []
    for case in cases:
        if case.name not in references:
            continue
        reference = references[case.name]
        subject = subjects[reference.name]
        labelled.append(replace(case, label=reference.label, structures=reference.structures, subject=subject))
    return labelled


def _notes(
    searched: int, unseen: int, references: Mapping[str, Case], dataset: Dataset, grouped: Dataset, labels: str | Path
) -> list[str]:
    """What to tell the user about the cases, before the search."""
    notes = []
    if grouped.reading:
        notes.append(f"Taking {grouped.reading}.")
    notes.append(f"Searching on {searched} case(s), with {unseen} held out.")
    unused = set(dataset.every_case) - set(references.values())
    left_out = sorted(case.name for case in unused if case.label)
    if left_out:
        notes.append(
            f"These cases of {labels} lack a mask, have no prediction or trained the model, and are left out: "
            f"{first_few(left_out)}"
        )
    return notes


def _with_subjects(dataset: Dataset, source: Path, label_file: str | None, subject: str | None) -> Dataset:
    """Group the cases of the references. For a column that the user names, their table is read again."""
    if checked_subject(subject) and is_table(source):
        return open_dataset(source, label_file=label_file, subject=subject)
    return with_subjects(dataset, subject)


def _with_dataset_defaults(options: SearchOptions, references: Mapping[str, Case], dataset: Dataset) -> SearchOptions:
    """Follow the data set's ignore label and background, and hold out its test cases, which must choose no setting."""
    test_cases = set(dataset.test_cases)
    test_names = tuple(name for name, case in references.items() if case in test_cases)
    if 0 < len(test_names) < len(references) and options.held_out and not options.test_cases:
        options = replace(options, test_cases=test_names)
    if options.ignore_label is None and dataset.ignore_label is not None:
        options = replace(options, ignore_label=as_label(dataset.ignore_label))
    if dataset.regions and not options.score_labels:
        options = replace(options, score_labels=tuple(as_label(code) for code in dataset.regions))
    background = background_of(dataset.label_names)
    if background and not options.score_labels:
        foreground = sorted(dataset.label_names.keys() - {background, ignored_code(options)})
        options = replace(options, score_labels=tuple(as_label(code) for code in foreground) or None)
    return options


def _with_labels_and_channels(
    settings: RefineSettings, case: LabelledCase, channel_names: Sequence[str]
) -> RefineSettings:
    """Record the labels that the references gave the classes, and the channels' names if each has its own."""
    if case.label_values != case.refiner.unary.label_values:
        settings = replace(settings, label_values=tuple(as_label(code) for code in case.label_values))
    are_distinct = len(set(channel_names)) == len(channel_names)
    if channel_names and are_distinct and len(channel_names) == len(case.refiner.scales):
        settings = replace(settings, channel_names=tuple(channel_names))
    return settings


def _identity(
    options: SearchOptions,
    goal: TargetMetric,
    kind: Kind,
    settings: RefineSettings,
    cases: Sequence[LabelledCase],
    space: Space,
) -> dict[str, Any]:
    """All that the scores depend on, which must be the same for a search to be resumed."""
    identity = {name: value for name, value in vars(options).items() if name not in ("trials", "jobs")}
    identity["metric"] = goal.name
    identity["kind"] = kind
    identity.update(vars(with_iterations(settings)))
    identity["cases"] = {case.name: case.checksum() for case in cases}
    identity["ranges"] = space.ranges
    return identity


def _run_recorded(
    search: Search,
    options: SearchOptions,
    folder: Path,
    identity: Mapping[str, Any],
    notes: Sequence[str],
    *,
    resume: bool,
    progress: bool,
) -> list[Trial]:
    """Run the search, with a record in `folder` after each batch."""
    no_crf = search.without_crf()
    # The score tells apart two of the caller's own metrics that have one name.
    identity = {**identity, "the score with no CRF": rounded(no_crf)}
    is_resuming = resume and (folder / RECORD_FILE).exists()
    done = []
    if is_resuming:
        done = read_record(folder, identity)
    with SearchDisplay(search.goal.name, options.trial_count, no_crf, show=progress) as display:
        for note in notes:
            display.note(note)

        def after_batch(trials: list[Trial]) -> None:
            if not is_resuming:
                _remove(folder, _RESULTS)  # another search's would pass for this one's
            write_record(folder, identity, trials)
            display.advance(len(trials), search.best(trials).score)

        return search.run(options, done, after_batch)


def _conclude(
    search: Search, trials: Sequence[Trial], unseen: Sequence[LabelledCase], trained: Sequence[str], has_threshold: bool
) -> tuple[Tuning, CaseChanges]:
    """Judge the best trial on the unseen cases or, if there are none, on the searched ones.

    `trained` names the cases that the model behind the predictions was trained on.
    """
    best = search.space.settings(search.best(trials).parameters)
    threshold = None
    if has_threshold:
        threshold = search.best_threshold()
    metrics = search.every_metric(unseen or search.cases, best, threshold)
    searched_scores, _, changes = search.compare(search.cases, best, threshold)
    unseen_scores = interval = held_out = None
    if unseen:
        unseen_scores, interval, changes = search.compare(unseen, best, threshold)
        change = unseen_scores.crf - unseen_scores.no_crf
        held_out = {**asdict(unseen_scores), "change": change, "interval": interval, "metrics": metrics}

    dice = {candidate: means["dice"] for candidate, means in metrics.items()}
    verdict = judge(
        search.goal, searched_scores, unseen_scores, interval, dice=dice, threshold=threshold, start=best.threshold
    )
    caveats = list(split_caveats(search.cases, unseen, search.goal.labels))
    if any(labelling_of(case.truth, search.goal.ignore_label) == "strokes" for case in search.cases):
        caveats.append(f"The references hold only strokes, so these scores are agreement with those. {NOT_MEASURED}")
    if trained:
        caveats.append(
            f"The model was trained on {len(trained)} of these scans, so none of this need hold for new ones."
        )
    text = " ".join([verdict.text, *caveats])
    summary = {
        "verdict": text,
        "use_crf": verdict.use_crf,
        "metric": search.goal.name,
        "labels": tuple(as_label(code) for code in search.goal.labels),
        "trials": len(trials),
        "unexplained": why_unexplained(trials),
        "threshold": threshold,
        "searched": asdict(searched_scores),
        "held_out": held_out,
    }
    return Tuning(replace(best, use_crf=verdict.use_crf), text, summary), changes


def _write_results(folder: Path, tuning: Tuning, trials: Sequence[Trial], goal: TargetMetric) -> None:
    """Write all that needs no XGBoost, which beside torch can end the process on macOS."""
    _remove(folder, [PAGE_FILE, SHAP_TABLE, SHAP_PICTURE])  # they would pass for those of the new results
    write_trials(folder / TRIALS_FILE, trials, goal.name, tuning.summary["searched"]["no_crf"])
    write_settings(folder / SETTINGS_FILE, tuning.settings)
    write_json(folder / SUMMARY_FILE, tuning.summary)


def _write_explanation(folder: Path, tuning: Tuning, trials: Sequence[Trial], goal: TargetMetric) -> Tuning:
    """Write the SHAP values and their picture, and return the tuning with them in its summary."""
    explanation = explain(trials, _channel_titles(tuning.settings), goal.sign)
    rows = []
    for number, contributions in enumerate(explanation.contributions.tolist(), 1):
        by_parameter = dict(zip(trials[0].parameters, contributions, strict=True))
        rows.append({"trial": number, "base": explanation.base, **by_parameter})
    write_csv(folder / SHAP_TABLE, rows)
    no_crf = tuning.summary["searched"]["no_crf"]
    draw_explanation(folder / SHAP_PICTURE, explanation, goal.name, sign=goal.sign, no_crf=no_crf)
    summary = tuning.summary | {"shap": {"importance": explanation.importance, "r2": explanation.fit}}
    write_json(folder / SUMMARY_FILE, summary)
    return replace(tuning, summary=summary)


def _channel_titles(settings: RefineSettings) -> Sequence[str]:
    channels = len(settings.intensity_scales or ())
    if channels < 2:
        return [settings.reference]
    return settings.channel_names or [f"channel {index}" for index in range(channels)]


def _remove(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
