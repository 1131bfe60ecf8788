"""Segments whole validation cases with the finished model, to choose its post-processing and to judge its CRF."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from densefield.devices import device_memory, is_out_of_memory
from densefield.metrics.components import keep_largest_components
from densefield.model.config import ModelConfig
from densefield.model.inference import PredictOptions, image_logits, image_probabilities
from densefield.model.model import Model
from densefield.model.regions import class_scores, reported_overlaps
from densefield.model.windows import window_count
from densefield.preprocessing.resampling import most_likely
from densefield.training.checkpoint import TrainingState, WholeScores
from densefield.training.distributed.group import Ranks
from densefield.training.patches import IGNORED, Volume
from densefield.training.schedule import WHOLE_VALIDATION_SHARE
from densefield.training.sizing import batch_size
from densefield.training.volumes import Volumes

_WINDOWS_FOR_A_TRAINED_PATCH = 2.5  # in the same time
# However short the run, it may spend about a second.
_LEAST_WINDOW_VOXELS = 2**22
# The share of a true label that may lie outside its largest component, on average. It leaves room for stray voxels.
_MOST_SCATTERED = 0.01
_TRAINING_CASES_FOR_EACH_VALIDATED = 8
_HELPFUL_GAIN = 0.002
_LEAST_USEFUL_SCORE = 0.3
_CASES_TO_JUDGE_BY_STROKES = 6
_FEWEST_CASES_WITH_STROKES = 3
_MOST_LOST_STROKES = 0.03


class _CaseScores(NamedTuple):
    """Each has a number for every label or region, which is NaN where it is undefined. The first three are Dice."""

    before_crf: np.ndarray
    after_crf: np.ndarray
    largest_component: np.ndarray
    lost_share: np.ndarray  # of the rightly predicted voxels, which lie outside the largest component


def steps_to_validate(run: TrainingState, volumes: Volumes) -> float:
    """As many training steps as it would take to segment every validation case."""
    if not run.validation_cases:
        return 0.0
    windows = sum(window_count(volume.classes.shape, run.description.patch_size) for volume in volumes.validation)
    return windows / _windows_for_a_step(run)


def validate_whole(run: TrainingState, model: Model, volumes: Volumes, ranks: Ranks) -> TrainingState:
    """Return the run with its scores on whole cases, and with the post-processing that those call for."""
    chosen = ranks.from_first(lambda: _affordable_cases(run, volumes, model.device))
    cases = _score_cases(model, volumes.validation, chosen, ranks)
    config = run.description
    mean = _mean_over_cases(cases, config)
    helped = (np.flatnonzero(mean.largest_component > mean.after_crf) + 1).tolist()
    classes: list[int] = []
    # Removing a part of one label would leave a hole in the regions around it.
    postprocess = run.settings.postprocess and not config.regions
    if postprocess and run.validated_on == "dense":
        classes = [index for index in helped if _is_one_piece(index, _true_classes(volumes, chosen))]
    elif postprocess and (helped or run.is_judged_by_strokes):
        classes = _one_piece_by_strokes(run, model, volumes, cases, ranks)
        if not run.is_judged_by_strokes:
            classes = [index for index in classes if index in helped]
    config = replace(config, largest_component=tuple(config.label_values[index] for index in classes))
    if np.isnan(mean.after_crf).all():
        return replace(run, description=config)

    final = mean.after_crf.copy()
    for index in classes:
        final[index - 1] = mean.largest_component[index - 1]
    before_crf = None
    if config.crf is not None:
        before_crf = float(np.nanmean(mean.before_crf))
    scores = WholeScores(
        cases=len(cases),
        dice=float(np.nanmean(final)),
        before_postprocessing=float(np.nanmean(mean.after_crf)),
        before_crf=before_crf,
    )
    return replace(run, description=config, whole_scores=scores)


def closing_remarks(run: TrainingState) -> list[str]:
    """What validation showed, with a warning if the model's score is too low for its labels to be of use."""
    remarks = whole_remarks(run)
    if run.progress.best_dice < _LEAST_USEFUL_SCORE:
        remarks.append(
            f"The model has learned little in {run.progress.step:,} step(s), so expect poor labels from it. Train for "
            "longer. If that does not help, see whether the labels lie on their images, with densefield check."
        )
    return remarks


def whole_remarks(run: TrainingState) -> list[str]:
    """What the whole validation cases showed, in sentences."""
    scores = run.whole_scores
    config = run.description
    names = [config.label_names[config.label_values.index(label)] for label in config.largest_component]
    if run.is_judged_by_strokes:  # which cannot say what either the CRF or the post-processing is worth
        if not names:
            return []
        return [
            f"The model keeps only the largest component of {', '.join(names)}, as that holds nearly all the strokes. "
            "If there are others that you did not mark, predict with --no-postprocess."
        ]
    if scores is None:
        if run.validation_cases and run.settings.postprocess:
            return ["No whole validation case could be scored in this budget, so no post-processing was chosen."]
        return []
    remarks = [
        f"On {scores.cases} whole validation case(s), the model has a mean {run.score_name} of {scores.dice:.4f}."
    ]
    if names:
        remarks.append(
            f"It keeps only the largest component of {', '.join(names)}, without which it has "
            f"{scores.before_postprocessing:.4f}."
        )
    if scores.before_crf is not None:
        gain = scores.before_postprocessing - scores.before_crf
        if gain < _HELPFUL_GAIN:
            remarks.append(f"The CRF does not help this network: it changes its Dice by {gain:+z.4f}.")
        else:
            remarks.append(f"The CRF adds {gain:.4f} to the Dice of the network that was trained with it.")
    return remarks


def _windows_for_a_step(run: TrainingState) -> float:
    return _WINDOWS_FOR_A_TRAINED_PATCH * batch_size(run.settings, run.description.network.axes)


def _affordable_cases(run: TrainingState, volumes: Volumes, device: torch.device) -> list[int]:
    """The validation cases that fit in memory, and together in a small share of the work that training took."""
    if not run.validation_cases:
        return []
    order = np.random.default_rng([run.settings.seed, 5]).permutation(len(volumes.validation)).tolist()
    return _within_budget(run, volumes.validation, order, device)


def _within_budget(
    run: TrainingState, volumes: Sequence[Volume], order: Iterable[int], device: torch.device, *, budgets: int = 1
) -> list[int]:
    config = run.description
    batches = run.progress.step + run.progress.extra_batches
    windows_left = WHOLE_VALIDATION_SHARE * batches * _windows_for_a_step(run)
    windows_left = budgets * max(windows_left, _LEAST_WINDOW_VOXELS / math.prod(config.patch_size))
    chosen = []
    for index in order:
        shape = volumes[index].classes.shape
        windows = window_count(shape, config.patch_size)
        if windows <= windows_left and math.prod(shape) * config.bytes_to_segment <= device_memory(device) / 2:
            chosen.append(index)
            windows_left -= windows
    return chosen


def _one_piece_by_strokes(
    run: TrainingState, model: Model, volumes: Volumes, scored: Sequence[_CaseScores], ranks: Ranks
) -> list[int]:
    """The classes whose strokes, or other sparse labels, lie in their largest predicted component, in several cases.

    Strokes cannot show that removing the other components helps, only that it loses nothing that the user marked.
    Training cases tell that as well as validation cases do, so they make up the number.
    """
    lacking = max(_CASES_TO_JUDGE_BY_STROKES - len(scored), 0)
    order = np.random.default_rng([run.settings.seed, 5]).permutation(len(volumes.training)).tolist()[:lacking]
    chosen = ranks.from_first(lambda: _within_budget(run, volumes.training, order, model.device, budgets=2))
    cases = [*scored, *_score_cases(model, volumes.training, chosen, ranks)]
    classes = []
    for index in range(1, run.description.network.num_classes):
        lost = np.array([case.lost_share[index - 1] for case in cases])
        lost = lost[~np.isnan(lost)]
        if len(lost) >= _FEWEST_CASES_WITH_STROKES and lost.mean() <= _MOST_LOST_STROKES:
            classes.append(index)
    return classes


def _score_cases(model: Model, volumes: Sequence[Volume], indices: Sequence[int], ranks: Ranks) -> list[_CaseScores]:
    results = ranks.map(partial(_score_case, model, volumes), indices)
    return [scores for scores in results if scores is not None]


def _score_case(model: Model, volumes: Sequence[Volume], index: int) -> _CaseScores | None:
    """Return None if memory runs out, which must not cost the user a trained model."""
    config = model.description
    volume = volumes[index]
    try:
        before_crf, after_crf = _classes_before_and_after_crf(model, volume)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return None
    foreground = range(1, config.network.num_classes)
    largest = keep_largest_components(after_crf, foreground, 0)
    is_counted = volume.classes != IGNORED
    truth = volume.classes[is_counted]

    def dice_of(classes: np.ndarray) -> np.ndarray:
        if not truth.size:
            return np.full(len(config.reported), np.nan)
        overlaps = reported_overlaps(classes[is_counted], truth, config)
        return np.array([overlap.dice for overlap in overlaps], float)

    lost_share = np.full(len(config.reported), np.nan)
    if not config.regions:
        predicted = after_crf[is_counted]
        kept = largest[is_counted]
        for label in foreground:
            is_found = (truth == label) & (predicted == label)
            if is_found.any():
                lost_share[label - 1] = np.mean(kept[is_found] != label)
    return _CaseScores(dice_of(before_crf), dice_of(after_crf), dice_of(largest), lost_share)


def _classes_before_and_after_crf(model: Model, volume: Volume) -> list[np.ndarray]:
    image = torch.tensor(volume.image)
    origin = (0,) * volume.classes.ndim
    precision = PredictOptions().precision_for(volume.classes.shape, model.device)
    logits = image_logits(model, image, precision)
    results = []
    for crf in (False, True):
        probabilities = image_probabilities(model, logits, image, origin, crf=crf).numpy()
        predicted = most_likely(class_scores(probabilities, model.description))
        predicted[np.isin(predicted, volume.undrawn)] = 0
        results.append(predicted)
    return results


def _mean_over_cases(cases: Sequence[_CaseScores], config: ModelConfig) -> _CaseScores:
    """The mean of each score over the cases in which it is defined, and NaN if there are none."""
    scores = np.reshape(cases, (len(cases), len(_CaseScores._fields), len(config.reported)))
    means = np.ma.masked_invalid(scores).mean(0).filled(np.nan)
    return _CaseScores(*means)


def _true_classes(volumes: Volumes, validated: Sequence[int]) -> Iterator[np.ndarray]:
    """The class maps of the validated cases and of some training ones, which a cache on disk opens one at a time."""
    for index in validated:
        yield volumes.validation[index].classes
    count = min(_TRAINING_CASES_FOR_EACH_VALIDATED * len(validated), len(volumes.training))
    for index in range(count):
        yield volumes.training[index * len(volumes.training) // count].classes


def _is_one_piece(index: int, truths: Iterable[np.ndarray]) -> bool:
    """Whether the true label is. A few cases can favour the largest of several lesions by chance."""
    scattered = []
    for truth in truths:
        if 2 * np.count_nonzero(truth == IGNORED) > truth.size:
            continue  # sparse labels are in pieces whatever the structure is
        voxels = np.count_nonzero(truth == index)
        if voxels:
            kept = np.count_nonzero(keep_largest_components(truth, [index], 0) == index)
            scattered.append(1 - kept / voxels)
    return bool(scattered) and bool(np.mean(scattered) <= _MOST_SCATTERED)
