"""Tables whose cells are already worded, for a page, a terminal or Markdown."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

METRIC_NAMES = {
    "dice": "Dice",
    "iou": "IoU",
    "h95": "H95",
    "avd": "AVD",
    "recall": "recall",
    "lesion_recall": "lesion recall",
    "lesion_precision": "lesion precision",
    "lesion_f1": "lesion F1",
}
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$]|(?<=:)/|^[-+#=]")


@dataclass(frozen=True)
class TextTable:
    """The first column names the row. `note` explains the table's marks and units."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def as_cell(value: float | None, form: str) -> str:
    if value is None:
        return "-"
    return format(value, form)


def as_markdown(paragraphs: Iterable[str], tables: Iterable[TextTable]) -> str:
    """Whatever is filled in is escaped, so that a name stays text."""
    blocks = list(map(_escaped, paragraphs))
    for table in tables:
        lines = [_markdown_row(table.columns), "|---" * len(table.columns) + "|"]
        lines += [_markdown_row(row) for row in table.rows]
        blocks += [f"## {_escaped(table.title)}", "\n".join(lines), _escaped(table.note)]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _markdown_row(cells: Sequence[str]) -> str:
    joined = " | ".join(_escaped(cell) for cell in cells)
    return f"| {joined} |"


def _escaped(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^\\([-+])(?=\d)", r"\1", escaped)  # a sign before a digit starts no list


def print_table(content: TextTable) -> None:
    table = Table(
        title=Text(content.title),
        caption=Text(content.note),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        collapse_padding=True,
    )
    name_heading, *number_headings = content.columns
    table.add_column(Text(name_heading), overflow="fold")
    for heading in number_headings:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for row in content.rows:
        table.add_row(*map(Text, row))
    Console().print(table)
