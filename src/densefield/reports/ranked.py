"""The scores of one set of predictions, case by case."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from densefield.reports.figures import BLUE
from densefield.reports.scatter import Scale, Scatter


def draw_ranked(
    metric: str, scores: Mapping[str, Sequence[float | None]], *, lower_is_better: bool = False
) -> list[Scatter]:
    """A panel under each title, all on one scale, with the cases from worst to best. Undefined ones are left out."""
    ranked = {
        title: sorted(defined, reverse=lower_is_better)
        for title, values in scores.items()
        if (defined := [value for value in values if value is not None])
    }
    if not ranked:
        return []
    scale = Scale.covering(value for values in ranked.values() for value in values)
    return [
        Scatter(
            title=title,
            caption=f"Mean {fmean(values):.3g}, median {median(values):.3g}, in {len(values):,} case(s).",
            x_title="cases, from worst to best",
            y_title=metric,
            x_scale=Scale.covering((0.6, len(values) + 0.4), is_whole=True),
            y_scale=scale,
            points={BLUE: list(enumerate(values, 1))},
            mean=fmean(values),
        )
        for title, values in ranked.items()
    ]


def best_median_worst(scores: Mapping[str, float | None], *, lower_is_better: bool = False) -> dict[str, str]:
    """The cases' names under "Best", "Median" and "Worst". None is named twice, nor one whose score is undefined."""
    defined = {name: score for name, score in scores.items() if score is not None and not math.isnan(score)}
    ranked = sorted(defined, key=defined.__getitem__, reverse=not lower_is_better)
    places = {"Best": (0, 1), "Median": (len(ranked) // 2, 3), "Worst": (-1, 2)}
    return {title: ranked[place] for title, (place, needed) in places.items() if len(ranked) >= needed}
