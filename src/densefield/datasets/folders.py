"""Name image files after their cases, and match them between folders."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from densefield.images import SUFFIXES, is_image, split_name, without_extras

_NAMES_SHOWN = 10


def pair_folders(first: Path, second: Path) -> list[tuple[str, Path, Path]]:
    """Match every image of one folder with its namesake in the other, sorted by case name."""
    left, right = by_case_name(images_in(first)), by_case_name(images_in(second))
    problems = []
    for folder, files, other_folder, others in ((first, left, second, right), (second, right, first, left)):
        if alone := [path.name for name, path in files.items() if name not in others]:
            problems.append(f"these files of {folder} have no partner in {other_folder}: {first_few(alone)}")
    if problems:
        advice = "Files are paired by name, less the suffix: add or rename the partners, or move these away."
        raise ValueError("\n".join([*problems, advice]))
    return [(name, left[name], right[name]) for name in sorted(left)]


def by_case_name(files: Iterable[Path]) -> dict[str, Path]:
    """Key files by case name. Outputs are named after cases, so a repeated name is an error."""
    groups = defaultdict(list)
    for path in files:
        groups[split_name(path)[0]].append(path)
    clashes = [f"{name}: {' and '.join(map(str, paths))}" for name, paths in groups.items() if len(paths) > 1]
    if clashes:
        raise ValueError(
            "each case needs its own name, but these occur more than once:\n  "
            + "\n  ".join(clashes)
            + "\nRename the extra files or leave them out."
        )
    return {name: paths[0] for name, paths in groups.items()}


def list_images(folder: Path) -> list[Path]:
    """Return the images directly inside a folder, sorted; none if the folder is missing."""
    # Not is_file(): a broken link should be reported when it is read, not skipped.
    entries = folder.iterdir() if folder.is_dir() else ()
    return without_extras(sorted(path for path in entries if is_image(path) and not path.is_dir()))


def first_few(names: Sequence[str]) -> str:
    """Names for a message, which thousands of them would push off the screen."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def images_in(folder: Path) -> list[Path]:
    """As `list_images`, but finding none is an error."""
    if files := list_images(folder):
        return files
    inner = [path.name for path in sorted(folder.iterdir()) if _holds_images(path)]
    advice = f"Name one of its subfolders, such as {', '.join(inner[:4])}." if inner else "Check the path."
    raise FileNotFoundError(f"{folder} holds no image files ({', '.join(SUFFIXES)}). {advice}")


def _holds_images(path: Path) -> bool:
    try:
        return bool(list_images(path))
    except PermissionError:
        return False


def checked_image(path: Path) -> Path:
    """Refuse a path that is missing or not named like an image."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if not is_image(path):
        raise ValueError(
            f"{path} is not an image file. Give a file ending in {' or '.join(SUFFIXES)} "
            "whose name does not start with a dot."
        )
    return path
