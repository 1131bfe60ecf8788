"""Whether the CRF helped, by the cases that the search did not see."""

from collections.abc import Mapping
from dataclasses import dataclass

from densefield.metrics.target import TargetMetric

_NOTABLE_LOSS = 0.01
# A threshold that leads by less than this share of the score does not belong in the headline.
_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Arms:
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
    searched: Arms,
    unseen: Arms | None,
    interval: tuple[float, float] | None,
    *,
    dice: Mapping[str, float | None],
    threshold: float | None = None,
    start: float = 0.5,
) -> TuningVerdict:
    """`interval` is that of the change on the unseen cases. `start` is the threshold that the CRF started from.

    `dice` is each arm's, since a goal such as recall or lesion F1 can be won by a mask that fills the image.
    """

    def at_a_price(arm: str) -> str:
        before, after = dice["no_crf"] or 0, dice[arm] or 0
        falls = goal.name != "dice" and after < before - _NOTABLE_LOSS
        return f", but Dice falls from {before:.3f} to {after:.3f}" * falls

    arms = unseen or searched
    count = len(arms.cases)
    where = f"{count} {'unseen' if unseen else 'searched'} case{'s' * (count != 1)}"
    change = f"from {arms.no_crf:.4f} to {arms.crf:.4f} ({arms.crf - arms.no_crf:+.4f}"
    change += f", 95% interval {interval[0]:+.4f} to {interval[1]:+.4f})" if interval else ")"
    where += f" at a threshold of {start:.7g}" * (start != 0.5)
    effect = f"On {where}, the best setting takes {goal.name} {change}{at_a_price('crf')}."

    won_search, gains = (goal.sign * (one.crf - one.no_crf) > 0 for one in (searched, arms))
    if not won_search:
        text = f"The CRF does not help: no setting beat the prediction without it on the searched cases. {effect}"
    elif not gains:
        text = f"The CRF does not help: its gain on the searched cases did not carry over. {effect}"
    elif not unseen:
        text = f"Whether the CRF helps is unknown: no case was held out, so this gain flatters. {effect}"
    elif not interval:
        text = f"The CRF may help, but the unseen cases are too few or too alike to rule out chance. {effect}"
    elif min(goal.sign * end for end in interval) <= 0:
        text = f"The CRF's gain could be chance. {effect}"
    else:
        text = f"The CRF helps. {effect}"
    if arms.threshold is not None:
        best = max(goal.sign * arms.crf, goal.sign * arms.no_crf)
        threshold_wins = goal.sign * arms.threshold > best
        rival = "does better, with" if threshold_wins else "gives"
        text += f" The best plain threshold, {threshold:.7g}, {rival} {arms.threshold:.4f}{at_a_price('threshold')}."
        if threshold_wins and not at_a_price("threshold"):
            if goal.sign * arms.threshold - best > _NOTABLE_SHARE * abs(best):
                text = text.replace(". ", "; a plain threshold does better. ", 1)
            text += f" To use it, give refine these settings and --threshold {threshold:.7g} --no-use-crf."
    use_crf = won_search and gains
    return TuningVerdict(use_crf, text + ("" if use_crf else " The settings file turns the CRF off."))
