"""How well a predicted label map matches its reference, in 2D and 3D."""

from densefield.metrics.case import (
    BACKGROUND,
    METRICS,
    CaseScores,
    Protocol,
    Scores,
    check_ignore_label,
    check_protocol,
    score_case,
)
from densefield.metrics.overlap import Overlap, count_overlap
from densefield.metrics.runs import holds_more_values_than
from densefield.metrics.summary import summarize

__all__ = [
    "BACKGROUND",
    "METRICS",
    "CaseScores",
    "Overlap",
    "Protocol",
    "Scores",
    "check_ignore_label",
    "check_protocol",
    "count_overlap",
    "holds_more_values_than",
    "score_case",
    "summarize",
]
