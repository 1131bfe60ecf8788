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
    return "-" if value is None else format(value, form)


def as_markdown(paragraphs: Iterable[str], tables: Iterable[TextTable]) -> str:
    """Whatever is filled in is escaped, so that a name stays text."""
    blocks = list(map(_escaped, paragraphs))
    for table in tables:
        lines = [f"| {' | '.join(map(_escaped, row))} |" for row in (table.columns, *table.rows)]
        lines.insert(1, "|---" * len(table.columns) + "|")
        blocks += [f"## {_escaped(table.title)}", "\n".join(lines), _escaped(table.note)]
    return "\n\n".join(filter(None, blocks)) + "\n"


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
    for index, heading in enumerate(content.columns):
        table.add_column(Text(heading), justify="right" if index else "left", overflow="fold")
    for row in content.rows:
        table.add_row(*map(Text, row))
    Console().print(table)
