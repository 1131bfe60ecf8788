"""Text files that name one case a line."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from densefield.datasets.folders import by_case_name, first_few, images_in
from densefield.images import is_image, split_name

# A quoted first column, or one that ends at a space, tab, comma or semicolon.
_FIRST_COLUMN = re.compile(r'"([^"]+)"|([^\s,;"]+)')


def is_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and not path.is_dir()


def read_names(path: Path) -> list[str]:
    """The case names in the first column, in order and each once. Blank lines and `#` comments are skipped."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    columns = (match[1] or match[2] for line in text.splitlines() if (match := _FIRST_COLUMN.search(line)))
    names = [_case_name(column) for column in columns if not column.startswith("#")]
    if not names:
        raise ValueError(f"{path} names no case. Start each line with the name of one image.")
    return list(dict.fromkeys(names))


def listed_files(names: Sequence[str], folder: Path, *, source: Path) -> list[Path]:
    """The image in `folder` for each of the names that the list `source` gives. Other files play no part."""
    wanted = set(names)
    files = by_case_name(path for path in images_in(folder) if split_name(path)[0] in wanted)
    if missing := [name for name in names if name not in files]:
        raise FileNotFoundError(
            f"{folder} has no file for {len(missing):,} of the {len(names):,} cases in {source}: "
            f"{first_few(missing)}. Add the files, or remove those lines or start them with #."
        )
    return [files[name] for name in names]


def _case_name(column: str) -> str:
    name = PureWindowsPath(column).name  # which splits at either kind of slash
    return split_name(name)[0] if is_image(name) else name
