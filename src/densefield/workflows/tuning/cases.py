"""The labelled cases of a search: in memory, numbered alike, and split into those it sees and those it does not."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from densefield.datasets.predictions import PredictedCase
from densefield.datasets.preprocessing import as_label_values, most_likely, require_memory
from densefield.datasets.splits import kept_together
from densefield.images.guards import first_few
from densefield.images.image import RGB
from densefield.images.label_codes import as_code, listed
from densefield.images.unplaced import Unplaced
from densefield.metrics.case import BACKGROUND, WMH_OTHER_PATHOLOGY
from densefield.metrics.runs import holds_more_values_than
from densefield.workflows.refining.cases import load_upright
from densefield.workflows.refining.options import Kind, RefineSettings
from densefield.workflows.refining.refiner import Refiner
from densefield.workflows.refining.unary import MOST_CLASSES, logit
from densefield.workflows.tuning.options import SearchOptions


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
        try:
            opened = load_upright(file, kind, spacing)
            refiner, truth = opened.refiner(kind, settings, device), opened.labels
        except ValueError as error:
            raise ValueError(f"case {file.name}: {error}") from error
        assert truth is not None
        if holds_more_values_than(truth, MOST_CLASSES):
            raise ValueError(f"{file.label} holds over {MOST_CLASSES} different values, so it is not a label map.")
        is_placed = not isinstance(opened.stored.header, Unplaced)
        cases.append(LabelledCase(file.name, refiner, truth, refiner.unary.label_values, file.subject, is_placed))
        grey += [refiner] * opened.is_grey_photo
        held = 8 * len(refiner.unary.logits) + 4 * len(refiner.scales) + 1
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


def split_cases(
    cases: Sequence[LabelledCase], foreground: Sequence[int], options: SearchOptions
) -> tuple[list[LabelledCase], list[LabelledCase]]:
    """The cases to search on, and those held out."""
    filled = [case.name for case in cases if np.isin(case.truth, foreground).any()]
    groups = kept_together({case.name: [case.subject] for case in cases})
    if options.test_cases:
        held_out, names = set(options.test_cases), [case.name for case in cases]
        if unknown := sorted(held_out - set(names)):
            raise ValueError(f"test_cases names {first_few(unknown)}, but the cases are {first_few(names)}.")
        if parted := [group for group in groups if 0 < len(held_out.intersection(group)) < len(group)]:
            raise ValueError(f"test_cases parts the cases of one subject: {first_few(parted[0])}. Name all or none.")
    elif not options.held_out:
        return list(cases), []
    elif len(cases) == 1:
        return _halves(cases[0], foreground)
    else:
        # Apart, so that each side gets its share of the cases that have anything to find.
        generator, held_out = np.random.default_rng(options.seed), set()
        with_foreground = [group for group in groups if not set(group).isdisjoint(filled)]
        empty = [group for group in groups if set(group).isdisjoint(filled)]
        count = max(1, min(round(options.held_out * len(with_foreground)), len(with_foreground) - 1))
        for side, drawn in ((with_foreground, count), (empty, round(options.held_out * len(empty)))):
            held_out |= {name for index in generator.permutation(len(side))[:drawn] for name in side[index]}
    if not (set(filled) & held_out and set(filled) - held_out):
        raise ValueError(
            f"The searched and the held-out cases each need a subject with foreground, and only these have any: "
            f"{first_few(filled)}. Add cases, choose other test_cases, or set held_out to 0."
        )
    return [case for case in cases if case.name not in held_out], [case for case in cases if case.name in held_out]


def _halves(case: LabelledCase, foreground: Sequence[int]) -> tuple[list[LabelledCase], list[LabelledCase]]:
    """Cut across the foreground's longest side, where the halves have least in common."""
    inside, axes = np.isin(case.truth, foreground), range(case.truth.ndim)
    ends = [np.flatnonzero(inside.any(tuple(set(axes) - {axis})))[[0, -1]].tolist() for axis in axes]
    axis = int(np.argmax(np.ptp(ends, axis=1) * case.refiner.spacing))
    if ends[axis][0] == ends[axis][1]:
        raise ValueError(f"{case.name} has one voxel of foreground, so it cannot be cut in two. Set held_out to 0.")
    middle, halves = (sum(ends[axis]) + 1) // 2, []
    for name, part in (("first", slice(middle)), ("second", slice(middle, None))):
        window = (*[slice(None)] * axis, part)
        name = f"{case.name}, {name} half along {'zyx'[axis - case.truth.ndim]}"
        halves.append(replace(case, name=name, refiner=case.refiner.part(window), truth=case.truth[window].copy()))
    return halves[:1], halves[1:]
