"""A folder for each subject, perhaps inside a folder for each split."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.folders import (
    closed_folders,
    entries,
    image_files,
    is_other_format,
    name_clashes,
    subfolders,
)
from densefield.datasets.layouts.dataset_json import DatasetJson
from densefield.datasets.layouts.subject_files import images_under, plain_role, roles_of
from densefield.datasets.roles import is_brain_mask, is_label_like, is_label_map, label_among
from densefield.datasets.splits import split_named
from densefield.images.guards import first_few
from densefield.images.names import PHOTOS, split_name, suffix_of

# Above the structures of whole-body CT, which come as a file each. Rarer names are left as unused files.
_MOST_ROLES = 256


def holds_subjects(folder: Path, *, beside_images: bool) -> bool:
    """Folders that are one scan each, and nothing more, are the images of a plain folder."""
    own = [] if beside_images else image_files(folder)
    if not all(suffix_of(path) in PHOTOS for path in own):
        return False
    subjects = (path for path in _subject_folders(folder) if images_under(path) not in ([], [path]))
    return any(islice(subjects, max(2, len(own)) if own else 0, None))


def open_subjects(folder: Path, description: DatasetJson, label_file: str | None) -> Dataset:
    faults: list[str] = []
    splits = _subject_folders(folder)
    files, spellings = _files_by_role(list(splits), faults)
    faults += name_clashes((split_name(subject)[0], subject) for subject in files)
    label = label_among(spellings if label_file else _usual_labels(files), label_file, folder)
    mask = next((role for role in sorted(spellings) if is_brain_mask(role) and role != label), None)
    usual = _usual_channels(spellings, label, files, folder)
    subjects = {subject: roles for subject, roles in files.items() if not roles.keys().isdisjoint([label, *usual])}
    strangers = [path for path in splits if path not in subjects and (path in files or _lacks_its_scans(path))]
    for closed, split in _closed_subjects(folder).items():
        subjects[closed], splits[closed] = {}, split
    channels = sorted({role for roles in subjects.values() for role in roles if role in spellings} - {label, mask})

    def case(subject: Path) -> Case:
        roles = subjects[subject]
        images = tuple(roles.get(role, subject / spellings[role]) for role in channels)
        labels, brain = roles.get(label or ""), roles.get(mask or "")
        return Case(split_name(subject)[0], images, labels, brain, is_validation=splits[subject] == "validation")

    training = [case(subject) for subject in subjects if splits[subject] != "test"]
    tests = [case(subject) for subject in subjects if splits[subject] == "test"]
    names = tuple(spellings[role] for role in channels)
    home = f", as {spellings[label]}" if label else f": name one of its files ({first_few(names)}) with --label-file"
    doubt = f"These folders hold none of the channels, and are left out: {first_few(list(map(str, strangers)))}."
    sources = {"label maps": label, "brain masks": mask}
    return replace(
        description.dataset(training, tests, "named", faults, f"each subject's folder{home}"),
        channel_names=names,
        spare_channels=tuple(spellings[role] for role in channels if role not in usual),
        doubts=(doubt,) if strangers else (),
        set_aside=tuple(path for subject in strangers for path in files.get(subject, {}).values()),
        reading="; ".join(f"{what} from {spellings[role]}" for what, role in sources.items() if role),
    )


def _lacks_its_scans(folder: Path) -> bool:
    """Unlike a folder of documents or results."""
    return not entries(folder) or any(map(is_other_format, entries(folder)))


def _split_of(folder: Path) -> Split | None:
    """With images of its own, a folder named test is a subject."""
    split = split_named(folder.name)
    return split if split and not image_files(folder) else None


def _subject_folders(folder: Path) -> dict[Path, Split]:
    subjects: dict[Path, Split] = {}
    for path in subfolders(folder):
        subjects |= dict.fromkeys(subfolders(path), split) if (split := _split_of(path)) else {path: "train"}
    return subjects


def _closed_subjects(folder: Path) -> dict[Path, Split]:
    closed: dict[Path, Split] = dict.fromkeys(closed_folders(folder), "train")
    for path in subfolders(folder):
        if split := _split_of(path):
            closed |= dict.fromkeys(closed_folders(path), split)
    return closed


def _files_by_role(subjects: Sequence[Path], faults: list[str]) -> tuple[dict[Path, dict[str, Path]], dict[str, str]]:
    """Each subject's files by their role in lower case, and the commonest spelling of each role."""
    images = {subject: found for subject in subjects if (found := images_under(subject))}
    plain = Counter(
        role for subject, found in images.items() for role in {plain_role(subject, path).casefold() for path in found}
    )
    common = {role for role, count in plain.items() if count > 1}
    files = {subject: roles_of(subject, found, common, faults) for subject, found in images.items()}
    commonest = Counter(role for roles in files.values() for role in roles).most_common(_MOST_ROLES)
    spellings = {role.casefold(): role for role, _ in reversed(commonest)}
    return {
        subject: {role.casefold(): path for role, path in roles.items()} for subject, roles in files.items()
    }, spellings


def _usual_labels(files: Mapping[Path, Mapping[str, Path]]) -> list[str]:
    """One subject's draft of a label map does not make it unclear which is meant."""
    counts = Counter(role for roles in files.values() for role in roles if is_label_map(role))
    return [role for role, count in counts.items() if 2 * count >= max(counts.values())]


def _usual_channels(
    roles: Iterable[str], label: str | None, files: Mapping[Path, Mapping[str, Path]], folder: Path
) -> list[str]:
    """A stray file in a few subjects' folders is no channel, and nor is a second label map."""
    subjects = [own for own in files.values() if label in own] or list(files.values())
    counts = {role: sum(role in own for own in subjects) for role in roles if role != label and not is_label_like(role)}
    usual = [role for role, count in counts.items() if 2 * count >= len(subjects)]
    if counts and (not usual or max(counts.values()) < min(2, len(subjects))):
        raise ValueError(
            f"{folder} is not laid out as a data set: its subfolders would be subjects, but their images have no name "
            f"in common ({first_few(sorted(counts))}). Give the folder that directly holds the subjects or the images, "
            "or list the cases in a CSV."
        )
    return usual
