"""List the images in a folder, each under the name of its case."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from densefield.images.formats.dicom import holds_dicom, is_dicom
from densefield.images.formats.stacks import holds_slices
from densefield.images.guards import MOST_NAMED, check_exists
from densefield.images.names import FORMATS, ZARR, is_hidden, is_image, split_name, suffix_of, without_extras

_OTHER_FORMATS = (
    ".bmp",
    ".gif",
    ".webp",
    ".pgm",
    ".ppm",
    ".mgz",
    ".mgh",
    ".mnc",
    ".czi",
    ".nd2",
    ".lif",
    ".svs",
    ".vtk",
)
_PICKLES = (".pt", ".pth", ".pkl")
_RESULT_FILES = ("checkpoint.safetensors", "weights.safetensors", "contact-sheet.png", "search.json")


def entries(folder: Path) -> list[Path]:
    """What a folder visibly holds, sorted; nothing if it is missing."""
    return sorted(path for path in folder.iterdir() if not is_hidden(path)) if folder.is_dir() else []


def subfolders(folder: Path) -> list[Path]:
    """Those that can be opened."""
    return [path for path in entries(folder) if path.is_dir() and not is_image(path) and not _is_closed(path)]


def closed_folders(folder: Path) -> list[Path]:
    """Broken links and folders that may not be read, either of which could hold a case."""
    return [path for path in entries(folder) if not is_image(path) and _is_closed(path) and path.name != "lost+found"]


def _is_closed(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not os.access(path, os.R_OK | os.X_OK))


def subfolder(folder: Path, *names: str) -> Path | None:
    """The one that has one of these names, in any letter case."""
    found = [path for path in subfolders(folder) if path.name.lower() in [name.lower() for name in names]]
    if len(found) > 1:
        raise ValueError(
            f"{folder} has both {found[0].name}/ and {found[1].name}/, and either could be meant. "
            "Rename the one that should not be used."
        )
    return found[0] if found else None


def image_files(folder: Path) -> list[Path]:
    # Not is_file(): a broken link should be reported when it is read, not skipped.
    named = [path for path in entries(folder) if is_image(path)]
    return without_extras([path for path in named if suffix_of(path) in ZARR or not path.is_dir()])


def is_other_format(path: Path) -> bool:
    """An image that cannot be read, and so must not be passed over in silence."""
    return path.suffix.lower() in _OTHER_FORMATS


def is_results(folder: Path) -> bool:
    """Whether `train`, `check` or `tune` wrote this folder, whose pictures are no scans."""
    return any((folder / name).exists() for name in _RESULT_FILES)


def is_volume(folder: Path) -> bool:
    """Whether the files in a folder can be the slices of one scan."""
    return holds_dicom(folder) or holds_slices(folder)


def list_images(folder: Path) -> list[Path]:
    """A folder's image files and DICOM series, or else its folders of slices.

    Beside files, a subfolder of pictures is more often thumbnails or earlier results than a scan.
    """
    files = image_files(folder)
    inner = [path for path in subfolders(folder) if (holds_dicom(path) if files else is_volume(path))]
    return sorted([*files, *inner]) or [path for path in entries(folder) if path.is_file() and is_dicom(path)]


def images_in(folder: Path) -> list[Path]:
    """As `list_images`, but finding none is an error."""
    if files := list_images(folder):
        return files
    inner = [path.name for path in subfolders(folder) if image_files(path)]
    advice = f"Name one of its subfolders, such as {', '.join(inner[:4])}." if inner else "Check the path."
    if any(path.suffix.lower() in _PICKLES for path in entries(folder)):
        advice = "Pickled tensors are never opened: save each with numpy.save."
    raise FileNotFoundError(f"{folder} holds no image files ({FORMATS}). {advice}")


def predictions_in(folder: Path) -> dict[str, Path]:
    """By case name. Each may lie alone in a folder that is named after its case, as MONAI saves them."""
    if files := list_images(folder):
        return by_case_name(files)
    alone = {path.name: _lone_image(path) for path in subfolders(folder)}
    if alone and all(alone.values()):
        return {name: file for name, file in alone.items() if file}
    return by_case_name(images_in(folder))


def _lone_image(folder: Path, depth: int = 3) -> Path | None:
    """The only one in it, if it is named after the folder that it lies in."""
    match image_files(folder), subfolders(folder):
        case [file], [] if re.match(rf"{re.escape(folder.name)}[\W_]", file.name):
            return file
        case [], [inner] if depth > 1:
            return _lone_image(inner, depth - 1)
    return None


def name_clashes(named: Iterable[tuple[str, object]]) -> list[str]:
    """Outputs are named after cases, so a name cannot stand for two of them."""
    groups = defaultdict(list)
    for name, source in named:
        groups[name].append(str(source))
    return [
        f"each case needs its own name, but {name} occurs more than once: {' and '.join(sources)}. "
        "Rename the extra ones or leave them out."
        for name, sources in groups.items()
        if len(sources) > 1
    ]


def by_case_name(files: Iterable[Path], faults: list[str] | None = None) -> dict[str, Path]:
    """Key files by case name. A repeated name is added to `faults` or, without those, is an error."""
    named = [(split_name(path)[0], path) for path in files]
    if faults is None:
        raise_faults(name_clashes(named))
    else:
        faults += name_clashes(named)
    return dict(named)


def raise_faults(faults: Sequence[str]) -> None:
    if faults:
        rest = len(faults) - MOST_NAMED
        raise ValueError("\n".join([*faults[:MOST_NAMED], *[f"There are {rest:,} more faults."] * (rest > 0)]))


def checked_image(path: Path) -> Path:
    """Refuse a path that is missing, or is neither named like an image nor DICOM."""
    check_exists(path)
    if not (is_image(path) or is_dicom(path)):
        raise ValueError(f"{path} is not an image file. Give one in {FORMATS} whose name does not start with a dot.")
    return path
