"""Text files that name one case a line."""

import re
from pathlib import Path, PureWindowsPath

from densefield.images.guards import check_exists
from densefield.images.names import split_name

# A quoted first column, or one that ends at a space, tab, comma or semicolon.
_FIRST_COLUMN = re.compile(r'"([^"]+)"|([^\s,;"]+)')


def is_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and not path.is_dir()


def read_text(path: Path) -> str:
    check_exists(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def read_names(path: Path) -> list[str]:
    """The case names in the first column, in order and each once. Blank lines and `#` comments are skipped."""
    columns = (match[1] or match[2] for line in read_text(path).splitlines() if (match := _FIRST_COLUMN.search(line)))
    names = [_case_name(column) for column in columns if not column.startswith("#")]
    if not names:
        raise ValueError(f"{path} names no case. Start each line with the name of one image.")
    return list(dict.fromkeys(names))


def _case_name(column: str) -> str:
    return split_name(PureWindowsPath(column).name)[0]  # which splits at either kind of slash
