"""The labelled cases of a search: in memory, and numbered alike."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from densefield.datasets.loading import naming_case
from densefield.images.guards import require_memory
from densefield.images.image import RGB, UnorientedHeader
from densefield.images.label_codes import as_code, listed
from densefield.metrics.case import BACKGROUND, WMH_OTHER_PATHOLOGY
from densefield.metrics.runs import holds_more_values_than
from densefield.preprocessing.resampling import as_label_values, most_likely
from densefield.refinement.axes import MOST_CLASSES
from densefield.refinement.cases import open_upright
from densefield.refinement.inputs import PredictedCase
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.refiner import Refiner
from densefield.refinement.unary import logit
from densefield.tuning.options import SearchOptions


@dataclass(frozen=True)
class LabelledCase:
    name: str
    refiner: Refiner
    truth: np.ndarray
    label_values: tuple[int, ...]  # of the prediction's classes
    subject: str | None = None
    is_placed: bool = False  # its file states directions

    def labels(self, logits: np.ndarray) -> np.ndarray:
        return as_label_values(most_likely(logits), self.label_values)

    def thresholded(self, threshold: float, now: float) -> np.ndarray:
        """The logits with no CRF, moved from being undecided at the foreground probability `now` to `threshold`."""
        logits = self.refiner.unary.logits.copy()
        logits[0] += logit(threshold) - logit(now)
        return logits

    def checksum(self) -> int:
        return zlib.crc32(self.truth.data, self.refiner.checksum())


def bytes_held(classes: int, channels: int) -> int:
    """For each voxel of a case, throughout a search."""
    return 8 * classes + 4 * channels + 1


def load_cases(
    files: Iterable[PredictedCase],
    kind: Kind,
    settings: RefineSettings,
    spacing: Sequence[float] | None,
    device: torch.device,
) -> list[LabelledCase]:
    cases: list[LabelledCase] = []
    grey = []
    for file in files:
        with naming_case(file.name):
            opened = open_upright(file, kind, spacing)
            refiner, truth = opened.refiner(kind, settings, device), opened.labels
        assert truth is not None
        if holds_more_values_than(truth, MOST_CLASSES):
            raise ValueError(f"{file.label} holds over {MOST_CLASSES} different values, so it is not a label map.")
        is_placed = not isinstance(opened.stored.header, UnorientedHeader)
        cases.append(LabelledCase(file.name, refiner, truth, refiner.unary.label_values, file.subject, is_placed))
        grey += [refiner] * opened.is_grey_photo
        held = bytes_held(len(refiner.unary.logits), len(refiner.scales))
        require_memory([case.truth.shape for case in cases], held, f"Holding {len(cases)} cases", "Tune on fewer.")
    if any(len(case.refiner.scales) == len(RGB) for case in cases):
        for refiner in grey:
            refiner.turn_to_colour()
    for case in cases:
        if (found := _describe(case, kind)) != (expected := _describe(cases[0], kind)):
            raise ValueError(f"case {case.name} is {found}, but {cases[0].name} is {expected}. Tune them apart.")
    return cases


def _describe(case: LabelledCase, kind: Kind) -> str:
    classes = "" if kind == "labels" else f"{len(case.label_values)} classes and "
    return f"{case.truth.ndim}D with {classes}{len(case.refiner.scales)} image channel(s)"


def ignored_code(options: SearchOptions) -> int | None:
    return None if options.ignore_label is None else as_code(options.ignore_label)


def numbered_alike(
    cases: Sequence[LabelledCase], kind: Kind, settings: RefineSettings, options: SearchOptions
) -> tuple[list[LabelledCase], tuple[int, ...]]:
    """The cases with the references' label values, and every such value."""
    unscored = {ignored_code(options), WMH_OTHER_PATHOLOGY if options.protocol == "wmh" else None}
    true = {value for case in cases for value in np.unique(case.truth).tolist()} - unscored
    predicted = {value for case in cases for value in case.label_values}
    if not true - {BACKGROUND}:
        raise ValueError("The reference labels hold nothing but background, so no setting can be scored against them.")
    if kind == "labels":
        matches = bool(true & predicted - {BACKGROUND}) or predicted == {BACKGROUND}
    else:
        matches = true <= predicted
        if not (matches or settings.label_values) and len(true) == len(predicted) and min(true) == BACKGROUND:
            cases = [replace(case, label_values=tuple(sorted(true))) for case in cases]  # such as 0 and 255
            predicted, matches = true, True
    # References that count from 1 would otherwise pass, each matched with the class after its own.
    is_shifted = BACKGROUND in predicted - true - unscored and not settings.label_values
    if is_shifted or not matches:
        advice = "Renumber them" if kind == "labels" else "List the label of each channel as label_values"
        raise ValueError(
            f"The reference labels hold {listed(sorted(true))}, but the predictions stand for "
            f"{listed(sorted(predicted))}. {advice}. A value that marks unlabelled voxels is the ignore_label."
        )
    return list(cases), tuple(sorted((true | predicted) - unscored))


def scored_labels(classes: Sequence[int], options: SearchOptions) -> tuple[int, ...]:
    chosen = set(map(as_code, options.score_labels or ()))
    if strays := sorted(chosen - set(classes)):
        raise ValueError(
            f"score_labels names {listed(strays)}, but the labels that can be scored are {listed(classes)}."
        )
    return tuple(sorted(chosen or set(classes) - {BACKGROUND}))
