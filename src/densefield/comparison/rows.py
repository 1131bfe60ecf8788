"""A comparison's tables at full precision, for programs and spreadsheets."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from densefield.comparison.analysis import mean_and_sd
from densefield.comparison.outcomes import Outcomes
from densefield.images.label_codes import as_label
from densefield.metrics.case import METRICS

Row = dict[str, Any]
EVERY_LABEL = "all"


def result_rows(outcomes: Outcomes) -> Iterator[Row]:
    """For each arm, a row for the mean over the labels and, if there are several, one for each."""
    analysis = outcomes.analysis
    for arm in outcomes.plan.arms:
        splits = outcomes.pooled[arm.title]
        whole = {name: mean_and_sd([split[name] for split in splits])[0] for name in ("accuracy", "miou")}
        for label in outcomes.label_choices:
            row: Row = {
                "method": arm.title,
                "label": _named(label),
                "cases": len(analysis.by_case(arm.title, "dice", label)),
            }
            for metric in METRICS:
                row[metric], row[f"{metric}_sd"] = analysis.mean_and_sd(arm.title, metric, label)
            row["missed"] = analysis.missed(arm.title, label)
            yield row | (whole | outcomes.costs(arm) if label is None else {})


def pooled_rows(outcomes: Outcomes) -> Iterator[Row]:
    for arm in outcomes.plan.arms:
        for split, pooled in zip(outcomes.plan.splits, outcomes.pooled[arm.title], strict=True):
            ious = {f"iou_{as_label(int(code))}": iou for code, iou in pooled["pooled_iou"].items()}
            yield {
                "method": arm.title,
                "split": split.number,
                "accuracy": pooled["accuracy"],
                "miou": pooled["miou"],
                **ious,
            }


def contrast_rows(outcomes: Outcomes) -> Iterator[Row]:
    for family in (outcomes.against_cnn, outcomes.against_posterior):
        for (metric, label), contrasts in family.items():
            for one in contrasts.values():
                low, high = one.test.interval or (None, None)
                yield {
                    "method": one.arm,
                    "against": one.against,
                    "label": _named(label),
                    "metric": metric,
                    "subjects": one.test.count,
                    "change": one.test.change,
                    "low": low,
                    "high": high,
                    "p": one.test.p,
                    "p_holm": one.corrected_p,
                    "splits_ahead": one.splits_ahead,
                }


def case_rows(outcomes: Outcomes) -> Iterator[Row]:
    for title, scores in outcomes.analysis.scores.items():
        for (split, name), case in scores.items():
            for label in outcomes.plan.scored_labels:
                yield {
                    "method": title,
                    "split": split,
                    "case": name,
                    "label": as_label(label),
                    **asdict(case.of(label)),
                }


def _named(label: int | None) -> Any:
    return EVERY_LABEL if label is None else as_label(label)
