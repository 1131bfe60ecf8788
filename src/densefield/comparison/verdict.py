"""Whether a CRF helped. A change counts only if it stands out from the cases' scatter and from what a seed does."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from densefield.comparison.analysis import Contrast
from densefield.comparison.outcomes import Outcomes
from densefield.images.sparse_labels import NOT_MEASURED
from densefield.metrics.statistics import t_interval
from densefield.metrics.target import sign_of
from densefield.reports.tables import METRIC_NAMES

Answer = Literal["helps", "mixed", "harms", "no detectable difference", "unknown"]

_NOTABLE_DICE_LOSS = 0.01
_MIN_LEARNED_DICE = 0.05  # if no subject of any arm reaches this, nothing has been learned
_ENOUGH_SPLITS = 3


@dataclass(frozen=True)
class ComparisonVerdict:
    answer: Answer
    text: str
    remarks: tuple[str, ...] = ()
    winner: str | None = None  # the arm with the largest gain that counts


@dataclass(frozen=True)
class _Evidence:
    """The candidates' contrasts, sorted by what they show."""

    candidates: Sequence[Contrast]
    reseeded: Contrast

    @cached_property
    def seed_margin(self) -> float:
        return seed_margin(self.reseeded)

    @cached_property
    def cnn_score(self) -> float:
        """The mean score of the first CNN."""
        return self.reseeded.before.mean()

    @cached_property
    def significant(self) -> list[Contrast]:
        return [contrast for contrast in self.candidates if contrast.is_significant]

    @cached_property
    def better(self) -> list[Contrast]:
        return [contrast for contrast in self.significant if contrast.gain > self.seed_margin]

    @cached_property
    def worse(self) -> list[Contrast]:
        return [contrast for contrast in self.significant if contrast.gain < -self.seed_margin]

    @cached_property
    def slight(self) -> list[Contrast]:
        """The changes that the t-test finds, but that another seed could also bring."""
        return [contrast for contrast in self.significant if abs(contrast.gain) <= self.seed_margin]

    @cached_property
    def winners(self) -> list[Contrast]:
        """The better arms that also reach the first CNN. Lifting a weaker network part of the way is not enough."""
        sign = sign_of(self.reseeded.metric)
        return [contrast for contrast in self.better if sign * (contrast.after.mean() - self.cnn_score) >= 0]

    @cached_property
    def best(self) -> Contrast:
        """The largest gain in the most favourable group that has any member."""
        harmless = [contrast for contrast in self.candidates if contrast not in self.worse]
        group = self.winners or self.better or harmless or self.worse
        return max(group, key=lambda contrast: contrast.gain)

    @cached_property
    def answer(self) -> Answer:
        if self.winners:
            return "helps"
        if self.better:
            return "mixed"
        if self.best in self.worse:
            return "harms"
        return "no detectable difference"


def reach_verdict(outcomes: Outcomes) -> ComparisonVerdict:
    """Judge the CRFs or, with none among the arms, whatever else was listed, and add the comparison's caveats."""
    plan = outcomes.plan
    if outcomes.references == "strokes":
        text = "Whether anything helps is unknown: the test cases have only strokes."
        advice = "Put such masks in the data set, or give a data set of them as --dense, and compare again."
        return ComparisonVerdict("unknown", text, (f"{NOT_MEASURED} {advice}",))
    _, reseeded, largest, *listed_arms = plan.arms
    crf_arms = [arm for arm in listed_arms if arm.has_crf]
    candidates = crf_arms or listed_arms
    contrasts = outcomes.against_cnn[plan.options.metric, None]
    verdict = judge(
        [contrasts[arm.title] for arm in candidates],
        contrasts[reseeded.title],
        contrasts[largest.title],
        outcomes.against_cnn["dice", None],
        are_crfs=bool(crf_arms),
        postprocessed=[arm.title for arm in crf_arms if arm.kind == "postproc"],
    )
    return replace(verdict, remarks=(*verdict.remarks, *_caveats(outcomes)))


def judge(
    candidates: Sequence[Contrast],
    reseeded: Contrast,
    largest: Contrast,
    dice: Mapping[str, Contrast],
    *,
    are_crfs: bool,
    postprocessed: Collection[str] = (),
) -> ComparisonVerdict:
    """Say whether any of the candidates helps. Every contrast is against the arm's own CNN.

    Args:
        candidates: The contrasts of the arms to be judged.
        reseeded: That of the reseeded CNN, which shows what chance alone does.
        largest: That of keeping the largest component, which costs nothing.
        dice: Every arm's contrast in Dice, since a flooded mask can win another metric, such as recall.
        are_crfs: Whether the text may call the candidates CRFs.
        postprocessed: The titles of the candidates that only work on their CNN's outputs.
    """
    if not candidates:
        return ComparisonVerdict("unknown", "No CRF was compared: list one among the methods.")
    subjects = reseeded.test.count
    if subjects < 2:
        metric = METRIC_NAMES[reseeded.metric]
        text = f"Whether anything helps is unknown: {subjects} test subject(s) have a {metric}, and a test needs more."
        return ComparisonVerdict("unknown", text)
    highest_dice = max(contrast.after.max(initial=0) for contrast in dice.values())
    if highest_dice < _MIN_LEARNED_DICE:
        text = "Whether anything helps is unknown: no arm has learned the task. Train for longer."
        return ComparisonVerdict("unknown", text)

    evidence = _Evidence(candidates, reseeded)
    opening = _opening(evidence, are_crfs=are_crfs)
    finding = _main_finding(evidence, dice, are_crfs=are_crfs)
    remarks = _remarks(evidence, largest, postprocessed)
    winner = evidence.best.arm if evidence.winners else None
    return ComparisonVerdict(evidence.answer, f"{opening}: {finding}.", tuple(remarks), winner)


def seed_margin(reseeded: Contrast) -> float:
    """Return how far another seed could move the mean score, at 95%.

    With many cases, the t-test alone finds a difference between any two runs.
    """
    splits = len(reseeded.by_split)
    if splits == 0:
        return 0.0
    # The true effect of a seed is zero, so no degree of freedom is spent on estimating it.
    standard_error = math.sqrt(float(np.mean(reseeded.by_split**2)) / splits)
    _, margin = t_interval(0.0, standard_error, degrees_of_freedom=splits)
    return margin


def _opening(evidence: _Evidence, *, are_crfs: bool) -> str:
    answer = evidence.answer
    if answer == "helps":
        if not are_crfs:
            return "There is a better arm than the CNN"
        if evidence.worse:
            return "One CRF helps and another does harm"
        return "The CRF helps"
    if answer == "mixed":
        cnn = evidence.reseeded.against
        return f"A CRF helps only a network that still trails {cnn}, which has {_format_score(evidence.cnn_score)}"
    if answer == "harms":
        if not are_crfs:
            return "No arm matches the CNN"
        return "The CRF does harm"
    if evidence.worse:
        return "No detectable gain"
    return "No detectable difference"


def _main_finding(evidence: _Evidence, dice: Mapping[str, Contrast], *, are_crfs: bool) -> str:
    """Say what the best candidate does."""
    best = evidence.best
    name = best.arm
    if len(evidence.candidates) > 1:
        noun = "CRF" if are_crfs else "arm"
        name = f"the {noun} that fares best against its CNN, {best.arm},"
    text = f"on {best.test.count} test subjects, {name} {_effect(best)}"
    if evidence.better and best.metric != "dice" and dice[best.arm].gain < -_NOTABLE_DICE_LOSS:
        text += f", but it {_effect(dice[best.arm])}"
    if best in evidence.slight:
        text += f", but another seed alone could move it by {_format_score(evidence.seed_margin)}"
    return text


def _remarks(evidence: _Evidence, largest: Contrast, postprocessed: Collection[str]) -> list[str]:
    """Say what the other candidates do, and how large a change must be to count."""
    best = evidence.best
    remarks = []
    for contrast in evidence.better:
        if contrast is not best:
            remarks.append(f"{contrast.arm} also helps: it {_effect(contrast)}.")
    for contrast in evidence.worse:
        if contrast is not best:
            remarks.append(f"{contrast.arm} does harm: it {_effect(contrast)}.")
    remarks.append(_seed_remark(evidence))
    for contrast in evidence.slight:
        if contrast.arm in postprocessed and contrast.gain > 0:
            remarks.append(
                f"{contrast.arm} works on the CNN's own outputs, so its gain is not a seed's luck, only smaller "
                "than that."
            )
    if largest.gain > 0 and largest.gain >= best.gain:
        remarks.append(f"Keeping each label's largest component gains as much, for nothing: it {_effect(largest)}.")
    return remarks


def _seed_remark(evidence: _Evidence) -> str:
    metric = METRIC_NAMES[evidence.reseeded.metric]
    margin = _format_score(evidence.seed_margin)
    text = f"A change in {metric} counts only beyond {margin}, which another seed alone could bring."
    if evidence.slight:
        titles = "; ".join(contrast.arm for contrast in evidence.slight)
        text += f" The t-test does find a smaller one for {titles}."
    if len(evidence.reseeded.by_split) < _ENOUGH_SPLITS:
        text += f" With fewer than {_ENOUGH_SPLITS} splits, that bound is wide: add splits to narrow it."
    return text


def _caveats(outcomes: Outcomes) -> list[str]:
    """Return the limits that the way this comparison ran puts on its verdict."""
    plan = outcomes.plan
    caveats = []
    cut_short = [split for split in plan.splits if not plan.timetable(split).has_stalled]
    if cut_short:
        caveats.append(
            f"In {len(cut_short)} of {len(plan.splits)} splits, the budget and not a lack of progress ended the "
            "training. A CRF can help an undertrained CNN and not a trained one, so look at the curves."
        )
    cnns = [arm for arm in plan.arms if arm.is_cnn]
    contrasts = outcomes.against_cnn[plan.options.metric, None]
    for arm in cnns[1:]:
        if plan.postprocesses and contrasts[arm.title].gain > 0:
            caveats.append(
                f"{arm.title} has no CRF either, and {_effect(contrasts[arm.title])}. Count a CRF's gain from there."
            )
    if len(cnns) > 1:
        caveats.append(
            f"{plan.arms[0].title} alone decided the steps and was reseeded. Another network may need more steps, and "
            "may vary more from seed to seed."
        )
    if outcomes.references == "slices":
        caveats.append("The test cases are only partly labelled, and their other voxels count in no score.")
    if plan.postprocesses:
        caveats.append(f"Every arm made here has the post-processing that {plan.arms[0].title} chose in its split.")
    if plan.unlisted_titles:
        titles = "; ".join(plan.unlisted_titles)
        caveats.append(f"Holm's correction does not allow for the other arms that this folder holds: {titles}.")
    for arm in plan.arms:
        switched_off = [outcome for outcome in outcomes.by_arm[arm.title] if outcome.scores.is_switched_off]
        if switched_off:
            caveats.append(
                f"In {len(switched_off)} of {len(plan.splits)} splits, {arm.title} was left off, as no setting helped "
                "on the validation cases."
            )
        if arm.predictions:
            caveats.append(
                f"{arm.title} was made elsewhere. If it has trained on any of these test cases, its scores flatter."
            )
    return caveats


def _effect(contrast: Contrast) -> str:
    """Word a change, to follow the arm's name: "takes Dice from 0.8000 to 0.8200 (+0.0200, ...)"."""
    test = contrast.test
    metric = METRIC_NAMES[contrast.metric]
    if test.count == 0:
        return f"has no {metric}"
    before = _format_score(contrast.before.mean())
    if np.array_equal(contrast.before, contrast.after):
        return f"leaves {metric} at {before}"
    after = _format_score(contrast.after.mean())
    change = _format_score(test.change or 0.0, sign="+")
    if test.interval:
        low, high = test.interval
        change += f", 95% interval {_format_score(low, sign='+')} to {_format_score(high, sign='+')}"
    return f"takes {metric} from {before} to {after} ({change})"


def _format_score(value: float, sign: str = "") -> str:
    decimals = 4 if abs(value) < 1 else 2
    return f"{value:{sign}.{decimals}f}"
