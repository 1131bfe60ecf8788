"""From the arms' outcomes to the verdict and the files that users read."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from densefield.comparison.folder import RESULT_FILES
from densefield.comparison.outcomes import Outcomes
from densefield.comparison.report import write_page
from densefield.comparison.rows import Row, case_rows, contrast_rows, pooled_rows, result_rows
from densefield.comparison.tables import changes_table, costs_table, pooled_table, scores_table, splits_table
from densefield.comparison.verdict import ComparisonVerdict, chance_of, judge
from densefield.images.atomic import atomic_write
from densefield.outputs.tables import write_csv, write_json
from densefield.reports.tables import TextTable, as_markdown


@dataclass(frozen=True)
class Comparison:
    """`results` and `tests` are the rows of results.csv and tests.csv, and `summary` is summary.json.

    `tables` are those of results.md.
    """

    verdict: str
    results: list[Row]
    tests: list[Row]
    summary: dict[str, Any]
    tables: list[TextTable]


def write_results(outcomes: Outcomes) -> Comparison:
    plan, verdict = outcomes.plan, _verdict(outcomes)
    metrics = list(dict.fromkeys((plan.options.metric, "dice", "h95")))
    tables = [scores_table(outcomes, None), *(changes_table(outcomes, metric) for metric in metrics)]
    details = [scores_table(outcomes, label) for label in outcomes.label_choices[1:]]
    details += [pooled_table(outcomes), costs_table(outcomes), splits_table(outcomes)]
    details.append(TextTable(f"{plan.arms[0].title} in the first split", ("", ""), list(plan.network_lines.items())))
    summary = {
        "verdict": verdict.text,
        "answer": verdict.answer,
        "winner": verdict.winner,
        "remarks": verdict.remarks,
        "metric": plan.options.metric,
        "chance": chance_of(outcomes.against_cnn[plan.options.metric, None][plan.arms[1].title]),
        "distance_unit": outcomes.distance_unit,
        "splits": [asdict(split) for split in plan.splits],
    }
    comparison = Comparison(
        verdict.text, list(result_rows(outcomes)), list(contrast_rows(outcomes)), summary, tables + details
    )
    results, tests, pooled, cases, markdown, summary_file, page = (plan.folder / name for name in RESULT_FILES)
    write_csv(results, comparison.results)
    write_csv(tests, comparison.tests)
    write_csv(pooled, pooled_rows(outcomes))
    write_csv(cases, case_rows(outcomes))
    with atomic_write(markdown) as temporary:
        text = as_markdown([verdict.text, *verdict.remarks], comparison.tables)
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
    write_json(summary_file, summary)
    write_page(page, outcomes, verdict, metrics, tables, details)
    return comparison


def _verdict(outcomes: Outcomes) -> ComparisonVerdict:
    """On the CRFs or, with none among the arms, on whatever else was listed."""
    plan = outcomes.plan
    _, reseeded, largest, *listed = plan.arms
    contrasts, crfs = outcomes.against_cnn[plan.options.metric, None], [arm for arm in listed if arm.has_crf]
    verdict = judge(
        [contrasts[arm.title] for arm in crfs or listed],
        contrasts[reseeded.title],
        contrasts[largest.title],
        outcomes.against_cnn["dice", None],
        are_crfs=bool(crfs),
        postprocessed=[arm.title for arm in crfs if arm.kind == "postproc"],
    )
    return replace(verdict, remarks=(*verdict.remarks, *_caveats(outcomes)))


def _caveats(outcomes: Outcomes) -> Iterator[str]:
    plan, count = outcomes.plan, len(outcomes.plan.splits)
    if cut_short := sum(not plan.timetable(split).has_stalled for split in plan.splits):
        yield (
            f"In {cut_short} of {count} splits, the budget and not a lack of progress ended the training. A CRF can "
            "help an undertrained CNN and not a trained one, so look at the curves."
        )
    if sum(arm.is_cnn for arm in plan.arms) > 1:
        yield (
            f"{plan.arms[0].title} alone decided the steps and was reseeded. Another network may need more steps, and "
            "may vary more from seed to seed."
        )
    if plan.unlisted:
        yield f"Holm's correction does not allow for the other arms that this folder holds: {'; '.join(plan.unlisted)}."
    for arm in plan.arms:
        if off := sum(one.scores.is_switched_off for one in outcomes.of[arm.title]):
            yield f"In {off} of {count} splits, {arm.title} was left off, as no setting helped on the validation cases."
        if arm.predictions:
            yield f"{arm.title} was made elsewhere. If it has trained on any of these test cases, its scores flatter."
