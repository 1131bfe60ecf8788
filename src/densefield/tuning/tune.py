"""Search for the CRF that best refines a model's outputs, and find out whether it helps."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Case, Dataset, background_of
from densefield.devices import choose_device
from densefield.images.guards import first_few
from densefield.images.label_codes import as_label
from densefield.metrics.target import OwnMetric, TargetMetric
from densefield.options.files import SETTINGS_FILE, check_names
from densefield.outputs.checks import check_resumable, locked
from densefield.outputs.progress import SearchDisplay, counted
from densefield.outputs.result_files import Paths, as_paths
from densefield.outputs.tables import write_csv, write_json
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.pairing import find_predictions, find_references
from densefield.refinement.settings import choose_settings, plain_numbers, write_settings
from densefield.reports.pages import PAGE_FILE
from densefield.tuning.cases import LabelledCase, ignored_code, load_cases, numbered_alike, scored_labels
from densefield.tuning.explanation import explain, why_unexplained
from densefield.tuning.held_out import split_cases
from densefield.tuning.mirrors import warn_if_mirrored
from densefield.tuning.options import Metric, SearchOptions
from densefield.tuning.report import write_tuning_page
from densefield.tuning.samplers import Trial
from densefield.tuning.search import CaseChanges, Search
from densefield.tuning.shap_plot import draw_explanation
from densefield.tuning.space import plan_space, rounded
from densefield.tuning.state import RECORD_FILE, TRIALS_FILE, read_record, write_record, write_trials
from densefield.tuning.verdict import judge
from densefield.tuning.workers import Workers, usual_jobs

SUMMARY_FILE = "summary.json"
SHAP_TABLE, SHAP_PICTURE = "shap.csv", "shap.png"
_RESULTS = (SETTINGS_FILE, SUMMARY_FILE, TRIALS_FILE, SHAP_TABLE, SHAP_PICTURE, PAGE_FILE)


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
    metric: Metric | OwnMetric = "dice",
    spacing: Sequence[float] | None = None,
    label_file: str | None = None,
    channels: Sequence[str] | None = None,
    axes: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Search on some of the cases, measure the gain on the others, and write the settings to the folder `out`.

    Args:
        predictions: A folder of a model's outputs for scans that it was not trained on, or one file.
        labels: The true label maps, under the same names, or a data set.
        images: The scans, likewise. Each further folder or file adds its channels.
        metric: The goal: one of `evaluate`'s, or a function of the predicted and the true label map to maximise.
        label_file, channels, axes: As in `train`.
        resume: Go on with the search in `out`. Only `trials` and `jobs` may change.
        options: The command's options, such as `search="paper"`. Any of `refine`'s is held fixed.
    """
    check_names(options, SearchOptions, RefineSettings)
    options = plain_numbers(options)
    of_search = {field.name: options.pop(field.name) for field in fields(SearchOptions) if field.name in options}
    how = SearchOptions(**of_search, metric="dice" if callable(metric) else metric)
    given, folder, target = choose_settings(None, options, kind), Path(out), choose_device(device)
    source = Path(predictions)
    found = find_predictions(
        source, as_paths(images), is_labels=kind == "labels", channels=channels, label_file=label_file, axes=axes
    )
    references, dataset = find_references(
        [case.name for case in found.cases], Path(labels), source, label_file=label_file
    )
    files = [
        replace(case, label=references[case.name].label, subject=references[case.name].subject) for case in found.cases
    ]
    unused = sorted(case.name for case in set(dataset.every_case) - set(references.values()) if case.label)
    if background_of(dataset.label_names) and kind != "labels" and not given.label_values:
        raise ValueError(
            f"The background of {labels} is not 0, so it is unclear which label each channel of the predictions stands "
            "for. List them as label_values: for densefield's own, those in the run's model.json."
        )
    how = _as_the_data_set_says(how, references, dataset)
    outputs, inputs = (folder / name for name in (RECORD_FILE, *_RESULTS)), [*found.protected, *dataset.files]
    check_resumable(folder / RECORD_FILE, outputs, "search", inputs=inputs, resume=resume, overwrite=overwrite)

    with locked(folder):
        cases = load_cases(counted(files, "Reading cases", show=progress), kind, given, spacing, target)
        cases, classes = numbered_alike(cases, kind, given, how)
        warn_if_mirrored(cases)
        given = _with_what_was_found(given, cases[0], found.channel_names)
        goal = TargetMetric(metric, classes, scored_labels(classes, how), ignored_code(how), how.protocol)
        searched, unseen = split_cases(cases, goal.labels, how)
        cases = [*searched, *unseen]
        in_millimetres = all(case.refiner.in_millimetres for case in cases)
        fixed = [name for name, value in options.items() if value is not None]
        space = plan_space(
            [case.refiner for case in searched], given, fixed, in_millimetres, paper=how.search == "paper"
        )

        identity = {name: value for name, value in vars(how).items() if name not in ("trials", "jobs")}
        identity |= {"metric": goal.name, "kind": kind, **vars(given)}
        identity |= {"cases": {case.name: case.checksum() for case in cases}, "ranges": space.ranges}
        with Workers(
            goal, how.jobs or usual_jobs(searched, space.base, target), in_millimetres=in_millimetres
        ) as workers:
            search = Search(goal, space, searched, workers)
            notes = [f"Searching on {len(searched)} case(s), with {len(unseen)} held out."]
            if unused:
                notes.append(f"These cases of {labels} have no prediction, and are left out: {first_few(unused)}")
            trials = _run_recorded(search, how, folder, identity, notes, resume=resume, progress=progress)
            tuning, changes = _conclude(search, trials, unseen, has_threshold=kind != "labels")
        tuning = _write_results(folder, tuning, trials, goal)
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


def _as_the_data_set_says(how: SearchOptions, references: Mapping[str, Case], dataset: Dataset) -> SearchOptions:
    """Its ignore label and background. Its test cases are held out, so that no setting is chosen on them."""
    test_cases = set(dataset.test_cases)
    tests = tuple(name for name, case in references.items() if case in test_cases)
    if 0 < len(tests) < len(references) and how.held_out and not how.test_cases:
        how = replace(how, test_cases=tests)
    if how.ignore_label is None and dataset.ignore_label is not None:
        how = replace(how, ignore_label=as_label(dataset.ignore_label))
    if (background := background_of(dataset.label_names)) and not how.score_labels:
        others = dataset.label_names.keys() - {background, ignored_code(how)}
        how = replace(how, score_labels=tuple(map(as_label, sorted(others))) or None)
    return how


def _with_what_was_found(given: RefineSettings, case: LabelledCase, sources: Sequence[str]) -> RefineSettings:
    """The labels that the references gave the classes, and the channels' names where each has one."""
    if case.label_values != case.refiner.unary.label_values:
        given = replace(given, label_values=tuple(map(as_label, case.label_values)))
    is_named = len(set(sources)) == len(sources) == len(case.refiner.scales) > 0
    return replace(given, channel_names=tuple(sources)) if is_named else given


def _run_recorded(
    search: Search,
    how: SearchOptions,
    folder: Path,
    identity: Mapping[str, Any],
    notes: Sequence[str],
    *,
    resume: bool,
    progress: bool,
) -> list[Trial]:
    """With a record in `folder` after each batch. `identity` is all that the scores depend on."""
    no_crf, resuming = search.without_crf(), resume and (folder / RECORD_FILE).exists()
    # It tells apart two of the caller's own metrics that have one name.
    identity = {**identity, "the score with no CRF": rounded(no_crf)}
    done = read_record(folder, identity) if resuming else []
    with SearchDisplay(search.goal.name, how.trial_count, no_crf, show=progress) as display:
        for note in notes:
            display.note(note)

        def after_batch(trials: list[Trial]) -> None:
            for name in () if resuming else _RESULTS:
                (folder / name).unlink(missing_ok=True)  # another search's would pass for this one's
            write_record(folder, identity, trials)
            display.advance(len(trials), search.best(trials).score)

        return search.run(how, done, after_batch)


def _conclude(
    search: Search, trials: Sequence[Trial], unseen: Sequence[LabelledCase], has_threshold: bool
) -> tuple[Tuning, CaseChanges]:
    best = search.space.settings(search.best(trials).parameters)
    threshold = search.best_threshold() if has_threshold else None
    on_searched, _, changes = search.compare(search.cases, best, threshold)
    on_unseen, interval, changes = search.compare(unseen, best, threshold) if unseen else (None, None, changes)
    metrics = search.every_metric(unseen or search.cases, best, threshold)
    dice = {arm: means["dice"] for arm, means in metrics.items()}
    verdict = judge(search.goal, on_searched, on_unseen, interval, dice=dice, threshold=threshold, start=best.threshold)
    held_out = on_unseen and {
        **asdict(on_unseen),
        "change": on_unseen.crf - on_unseen.no_crf,
        "interval": interval,
        "metrics": metrics,
    }
    summary = {
        "verdict": verdict.text,
        "use_crf": verdict.use_crf,
        "metric": search.goal.name,
        "labels": tuple(map(as_label, search.goal.labels)),
        "trials": len(trials),
        "unexplained": why_unexplained(trials),
        "threshold": threshold,
        "searched": asdict(on_searched),
        "held_out": held_out,
    }
    return Tuning(replace(best, use_crf=verdict.use_crf), verdict.text, summary), changes


def _write_results(folder: Path, tuning: Tuning, trials: Sequence[Trial], goal: TargetMetric) -> Tuning:
    """Returns the tuning with its explanation."""
    (folder / PAGE_FILE).unlink(missing_ok=True)  # it would pass for that of the new results
    no_crf = tuning.summary["searched"]["no_crf"]
    write_trials(folder / TRIALS_FILE, trials, goal.name, no_crf)
    write_settings(folder / SETTINGS_FILE, tuning.settings)
    # Before XGBoost is loaded, which beside torch can end the process on macOS.
    write_json(folder / SUMMARY_FILE, tuning.summary)
    for name in (SHAP_TABLE, SHAP_PICTURE):
        (folder / name).unlink(missing_ok=True)
    if tuning.summary["unexplained"]:
        return tuning
    explanation = explain(trials, _channel_titles(tuning.settings), goal.sign)
    names = list(trials[0].parameters)
    shares = (dict(zip(names, row, strict=True)) for row in explanation.contributions.tolist())
    write_csv(folder / SHAP_TABLE, ({"trial": n, "base": explanation.base, **row} for n, row in enumerate(shares, 1)))
    draw_explanation(folder / SHAP_PICTURE, explanation, goal.name, sign=goal.sign, no_crf=no_crf)
    summary = tuning.summary | {"shap": {"importance": explanation.importance, "r2": explanation.fit}}
    write_json(folder / SUMMARY_FILE, summary)
    return replace(tuning, summary=summary)


def _channel_titles(settings: RefineSettings) -> Sequence[str]:
    channels = len(settings.intensity_scales or ())
    if channels < 2:
        return [settings.reference]
    return settings.channel_names or [f"channel {index}" for index in range(channels)]
