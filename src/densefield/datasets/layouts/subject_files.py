"""The images in one subject's folder, each known by what its name says: FLAIR, T1, lesion."""

import re
from collections.abc import Container, Iterable
from pathlib import Path

from densefield.datasets.folders import image_files, is_results, is_volume, subfolders
from densefield.datasets.roles import is_label_like
from densefield.images.formats.dicom import holds_dicom
from densefield.images.names import DICOM, split_name, suffix_of, without_extras

UNNAMED = "image"
_DEEPEST = 3
# So few numbered pictures in the subject's own folder are its channels, such as c1.tif and c2.tif.
_MOST_NUMBERED_CHANNELS = 4


def images_under(folder: Path, depth: int = 0) -> list[Path]:
    if is_results(folder):
        return []
    files = image_files(folder)
    if holds_dicom(folder):  # a mask may lie among the files of a series
        files = [folder, *(path for path in files if suffix_of(path) not in DICOM)]
    elif (depth or len(files) > _MOST_NUMBERED_CHANNELS) and is_volume(folder):
        files = [folder]
    inner = subfolders(folder) if depth < _DEEPEST else []
    return without_extras([*files, *(path for below in inner for path in images_under(below, depth + 1))])


def plain_role(subject: Path, image: Path) -> str:
    """The path within the folder, less the suffix: 12/pre/T1.nii.gz is `pre/T1`."""
    return "/".join(split_name(part)[0] for part in image.relative_to(subject).parts)


def roles_of(subject: Path, images: Iterable[Path], common: Container[str], faults: list[str]) -> dict[str, Path]:
    """BraTS_001/BraTS_001_flair.nii.gz is `flair`. A role that is `common` keeps every word, as 1/echo_1.nii must."""
    name = split_name(subject.resolve())[0]
    # Its number alone counts too, as in case_7/img_7.nii.
    spellings = "|".join(map(re.escape, [name, *re.findall(r"\d+$", name)]))
    own_name = re.compile(rf"(?<![^\W_])({spellings})(?![^\W_])", re.IGNORECASE)
    roles: dict[str, Path] = {}
    seen: dict[str, Path] = {}
    for path in images:
        role = plain_role(subject, path)
        if role.casefold() not in common:
            role = "/".join(filter(None, (own_name.sub("", part, count=1).strip(" _-.") for part in role.split("/"))))
        if suffix_of(path) == ".seg.nrrd" and not is_label_like(role):
            role = f"{role}.seg".lstrip(".")
        roles[role or UNNAMED] = path
        if (twin := seen.setdefault(role.casefold() or UNNAMED, path)) != path:
            faults.append(f"{twin} and {path} differ only in their suffix or letter case. Move one away.")
    return roles
