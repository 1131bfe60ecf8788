"""The page of a comparison."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from densefield.reports.crf_curves import CRF_HEADING, draw_crf_curves
from densefield.reports.curves import CURVES_HEADING, History, draw_arm_curves
from densefield.reports.evolution import Evolution
from densefield.reports.figures import as_png
from densefield.reports.overlays import CaseView
from densefield.reports.pages import Picture
from densefield.reports.paired import Paired
from densefield.reports.report import write_report
from densefield.reports.text_tables import TextTable


@dataclass(frozen=True, kw_only=True)
class ComparisonPage:
    """The mappings are by the arm's title. `histories` has one for each split; the other two are of the first split.

    `cases` is consumed once. `details` are tables for the end of the page.
    """

    title: str
    verdict: str
    remarks: Sequence[str]
    tables: Sequence[TextTable]
    pairs: Sequence[Paired]
    cases: Iterable[CaseView]
    histories: Mapping[str, Sequence[History]]
    crf_rows: Mapping[str, Iterable[Mapping[str, Any]]]
    evolutions: Mapping[str, Evolution]
    details: Sequence[TextTable]


def write_comparison_page(path: Path, page: ComparisonPage) -> None:
    parameters = ((arm, draw_crf_curves(rows)) for arm, rows in page.crf_rows.items())
    write_report(
        path,
        title=page.title,
        verdict=page.verdict,
        remarks=page.remarks,
        tables=page.tables,
        pairs=page.pairs,
        cases=page.cases,
        pictures={
            CURVES_HEADING: [Picture(as_png(figure)) for figure in draw_arm_curves(page.histories)],
            CRF_HEADING: [Picture(as_png(figure), arm) for arm, figure in parameters if figure.axes],
        },
        evolutions=page.evolutions,
        details=page.details,
    )
