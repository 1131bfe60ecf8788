"""List the images and the subfolders of a folder, and name each image's case."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from densefield.images.formats.dicom import holds_dicom, is_dicom
from densefield.images.formats.stacks import holds_slices
from densefield.images.guards import MOST_NAMED, check_exists
from densefield.images.names import (
    FORMATS,
    LEDGER_FILE,
    ZARR,
    is_hidden,
    is_image,
    split_name,
    suffix_of,
    without_extras,
)

_OTHER_FORMATS = (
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
    """Return the files and folders that are not hidden, sorted. A missing folder has none."""
    if not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if not is_hidden(path))


def subfolders(folder: Path) -> list[Path]:
    """Return the subfolders that can be opened. A Zarr store is an image, and not a subfolder."""
    return [path for path in entries(folder) if path.is_dir() and not is_image(path) and not _is_unreadable(path)]


def unreadable_folders(folder: Path) -> list[Path]:
    """Return the broken links and the folders that may not be read, either of which could hold a case."""
    return [
        path for path in entries(folder) if not is_image(path) and _is_unreadable(path) and path.name != "lost+found"
    ]


def _is_unreadable(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not os.access(path, os.R_OK | os.X_OK))


def subfolder(folder: Path, *names: str) -> Path | None:
    """Return the subfolder that has one of these names, in any letter case. Two such subfolders are an error."""
    lower_names = [name.lower() for name in names]
    matches = [path for path in subfolders(folder) if path.name.lower() in lower_names]
    if not matches:
        return None
    if len(matches) > 1:
        raise ValueError(
            f"{folder} has both {matches[0].name}/ and {matches[1].name}/, and either could be meant. "
            "Rename the one that should not be used."
        )
    return matches[0]


def image_files(folder: Path) -> list[Path]:
    """Return the files and the Zarr stores that are named like images."""
    images = [path for path in entries(folder) if is_image(path)]
    # Not is_file(): a broken link should be reported when it is read, not skipped.
    return without_extras([path for path in images if suffix_of(path) in ZARR or not path.is_dir()])


def is_other_format(path: Path) -> bool:
    """Whether this is an image in a format that is not read, and so must not be passed over in silence."""
    return path.suffix.lower() in _OTHER_FORMATS


def is_results(folder: Path) -> bool:
    """Whether `train`, `check` or `tune` wrote this folder, so that its pictures are not scans."""
    return any((folder / name).exists() for name in _RESULT_FILES)


def holds_predictions(folder: Path) -> bool:
    """Whether a command of densefield has written to this folder, so that its label maps are not the true ones."""
    return (folder / LEDGER_FILE).exists()


def is_volume(folder: Path) -> bool:
    """Whether the files in a folder can be the slices of one scan."""
    return holds_dicom(folder) or holds_slices(folder)


def list_images(folder: Path) -> list[Path]:
    """Return a folder's image files and DICOM series or, if it has no image files, its folders of slices.

    Beside files, a subfolder of pictures is more often thumbnails or earlier results than a scan.
    """
    files = image_files(folder)
    if files:
        series = [path for path in subfolders(folder) if holds_dicom(path)]
        return sorted(files + series)
    volumes = [path for path in subfolders(folder) if is_volume(path)]
    if volumes:
        return volumes
    # DICOM files often have no suffix.
    return [path for path in entries(folder) if is_dicom(path)]


def images_in(folder: Path) -> list[Path]:
    """Return what `list_images` does, but raise an error if that is nothing."""
    images = list_images(folder)
    if images:
        return images
    image_folders = [path.name for path in subfolders(folder) if image_files(path)]
    if any(path.suffix.lower() in _PICKLES for path in entries(folder)):
        advice = "Pickled tensors are never opened: save each with numpy.save."
    elif image_folders:
        advice = f"Name one of its subfolders, such as {', '.join(image_folders[:4])}."
    else:
        advice = "Check the path."
    raise FileNotFoundError(f"{folder} holds no image files ({FORMATS}). {advice}")


def predictions_in(folder: Path) -> dict[str, Path]:
    """Return a folder's predictions by case name. Each may lie alone in its case's folder, as MONAI saves them."""
    files = list_images(folder)
    if files:
        return by_case_name(files)
    lone_images = {path.name: _lone_image(path) for path in subfolders(folder)}
    if lone_images and all(lone_images.values()):
        return {name: image for name, image in lone_images.items() if image}
    return by_case_name(images_in(folder))


def _lone_image(folder: Path, depth: int = 3) -> Path | None:
    """Return the only image in or below a folder, if its name starts with that of the folder that it lies in."""
    files = image_files(folder)
    inner_folders = subfolders(folder)
    if len(files) == 1 and not inner_folders and re.match(rf"{re.escape(folder.name)}[\W_]", files[0].name):
        return files[0]
    if len(inner_folders) == 1 and not files and depth > 1:
        return _lone_image(inner_folders[0], depth - 1)
    return None


def name_clashes(named: Iterable[tuple[str, object]]) -> list[str]:
    """Return a message for each name that several `(name, source)` pairs have. Outputs are named after cases."""
    sources_by_name = defaultdict(list)
    for name, source in named:
        sources_by_name[name].append(str(source))
    return [
        f"each case needs its own name, but {name} occurs more than once: {' and '.join(sources)}. "
        "Rename the extra ones or leave them out."
        for name, sources in sources_by_name.items()
        if len(sources) > 1
    ]


def by_case_name(files: Iterable[Path], faults: list[str] | None = None) -> dict[str, Path]:
    """Key files by case name. A repeated name is reported in `faults` or, without that list, is an error."""
    named = [(split_name(path)[0], path) for path in files]
    clashes = name_clashes(named)
    if faults is None:
        raise_faults(clashes)
    else:
        faults.extend(clashes)
    return dict(named)


def raise_faults(faults: Sequence[str]) -> None:
    """Raise one error that lists the first few faults, if there are any."""
    if not faults:
        return
    lines = list(faults[:MOST_NAMED])
    if len(faults) > MOST_NAMED:
        lines.append(f"There are {len(faults) - MOST_NAMED:,} more faults.")
    raise ValueError("\n".join(lines))


def checked_image(path: Path) -> Path:
    """Refuse a path that is missing, or is neither named like an image nor DICOM."""
    check_exists(path)
    if not (is_image(path) or is_dicom(path)):
        raise ValueError(f"{path} is not an image file. Give one in {FORMATS} whose name does not start with a dot.")
    return path


def read_text(path: Path) -> str:
    """Read a list or a table of cases. It may start with the byte order mark that Windows programs write."""
    check_exists(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
