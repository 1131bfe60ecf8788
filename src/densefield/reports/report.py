"""The page that a command writes about its results. Each fills in the parts that it has."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from densefield.reports.evolution import Evolution, draw_evolution
from densefield.reports.overlays import CaseView, draw_overlays
from densefield.reports.pages import Picture, write_page
from densefield.reports.plots import Paired, Scatter, draw_pairs
from densefield.reports.tables import TextTable


def write_report(
    path: Path,
    *,
    title: str,
    verdict: str,
    remarks: Sequence[str] = (),
    tables: Sequence[TextTable] = (),
    pairs: Sequence[Paired] = (),
    ranked: Mapping[str, Sequence[Scatter]] | None = None,
    agreements: Sequence[Scatter] = (),
    cases: Iterable[CaseView] = (),
    pictures: Mapping[str, Sequence[Picture]] | None = None,
    evolutions: Mapping[str, Evolution] | None = None,
    details: Sequence[TextTable] = (),
) -> None:
    """The parts appear in this order, and empty ones are left out. One of the `cases` is held at a time.

    `ranked` is by metric, `pictures` by the heading of their section, and `evolutions` by a title, which may be empty.
    """
    frames = {}
    for name, evolution in (evolutions or {}).items():
        if len(evolution.steps):
            frames[name] = draw_evolution(evolution)
    write_page(
        path,
        "report.html",
        title=title,
        verdict=verdict,
        remarks=remarks,
        tables=tables,
        pairs=draw_pairs(pairs),
        ranked={metric: panels for metric, panels in (ranked or {}).items() if panels},
        agreements=agreements,
        cases=[draw_overlays(case) for case in cases],
        pictures=pictures or {},
        evolutions=frames,
        details=details,
    )
