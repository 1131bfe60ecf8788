"""Postproc-CRF: a search on the CNN's outputs for the validation cases, and then the test cases refined."""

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


def postprocess(plan: Plan, split: Split, arm: Arm, cnn: Model) -> ArmScores:
    started, given = time.monotonic(), RefineSettings(label_values=tuple(map(as_label, plan.label_values)))
    best = _tune(plan, split, arm, cnn, given)
    seconds = time.monotonic() - started

    def refined(case: Case) -> Image:
        # Without its label map, which is for the score alone.
        upright, opened = _output(plan, cnn, replace(case, label=None), given)
        labels = opened.labels(opened.refiner.logits(opened.refiner.complete(best)))
        return cnn.description.as_drawn(upright.as_stored(labels[None]))

    scores = predict_and_score(plan, split, arm, refined)
    return replace(scores, seconds_to_tune=seconds, is_switched_off=not best.use_crf)


def _tune(plan: Plan, split: Split, arm: Arm, cnn: Model, given: RefineSettings) -> RefineSettings:
    options, folder = plan.options, plan.folder_of(split, arm)
    held = bytes_held(len(plan.label_values), len(cnn.description.channel_names))
    shapes = [plan.fingerprints[name].shape for name in split.validation]
    require_memory(shapes, held, "Tuning Postproc-CRF", "Lower --validation-cases, or leave postproc out.")
    cases = [_output(plan, cnn, plan.cases[name], given)[1] for name in split.validation]
    goal = TargetMetric(
        options.metric, plan.label_values, plan.scored_labels, plan.settings.ignored_code, options.protocol
    )
    in_millimetres = all(case.refiner.in_millimetres for case in cases)
    space = plan_space([case.refiner for case in cases], given, (), in_millimetres, paper=options.search == "paper")
    with Workers(goal, usual_jobs(cases, space.base, plan.device), in_millimetres=in_millimetres) as workers:
        search = Search(goal, space, cases, workers)
        trials = search.run(options.search_options(plan.seed_of(split)), (), lambda _: None)
        no_crf, winner = search.without_crf(), search.best(trials)
    best = replace(space.settings(winner.parameters), use_crf=goal.sign * (winner.score - no_crf) > 0)
    folder.mkdir(parents=True, exist_ok=True)
    write_trials(folder / TRIALS_FILE, trials, goal.name, no_crf)
    write_settings(folder / SETTINGS_FILE, best)
    return best


def _output(plan: Plan, cnn: Model, case: Case, given: RefineSettings) -> tuple[ReorientedCase, LabelledCase]:
    """The CNN's probabilities beside the scan. Without a label map, the truth is empty."""
    loaded = load_case(case)
    probabilities = cnn.predict(loaded.image, mask=loaded.mask, probabilities=True).probabilities
    assert probabilities is not None
    image = cnn.description.preprocessing.channels_of(loaded.image)
    labels = loaded.labels.data[0] if loaded.labels else None
    upright = as_upright(PredictedCase(case.name, case.images[0], case.images), probabilities, image, labels)
    truth = np.empty(0) if upright.labels is None else upright.labels
    return upright, LabelledCase(
        case.name, upright.refiner("probabilities", given, plan.device), truth, plan.label_values
    )
