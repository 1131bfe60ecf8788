"""The tables of an evaluation and of a search, and how the terminal shows one."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from densefield.reports.text_tables import TextTable, as_cell

_DISTANCE = ".2f"
# For each metric that a table shows, its heading and its format.
_SHOWN = {
    "dice": ("Dice", ".3f"),
    "iou": ("IoU", ".3f"),
    "h95": ("H95", _DISTANCE),
    "avd": ("AVD %", ".1f"),
    "recall": ("recall", ".3f"),
    "lesion_f1": ("lesion\nF1", ".3f"),
}


MEANS_EXPLAINED = (
    "Dice and IoU measure overlap, and are 1 at best. H95 is the distance between the boundaries, less the worst 5%, "
    "and AVD the error in volume. 'missed' counts cases in which none of a label was predicted, and 'undefined' "
    "those in which it is in neither map."
)


def means_table(summary: Mapping[str, Any], case: str = "case") -> TextTable:
    """The means of an evaluation's summary, a row for each label and one for all of them."""
    cases, ignored, labels = summary["cases"], summary.get("ignore_label"), summary["labels"]
    return TextTable(
        f"Means over {cases} {case}{'s' * (cases != 1)}",
        ("label", *(heading for heading, _ in _SHOWN.values()), "missed", "undefined"),
        [_row(*label) for label in labels.items()] + [_row("all", summary)] * (len(labels) != 1),
        f"Accuracy {_number(summary['accuracy'], '.4f')}, pooled mIoU {_number(summary['miou'], '.3f')}. "
        f"H95 unit: {summary['distance_unit']}." + ("" if ignored is None else f" Label {ignored} is ignored."),
    )


def candidates_table(summary: Mapping[str, Any]) -> TextTable:
    """Of a search's summary: the goal for each candidate and, on the held-out cases, the other metrics beside it."""
    sets = {name.replace("_", "-"): summary[name] for name in ("searched", "held_out") if summary[name]}
    others = summary["held_out"]["metrics"] if summary["held_out"] else {}
    extra = [metric for metric in ("dice", "h95", "lesion_recall") if others and metric != summary["metric"]]
    columns = ["", *(f"{name}\n{summary['metric']}" for name in sets), *(f"held-out\n{metric}" for metric in extra)]
    rows = []
    for arm, title in (("no_crf", "no CRF"), ("threshold", "best threshold"), ("crf", "best CRF")):
        values = [scores[arm] for scores in sets.values()] + [others.get(arm, {}).get(metric) for metric in extra]
        if values[0] is not None:
            rows.append([title, *(_number(value, ".4f") for value in values)])
    return TextTable("Scores", columns, rows, f"Scored labels: {', '.join(map(str, summary['labels']))}")


def print_table(content: TextTable) -> None:
    table = Table(
        title=Text(content.title),
        caption=Text(content.note),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        collapse_padding=True,
    )
    for index, heading in enumerate(content.columns):
        table.add_column(Text(heading), justify="right" if index else "left", overflow="fold")
    for row in content.rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def _row(name: str, statistics: Mapping[str, Any]) -> list[str]:
    means = [_number(statistics["mean"][metric], form) for metric, (_, form) in _SHOWN.items()]
    return [str(cell) for cell in (name, *means, statistics["missed"], statistics["undefined"]["dice"])]


def _number(value: float | None, form: str) -> str:
    # Micro-CT has distances of a few thousandths of a millimetre.
    return as_cell(value, "#.2g" if form == _DISTANCE and 0 < (value or 0) < 0.1 else form)
