"""Segments whole validation cases with the finished model, to choose its post-processing and to judge its CRF."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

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
_LOST_STROKES = 3  # a row of a case's scores
_CASES_TO_JUDGE_BY_STROKES = 6
_FEWEST_CASES_WITH_STROKES = 3
_MOST_LOST_STROKES = 0.03


def steps_to_validate(run: TrainingState, volumes: Volumes) -> float:
    """As many training steps as it would take to segment every validation case."""
    if not run.validation_cases:
        return 0.0
    windows = sum(window_count(volume.classes.shape, run.description.patch_size) for volume in volumes.validation)
    return windows / _windows_for_a_step(run)


def validate_whole(run: TrainingState, model: Model, volumes: Volumes, ranks: Ranks) -> TrainingState:
    """Return the run with its scores on whole cases, and with the post-processing that those call for."""
    chosen = ranks.from_first(lambda: _affordable_cases(run, volumes, model.device))
    results = ranks.map(partial(_scores_by_stage, model, volumes.validation), chosen)
    scored = [scores for scores in results if scores is not None]
    config = run.description
    before_crf, plain, largest, _ = _mean_over_cases(scored, config)
    helped = (np.flatnonzero(largest > plain) + 1).tolist()
    classes: list[int] = []
    # Removing a part of one label would leave a hole in the regions around it.
    postprocess = run.settings.postprocess and not config.regions
    if postprocess and run.validated_on == "dense":
        classes = [index for index in helped if _is_one_piece(index, _true_classes(volumes, chosen))]
    elif postprocess and (helped or run.is_judged_by_strokes):
        classes = _one_piece_by_strokes(run, model, volumes, scored, ranks)
        if not run.is_judged_by_strokes:
            classes = [index for index in classes if index in helped]
    config = replace(config, largest_component=tuple(config.label_values[index] for index in classes))
    if np.isnan(plain).all():
        return replace(run, description=config)
    final = plain.copy()
    for index in classes:
        final[index - 1] = largest[index - 1]

    scores = WholeScores(
        cases=len(scored),
        dice=float(np.nanmean(final)),
        before_postprocessing=float(np.nanmean(plain)),
        before_crf=None if config.crf is None else float(np.nanmean(before_crf)),
    )
    return replace(run, description=config, whole_scores=scores)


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
    run: TrainingState, model: Model, volumes: Volumes, scored: Sequence[np.ndarray], ranks: Ranks
) -> list[int]:
    """The classes whose strokes, or other sparse labels, lie in their largest predicted component, in several cases.

    Strokes cannot show that removing the other components helps, only that it loses nothing that the user marked.
    Training cases tell that as well as validation cases do, so they make up the number.
    """
    lacking = max(_CASES_TO_JUDGE_BY_STROKES - len(scored), 0)
    order = np.random.default_rng([run.settings.seed, 5]).permutation(len(volumes.training)).tolist()[:lacking]
    chosen = ranks.from_first(lambda: _within_budget(run, volumes.training, order, model.device, budgets=2))
    results = ranks.map(partial(_scores_by_stage, model, volumes.training), chosen)
    cases = [*scored, *(scores for scores in results if scores is not None)]
    classes = []
    for index in range(1, run.description.network.num_classes):
        lost = np.array([scores[_LOST_STROKES, index - 1] for scores in cases])
        lost = lost[~np.isnan(lost)]
        if len(lost) >= _FEWEST_CASES_WITH_STROKES and lost.mean() <= _MOST_LOST_STROKES:
            classes.append(index)
    return classes


def _scores_by_stage(model: Model, volumes: Sequence[Volume], index: int) -> np.ndarray | None:
    """A case's Dice for each label or region: before the CRF, after it, and with the largest component alone.

    A last row has the share of each class's rightly predicted voxels that lie outside that component.
    It is None if memory ran out, which must not cost the user a trained model.
    """
    config = model.description
    volume = volumes[index]
    image = torch.tensor(volume.image)
    origin = (0,) * volume.classes.ndim
    stages = []
    try:
        logits = image_logits(model, image, PredictOptions().precision_for(volume.classes.shape, model.device))
        for crf in (False, True):
            probabilities = image_probabilities(model, logits, image, origin, crf=crf).numpy()
            predicted = most_likely(class_scores(probabilities, config))
            predicted[np.isin(predicted, volume.undrawn)] = 0
            stages.append(predicted)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return None
    foreground = range(1, config.network.num_classes)
    stages.append(keep_largest_components(stages[-1], foreground, 0))

    is_counted = volume.classes != IGNORED
    dice = np.full((_LOST_STROKES + 1, len(config.reported)), np.nan)
    if not is_counted.any():
        return dice
    truth = volume.classes[is_counted]
    for stage, classes in enumerate(stages):
        dice[stage] = [overlap.dice for overlap in reported_overlaps(classes[is_counted], truth, config)]
    if config.regions:
        return dice
    *_, plain, largest = (classes[is_counted] for classes in stages)
    for label in foreground:
        is_found = (truth == label) & (plain == label)
        if is_found.any():
            dice[_LOST_STROKES, label - 1] = np.mean(largest[is_found] != label)
    return dice


def _mean_over_cases(cases: Sequence[np.ndarray], config: ModelConfig) -> np.ndarray:
    """The mean of each stage and class over the cases in which it is defined, and NaN if there are none."""
    dice = np.reshape(cases, (-1, _LOST_STROKES + 1, len(config.reported)))
    return np.ma.masked_invalid(dice).mean(0).filled(np.nan)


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
