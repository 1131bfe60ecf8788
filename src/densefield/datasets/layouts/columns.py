"""What each column of a table of cases means."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from densefield.datasets.layouts.cells import file_in, is_scan, names_image
from densefield.datasets.roles import is_brain_mask, is_label_like, is_label_map, label_among
from densefield.datasets.splits import split_named

_NUMBER = "((anon|anonymous|pseudo)?(u?id|name|no|nr|num|number|code|key)|anon|hash|pseudonym)"
# Matched against a heading's letters alone. The strongest comes first.
_CASE = (f"cases?{_NUMBER}?", "name|id", f"(scan|image|sample){_NUMBER}|filename")
_SUBJECT = (f"(subject|patient|participant)s?{_NUMBER}?", f"(subj?|pat|pt|p|specimen|animal|mouse|donor){_NUMBER}?")
_SPLIT = (".*splits?|splitname", "set|subset|partition")
_LABEL = "labels?(map)?(path|file|name)*"
_MASK = "masks?(path|file|name)*"
_PATH = re.compile(r"[^\W\d]\S*[/\\]\w|^[/\\~]\w")


@dataclass(frozen=True)
class Columns:
    """Headings. `doubtful` are those of the `ignored` that seem to hold paths."""

    channels: tuple[str, ...]
    label: str | None
    mask: str | None
    case: str | None
    subject: str | None
    split: str | None
    ignored: tuple[str, ...]
    doubtful: tuple[str, ...]

    def __str__(self) -> str:
        roles = {"label maps": self.label, "brain masks": self.mask, "subjects": self.subject, "splits": self.split}
        parts = [f"{role} from {heading}" for role, heading in roles.items() if heading]
        return "; ".join(parts + [f"not used: {', '.join(self.ignored)}"] * bool(self.ignored))


def is_known_heading(heading: str) -> bool:
    patterns = (*_CASE, *_SUBJECT, *_SPLIT, _LABEL, _MASK, "(image|seg|gt|channel)s?(path|file)*")
    return _first([heading.casefold()], patterns) is not None


def find_columns(cells: Mapping[str, Sequence[str]], label_file: str | None, table: Path) -> Columns:
    """`cells` are the filled ones under each heading."""
    files = [heading for heading, column in cells.items() if _holds_files(heading, column, table.parent)]
    if (names := _first(files, _CASE)) and len([heading for heading in files if not is_label_like(heading)]) > 1:
        # Beside a column of paths, one of bare file names only names the cases.
        files = [heading for heading in files if heading != names or file_in(cells[names][0], table.parent).exists()]
    if not files:
        raise ValueError(
            f"{table} has no column of image files. Give each case's path, relative to the table's folder."
        )
    others = [heading for heading, column in cells.items() if column and heading not in files]
    label, mask = _label_and_mask(files, label_file, table)
    roles = (_first(others, _CASE), _first(others, _SUBJECT), _split(others, cells, table))
    ignored = tuple(heading for heading in others if heading not in roles)
    doubtful = tuple(name for name in ignored if _most_are(_PATH.search, cells[name]))
    return Columns(tuple(name for name in files if name not in (label, mask)), label, mask, *roles, ignored, doubtful)


def _first(headings: Sequence[str], patterns: Sequence[str]) -> str | None:
    matches = (name for pattern in patterns for name in headings if re.fullmatch(pattern, re.sub(r"[\W_]", "", name)))
    return next(matches, None)


def _most_are(test: Callable[[str], object], column: Sequence[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in column) > len(column)


def _holds_files(heading: str, column: Sequence[str], folder: Path) -> bool:
    if any(names_image(cell, folder) for cell in column):
        return True
    # A case's or a subject's name is often that of its folder too.
    is_name = _first([heading], (*_CASE, *_SUBJECT))
    return bool(column) and not is_name and all(is_scan(file_in(cell, folder)) for cell in column)


def _label_and_mask(files: Sequence[str], label_file: str | None, table: Path) -> tuple[str | None, str | None]:
    """A column headed mask is the brain mask beside another label map, and otherwise the label map."""
    plain = _first(files, [_MASK])
    label = label_among(files if label_file else [name for name in files if name != plain], label_file, table)
    rivals = [name for name in files if is_label_map(name) and name != plain]
    label = label or _first(rivals, [_LABEL]) or (None if rivals else plain)
    masks = [name for name in (*filter(is_brain_mask, files), plain) if name != label]
    return label, masks[0] if masks else None


def _split(headings: Sequence[str], cells: Mapping[str, Sequence[str]], table: Path) -> str | None:
    """Whatever its heading, a column that says train and test must not be passed over."""
    found = [name for name in headings if _most_are(split_named, cells[name])]
    if len(found) > 1 and not _first(found, ["split"]):
        raise ValueError(f"{table} has splits in the columns {' and '.join(found)}. Head the one to use with split.")
    return _first(found, ["split"]) or next(iter(found), None) or _first(headings, _SPLIT)
