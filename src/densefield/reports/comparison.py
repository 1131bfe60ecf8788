"""The pictures that set a comparison's arms side by side."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from densefield.reports.crf_curves import CRF_HEADING, CRF_NOTE, draw_crf_curves
from densefield.reports.curves import CURVES_HEADING, History, draw_arm_curves
from densefield.reports.figures import as_png
from densefield.reports.pages import Picture


def arm_pictures(
    histories: Mapping[str, Sequence[History]], crf_rows: Mapping[str, Iterable[Mapping[str, Any]]]
) -> dict[str, list[Picture]]:
    """By their heading. Each arm has a history for each split, and the CRF's rows of the first."""
    parameters = ((arm, draw_crf_curves(rows)) for arm, rows in crf_rows.items())
    return {
        CURVES_HEADING: [Picture(as_png(figure)) for figure in draw_arm_curves(histories)],
        CRF_HEADING: [Picture(as_png(figure), arm, CRF_NOTE) for arm, figure in parameters if figure.axes],
    }
