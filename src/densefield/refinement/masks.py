"""Refine masks that may overlap. Each gets the result that it would alone, and those that can share a lattice do."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from densefield.engine.softmax import sigmoid
from densefield.images.lazy import InMemory, whole
from densefield.options.crf import Backend
from densefield.refinement.axes import view
from densefield.refinement.checks import check_prediction, summarize_values
from densefield.refinement.coarse import without_steps
from densefield.refinement.options import RefineSettings
from densefield.refinement.plan import RefinementInput, one_tile_refiner
from densefield.refinement.refiner import Refiner, is_complete
from densefield.refinement.unary import UnaryLogits, as_log_odds

_MASK_VALUES = (0, 1)
_MASKS_AT_ONCE = 32  # which bounds the memory beside the result's


def refine_masks(inputs: RefinementInput, device: str, backend: Backend | None) -> np.ndarray:
    """Return the (M, *S) probabilities of the masks that are the prediction's channels."""
    masks = view(inputs.prediction, whole(inputs.shape))
    settings = inputs.settings
    if settings.label_values or settings.unknown is not None:
        raise ValueError("label_values and unknown are not for multilabel, where each channel is one mask.")
    if inputs.kind == "labels":
        masks = _as_binary(masks)
    else:
        # To the checks, they are one long channel of foreground.
        joined = masks.reshape(1, -1, *masks.shape[2:])
        check_prediction(
            summarize_values(joined, (0,) * len(inputs.shape), inputs.kind, settings),
            joined.shape,
            inputs.kind,
            settings,
        )
    odds = as_log_odds(masks, inputs.kind, settings)
    if inputs.kind == "labels":
        odds = without_steps(odds, inputs.strides)

    # Any prediction serves to measure the image.
    stand_in = InMemory(np.full((1, *inputs.shape), -1, np.float32))
    on_image = one_tile_refiner(replace(inputs, prediction=stand_in, kind="logits"), device, backend)
    if on_image.reference(settings) == "posterior":  # which gives each mask a lattice of its own
        for mask in odds:
            refiner = _refiner_of(mask, on_image)
            background, foreground = refiner.logits(refiner.complete(settings))
            mask[:] = foreground - background
        return sigmoid(odds)

    if is_complete(replace(settings, reference=on_image.reference(settings))):
        own_settings = [on_image.complete(settings)] * len(odds)
    else:
        own_settings = [_refiner_of(mask, on_image).complete(settings) for mask in odds]
    if len(set(own_settings)) == 1 and len(odds) <= _MASKS_AT_ONCE:
        return sigmoid(on_image.mask_logits(odds, own_settings))
    for indices in _groups(own_settings, on_image):
        odds[indices] = on_image.mask_logits(odds[indices], [own_settings[index] for index in indices])
    return sigmoid(odds)


def _as_binary(masks: np.ndarray) -> np.ndarray:
    is_inside = masks != 0
    if not np.isfinite(masks).all() or (masks[is_inside] != masks.max()).any():
        raise ValueError("kind is labels, but the masks hold more than 0 and one other value. Check their kind.")
    return is_inside


def _refiner_of(odds: np.ndarray, on_image: Refiner) -> Refiner:
    return on_image.with_unary(UnaryLogits(np.stack([np.zeros_like(odds), odds]), _MASK_VALUES))


def _groups(own_settings: list[RefineSettings], on_image: Refiner) -> list[list[int]]:
    """Group the masks whose kernels differ only in their weights."""
    by_kernels = defaultdict(list)
    for index, settings in enumerate(own_settings):
        kernels = tuple(replace(kernel, weight=1.0) for kernel in on_image.kernels(settings))
        by_kernels[kernels, settings.iterations].append(index)
    groups = []
    for indices in by_kernels.values():
        groups += [indices[start : start + _MASKS_AT_ONCE] for start in range(0, len(indices), _MASKS_AT_ONCE)]
    return groups
