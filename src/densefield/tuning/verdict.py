"""Say in words whether the CRF helped, by the cases that the search did not see."""

from collections.abc import Mapping
from dataclasses import dataclass

from densefield.metrics.target import TargetMetric

_NOTABLE_DICE_LOSS = 0.01
# A threshold that leads by less than this share of the score does not belong in the headline.
_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class CandidateScores:
    """The goal's value on one set of cases. The threshold and the CRF were both chosen on the searched ones."""

    cases: tuple[str, ...]
    no_crf: float
    threshold: float | None
    crf: float


@dataclass(frozen=True)
class TuningVerdict:
    use_crf: bool
    text: str


def judge(
    goal: TargetMetric,
    searched: CandidateScores,
    unseen: CandidateScores | None,
    interval: tuple[float, float] | None,
    *,
    dice: Mapping[str, float | None],
    threshold: float | None = None,
    start: float = 0.5,
) -> TuningVerdict:
    """Decide whether the CRF is to be used, and give the evidence.

    Args:
        interval: That of the CRF's gain on the unseen cases.
        dice: Each candidate's, since a goal such as recall or lesion F1 can be won by a mask that fills the image.
        threshold: The best plain threshold.
        start: The threshold that the CRF started from.
    """
    scores = unseen or searched
    use_crf = _crf_gains(goal, searched) and _crf_gains(goal, scores)
    headline = _headline(goal, searched, unseen, interval)
    cases = _describe_cases(len(scores.cases), is_unseen=unseen is not None, start=start)
    change = _describe_change(scores, interval)
    evidence = [f"On {cases}, the best setting takes {goal.name} {change}{_dice_loss(goal, dice, 'crf')}."]

    if scores.threshold is not None:
        best_other = max(goal.sign * scores.crf, goal.sign * scores.no_crf)
        lead = goal.sign * scores.threshold - best_other
        dice_loss = _dice_loss(goal, dice, "threshold")
        verb = "does better, with" if lead > 0 else "gives"
        evidence.append(f"The best plain threshold, {threshold:.7g}, {verb} {scores.threshold:.4f}{dice_loss}.")
        if lead > 0 and not dice_loss:
            evidence.append(f"To use it, give refine these settings and --threshold {threshold:.7g} --no-use-crf.")
            if lead > _NOTABLE_SHARE * abs(best_other):
                headline += "; a plain threshold does better"
    if not use_crf:
        evidence.append("The settings file turns the CRF off.")
    return TuningVerdict(use_crf, f"{headline}. {' '.join(evidence)}")


def _crf_gains(goal: TargetMetric, scores: CandidateScores) -> bool:
    return goal.sign * (scores.crf - scores.no_crf) > 0


def _headline(
    goal: TargetMetric,
    searched: CandidateScores,
    unseen: CandidateScores | None,
    interval: tuple[float, float] | None,
) -> str:
    if not _crf_gains(goal, searched):
        return "The CRF does not help: no setting beat the prediction without it on the searched cases"
    if unseen is None:
        return "Whether the CRF helps is unknown: no case was held out, so this gain flatters"
    if not _crf_gains(goal, unseen):
        return "The CRF does not help: its gain on the searched cases did not carry over"
    if interval is None:
        return "The CRF may help, but the unseen cases are too few or too alike to rule out chance"
    if min(goal.sign * end for end in interval) <= 0:
        return "The CRF's gain could be chance"
    return "The CRF helps"


def _describe_cases(count: int, *, is_unseen: bool, start: float) -> str:
    adjective = "unseen" if is_unseen else "searched"
    noun = "case" if count == 1 else "cases"
    text = f"{count} {adjective} {noun}"
    if start != 0.5:
        text += f" at a threshold of {start:.7g}"
    return text


def _describe_change(scores: CandidateScores, interval: tuple[float, float] | None) -> str:
    gain = f"{scores.crf - scores.no_crf:+.4f}"
    if interval is not None:
        low, high = interval
        gain += f", 95% interval {low:+.4f} to {high:+.4f}"
    return f"from {scores.no_crf:.4f} to {scores.crf:.4f} ({gain})"


def _dice_loss(goal: TargetMetric, dice: Mapping[str, float | None], candidate: str) -> str:
    """A clause on the Dice that a candidate gives up for another goal, or "" if it gives up little."""
    before = dice["no_crf"] or 0
    after = dice[candidate] or 0
    if goal.name != "dice" and after < before - _NOTABLE_DICE_LOSS:
        return f", but Dice falls from {before:.3f} to {after:.3f}"
    return ""
