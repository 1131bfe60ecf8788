"""Whether a CRF helped. A change counts only if it stands out from the cases' scatter and from what a seed does."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from densefield.comparison.analysis import Contrast, sign_of
from densefield.metrics.statistics import t_interval
from densefield.reports.tables import METRIC_NAMES

Answer = Literal["helps", "mixed", "harms", "no detectable difference", "unknown"]

_NOTABLE_LOSS = 0.01  # of Dice
_NOTHING_LEARNED = 0.05  # the Dice of the best case
_ENOUGH_SPLITS = 3


@dataclass(frozen=True)
class ComparisonVerdict:
    """`winner` is the arm with the largest gain that counts."""

    answer: Answer
    text: str
    remarks: tuple[str, ...] = ()
    winner: str | None = None


def chance_of(reseeded: Contrast) -> float:
    """How far another seed could move the mean score, at 95%. Its true effect is zero, so each split is a freedom."""
    if not (splits := len(reseeded.by_split)):
        return 0.0
    return t_interval(0.0, math.sqrt(float(np.mean(reseeded.by_split**2)) / splits), splits)[1]


def judge(
    candidates: Sequence[Contrast],
    reseeded: Contrast,
    largest: Contrast,
    dice: Mapping[str, Contrast],
    *,
    are_crfs: bool,
    postprocessed: Collection[str] = (),
) -> ComparisonVerdict:
    """Each contrast is against the arm's own CNN. `dice` has them for Dice, since a flooded mask can win recall."""
    subjects, metric, chance = reseeded.test.count, METRIC_NAMES[reseeded.metric], chance_of(reseeded)
    if not candidates:
        return ComparisonVerdict("unknown", "No CRF was compared: list one among the methods.")
    if subjects < 2:
        text = f"Whether anything helps is unknown: {subjects} test subject(s) have a {metric}, and a test needs more."
        return ComparisonVerdict("unknown", text)
    if max(one.after.max(initial=0) for one in dice.values()) < _NOTHING_LEARNED:
        return ComparisonVerdict(
            "unknown", "Whether anything helps is unknown: no arm has learned the task. Train for longer."
        )
    counted = [one for one in candidates if one.is_significant and abs(one.gain) > chance]
    better, worse = ([one for one in counted if sign * one.gain > 0] for sign in (1, -1))
    # A CRF that only lifts a weaker network part of the way is no reason to use one.
    plain = reseeded.before.mean()
    winners = [one for one in better if sign_of(one.metric) * (one.after.mean() - plain) >= 0]
    best = max(winners or better or [one for one in candidates if one not in worse] or worse, key=lambda one: one.gain)
    answer: Answer = (
        "helps" if winners else "mixed" if better else "harms" if best in worse else "no detectable difference"
    )
    helps = "One CRF helps and another does harm" if worse else "The CRF helps"
    opening = {
        "helps": helps if are_crfs else "There is a better arm than the CNN",
        "mixed": f"A CRF helps only a network that still trails {reseeded.against}, which has {_figure(plain)}",
        "harms": "The CRF does harm" if are_crfs else "No arm matches the CNN",
        "no detectable difference": "No detectable " + ("gain" if worse else "difference"),
    }[answer]
    which = (
        f"the {'CRF' if are_crfs else 'arm'} that fares best against its CNN, {best.arm},"
        if len(candidates) > 1
        else best.arm
    )
    text = f"{opening}: on {best.test.count} test subjects, {which} {_effect(best)}"
    if better and best.metric != "dice" and dice[best.arm].gain < -_NOTABLE_LOSS:
        text += f", but it {_effect(dice[best.arm])}"
    if best.is_significant and best not in counted:
        text += f", but another seed alone could move it by {_figure(chance)}"

    remarks = [f"{one.arm} also helps: it {_effect(one)}." for one in better if one is not best]
    remarks += [f"{one.arm} does harm: it {_effect(one)}." for one in worse if one is not best]
    remarks.append(f"A change in {metric} counts only beyond {_figure(chance)}, which another seed alone could bring.")
    if slight := [one.arm for one in candidates if one.is_significant and one not in counted]:
        remarks[-1] += f" The t-test does find a smaller one for {'; '.join(slight)}."
    if len(reseeded.by_split) < _ENOUGH_SPLITS:
        remarks[-1] += f" With fewer than {_ENOUGH_SPLITS} splits, that bound is wide: add splits to narrow it."
    remarks += [
        f"{one.arm} works on the CNN's own outputs, so its gain is not a seed's luck, only smaller than that."
        for one in candidates
        if one.arm in postprocessed and one.is_significant and 0 < one.gain <= chance
    ]
    if largest.gain > 0 and largest.gain >= best.gain:
        remarks.append(f"Keeping each label's largest component gains as much, for nothing: it {_effect(largest)}.")
    return ComparisonVerdict(answer, f"{text}.", tuple(remarks), best.arm if winners else None)


def _effect(contrast: Contrast) -> str:
    test, metric = contrast.test, METRIC_NAMES[contrast.metric]
    if not test.count:
        return f"has no {metric}"
    if not (contrast.after - contrast.before).any():
        return f"leaves {metric} at {_figure(contrast.before.mean())}"
    interval = (
        f", 95% interval {_figure(test.interval[0], '+')} to {_figure(test.interval[1], '+')}" if test.interval else ""
    )
    before, after = (_figure(values.mean()) for values in (contrast.before, contrast.after))
    return f"takes {metric} from {before} to {after} ({_figure(test.change or 0.0, '+')}{interval})"


def _figure(value: float, sign: str = "") -> str:
    return format(value, f"{sign}.{4 if abs(value) < 1 else 2}f")
