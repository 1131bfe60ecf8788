"""Postproc-CRF: tune a CRF on the CNN's outputs for the validation cases, and then refine the test cases with it."""

import time
from dataclasses import replace

import numpy as np

from densefield.comparison.arms import Arm
from densefield.comparison.plan import Plan
from densefield.comparison.scores import ArmScores, predict_and_score
from densefield.comparison.splits import Split
from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case
from densefield.images.guards import require_memory
from densefield.images.image import Image
from densefield.images.label_codes import as_label
from densefield.metrics.components import keep_largest_components
from densefield.metrics.target import TargetMetric
from densefield.model.model import Model
from densefield.options.files import SETTINGS_FILE
from densefield.refinement.cases import ReorientedCase, as_upright
from densefield.refinement.inputs import PredictedCase
from densefield.refinement.options import RefineSettings
from densefield.refinement.settings import write_settings
from densefield.tuning.cases import LabelledCase, bytes_held
from densefield.tuning.search import Search
from densefield.tuning.space import plan_space
from densefield.tuning.state import TRIALS_FILE, write_trials
from densefield.tuning.workers import Workers, usual_jobs


def tune_and_score(plan: Plan, split: Split, arm: Arm, cnn: Model) -> ArmScores:
    """Tune the CRF for one split, and score the CNN's outputs for the test cases once it has refined them."""
    started = time.monotonic()
    base = RefineSettings(label_values=tuple(as_label(code) for code in plan.label_values))
    best = _tune(plan, split, arm, cnn, base)
    seconds_to_tune = time.monotonic() - started

    def refine(case: Case) -> Image:
        # The label map is left out, since only the score may depend on it.
        reoriented, labelled = _run_cnn(plan, cnn, replace(case, label=None), base)
        refiner = labelled.refiner
        labels = labelled.labels(refiner.logits(refiner.complete(best)))
        labels = keep_largest_components(labels, cnn.description.largest_component, plan.label_values[0])
        return cnn.description.as_drawn(reoriented.as_stored(labels[None]))

    scores = predict_and_score(plan, split, arm, refine)
    return replace(scores, seconds_to_tune=seconds_to_tune, is_switched_off=not best.use_crf)


def _tune(plan: Plan, split: Split, arm: Arm, cnn: Model, base: RefineSettings) -> RefineSettings:
    """Search on the validation cases, and write the trials and the best settings to the arm's folder."""
    options = plan.options
    bytes_per_voxel = bytes_held(len(plan.label_values), len(cnn.description.channel_names))
    shapes = [plan.fingerprints[name].shape for name in split.validation]
    require_memory(shapes, bytes_per_voxel, "Tuning Postproc-CRF", "Lower --validation-cases, or leave postproc out.")

    cases = [_run_cnn(plan, cnn, plan.cases[name], base)[1] for name in split.validation]
    refiners = [case.refiner for case in cases]
    target = TargetMetric(
        metric=options.metric,
        classes=plan.label_values,
        labels=plan.scored_labels,
        ignore_label=plan.settings.ignored_code,
        protocol=options.protocol,
    )
    in_millimetres = all(refiner.in_millimetres for refiner in refiners)
    space = plan_space(refiners, base, (), in_millimetres, paper=options.search == "paper")
    jobs = usual_jobs(cases, space.base, str(plan.device))
    with Workers(target, jobs, in_millimetres=in_millimetres) as workers:
        search = Search(target, space, cases, workers)
        trials = search.run(options.search_options(plan.seed_of(split)), (), lambda _: None)
        score_without_crf = search.without_crf()
        best_trial = search.best(trials)
    gain = target.sign * (best_trial.score - score_without_crf)
    best = replace(space.settings(best_trial.parameters), use_crf=gain > 0)

    folder = plan.folder_of(split, arm)
    folder.mkdir(parents=True, exist_ok=True)
    write_trials(folder / TRIALS_FILE, trials, target.name, score_without_crf)
    write_settings(folder / SETTINGS_FILE, best)
    return best


def _run_cnn(plan: Plan, cnn: Model, case: Case, base: RefineSettings) -> tuple[ReorientedCase, LabelledCase]:
    """Predict a case's probabilities, and make them ready to refine. Without a label map, its truth is empty."""
    loaded = load_case(case).as_labelled(plan.settings.labelled, plan.settings.ignored_code)
    probabilities = cnn.predict(
        loaded.image,
        mask=loaded.mask,
        probabilities=True,
        postprocess=False,
        precision=plan.precision,
        allow_unusual=True,
    ).probabilities
    assert probabilities is not None
    image = cnn.description.preprocessing.channels_of(loaded.image)
    labels = None
    if loaded.labels is not None:
        labels = loaded.labels.data[0]
    reoriented = as_upright(PredictedCase(case.name, case.images[0], case.images), probabilities, image, labels)
    truth = reoriented.labels
    if truth is None:
        truth = np.empty(0)
    refiner = reoriented.refiner("probabilities", base, str(plan.device))
    return reoriented, LabelledCase(case.name, refiner, truth, plan.label_values)
