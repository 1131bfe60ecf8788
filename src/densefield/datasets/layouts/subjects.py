"""A folder for each subject, whose files are named for what they hold: FLAIR, T1, lesion."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import first_few, image_files, is_volume, subfolders
from densefield.datasets.layouts.description import Description
from densefield.datasets.pairing import LABEL_WORDS, words_of
from densefield.images import split_name
from densefield.images.formats.dicom import holds_dicom
from densefield.images.names import DICOM, PHOTOS, suffix_of, without_extras

_LABEL_WORDS = (*LABEL_WORDS, "lesion", "lesions", "tumor", "tumour", "wmh", "dseg", "msk", "roi", "ot")
_BRAIN_MASKS = (["brainmask"], ["brain", "mask"])
_DEEPEST = 3
_UNNAMED = "image"

Roles = dict[str, Path]
"""A subject's images, by what their names say once the subject's own name is taken out."""


def holds_subjects(folder: Path, *, beside_images: bool) -> bool:
    """Folders that are one scan each, and nothing more, are the images of a plain folder."""
    inner = [found for path in subfolders(folder) if (found := images_under(path)) and found != [path]]
    own = image_files(folder)
    if beside_images or not own:
        return bool(inner)
    return all(suffix_of(path) in PHOTOS for path in own) and len(inner) > max(2, len(own))


def open_subjects(folder: Path, description: Description, label_file: str | None) -> Dataset:
    faults: list[str] = []
    subjects = {split_name(path)[0]: (path, roles_of(path, images_under(path), faults)) for path in subfolders(folder)}
    spellings = Counter(role for _, roles in subjects.values() for role in roles)
    names = {role.casefold(): role for role, _ in reversed(spellings.most_common())}
    files = {name: {role.casefold(): path for role, path in roles.items()} for name, (_, roles) in subjects.items()}
    counts = Counter(role for roles in files.values() for role in roles)
    label = _label_role(counts, label_file, folder)
    mask = next((role for role in sorted(counts) if is_brain_mask(role) and role != label), None)

    # A folder of results or documents is no subject, and a stray file in one subject's folder is no channel.
    labelled = [roles for roles in files.values() if label in roles] or [roles for roles in files.values() if roles]
    usual = {role for role in counts if 2 * sum(role in roles for roles in labelled) >= len(labelled)} or set(counts)
    channels = sorted(counts.keys() - {label, mask})
    spare = [role for role in channels if role not in usual or _is_label_like(role)]
    known = {label, *channels} - set(spare)
    cases = []
    for name, roles in files.items():
        if known & roles.keys():
            expected = {role: subjects[name][0] / names[role] for role in counts} | roles
            images = tuple(expected[role] for role in channels)
            cases.append(Case(name, images, roles.get(label or ""), expected[mask] if mask and mask in usual else None))
    home = f"each subject's folder, as {names[label]}" if label else _no_label_home(names[role] for role in channels)
    return replace(
        description.dataset(cases, [], "named", faults, home),
        channel_names=tuple(names[role] for role in channels),
        spare_channels=tuple(names[role] for role in spare),
    )


def roles_of(subject: Path, images: Iterable[Path], faults: list[str]) -> Roles:
    """BraTS_001/BraTS_001_flair.nii.gz is `flair`, and 12/pre/T1.nii.gz is `pre/T1`."""
    own_name = re.compile(rf"(?<![^\W_]){re.escape(split_name(subject.resolve())[0])}(?![^\W_])", re.IGNORECASE)
    roles: Roles = {}
    for path in images:
        parts = (split_name(part)[0] for part in path.relative_to(subject).parts)
        role = "/".join(filter(None, (own_name.sub("", part, count=1).strip(" _-.") for part in parts)))
        role = f"{role}.seg".lstrip(".") if suffix_of(path) == ".seg.nrrd" and not _is_label_like(role) else role
        if twin := next(
            (other for name, other in roles.items() if name.casefold() == (role or _UNNAMED).casefold()), None
        ):
            faults.append(f"{twin} and {path} differ only in their suffix or letter case. Move one away.")
        roles[role or _UNNAMED] = path
    return roles


def is_brain_mask(role: str) -> bool:
    return any(words_of(role)[-len(words) :] == words for words in _BRAIN_MASKS)


def images_under(folder: Path, depth: int = 0) -> list[Path]:
    files = image_files(folder)
    if is_volume(folder) and (depth or len(files) > 4 or holds_dicom(folder)):  # not c1.tif and c2.tif
        # A mask may lie among the files of a series.
        files = [folder, *(path for path in files if holds_dicom(folder) and suffix_of(path) not in DICOM)]
    inner = subfolders(folder) if depth < _DEEPEST else []
    return without_extras([*files, *(path for below in inner for path in images_under(below, depth + 1))])


def _is_label_like(role: str) -> bool:
    return not set(words_of(role)).isdisjoint(_LABEL_WORDS)


def _label_role(counts: Mapping[str, int], label_file: str | None, folder: Path) -> str | None:
    if label_file:
        named = "/".join(split_name(part)[0] for part in re.split(r"[/\\]", label_file)).strip(" *_-.").casefold()
        found = [role for role in counts if role in (named, f"{named}.seg")]
        found = found or [role for role in counts if role.endswith(f"/{named}")]
        if len(found) != 1:
            raise ValueError(
                f"--label-file is {label_file}, but the subjects in {folder} hold {first_few(sorted(counts))}. "
                "Name one of those."
            )
        return found[0]
    likely = [role for role in counts if _is_label_like(role) and not is_brain_mask(role)]
    return likely[0] if len(likely) == 1 else None


def _no_label_home(roles: Iterable[str]) -> str:
    return f"each subject's folder: name one of its files ({first_few(list(roles))}) with --label-file"
