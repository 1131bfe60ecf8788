"""A folder for each subject, perhaps inside a folder for each split.

Each image in a subject's folder has a role, which its name gives: FLAIR, T1, lesion. One role is the label map, one may
be the brain mask, and the others are channels.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.contents import are_label_maps, are_structures
from densefield.datasets.dataset_json import read_description
from densefield.datasets.folders import (
    entries,
    image_files,
    is_other_format,
    is_results,
    is_volume,
    name_clashes,
    subfolders,
    unreadable_folders,
)
from densefield.datasets.layouts.base import DatasetSource, Layout
from densefield.datasets.roles import (
    case_words,
    choose_labels,
    is_brain_mask,
    is_label_like,
    is_label_map,
    may_be_structures,
    structure_name,
    structure_names,
)
from densefield.datasets.splits import split_named
from densefield.images.formats.dicom import holds_dicom, is_segmentation
from densefield.images.guards import first_few
from densefield.images.mask_files import MaskFile
from densefield.images.names import DICOM, PHOTOS, split_name, suffix_of, without_extras

# The role of an image that bears only its subject's name.
_DEFAULT_ROLE = "image"
_DEEPEST = 3
# This few numbered pictures in the subject's own folder are its channels, such as c1.tif and c2.tif, and not slices.
_MOST_NUMBERED_CHANNELS = 4
# More than the structures of whole-body CT, which come as a file each. Rarer names are left as unused files.
_MOST_ROLES = 256

# The images of each subject's folder, by their role in lower case.
_SubjectImages = Mapping[Path, Mapping[str, Path]]


@dataclass(frozen=True)
class _Roles:
    """What the roles of a data set are used for. Each is in lower case, and `spellings` gives it as files spell it.

    Several `labels` are a mask for each structure.
    """

    labels: list[str]
    mask: str | None
    usual_channels: list[str]
    spellings: Mapping[str, str]

    @cached_property
    def structures(self) -> list[str]:
        if len(self.labels) < 2:
            return []
        return structure_names([self.spellings[role] for role in self.labels])


def _matches(source: DatasetSource) -> bool:
    # Beside scans, subfolders are not subjects. Pictures may be figures, if the subjects outnumber them.
    subjects_needed = 1
    if not source.label_file and source.loose_images:
        if not all(suffix_of(path) in PHOTOS for path in source.loose_images):
            return False
        subjects_needed = max(2, len(source.loose_images)) + 1

    subject_count = 0
    for folder in _subject_splits(source.path):
        images = images_under(folder)
        # A folder that is one scan, and nothing more, is an image of a plain folder.
        if images and images != [folder]:
            subject_count += 1
        if subject_count == subjects_needed:
            return True
    return False


def _open(source: DatasetSource) -> Dataset:
    root = source.path
    description = read_description(root)
    faults: list[str] = []
    splits = _subject_splits(root)
    images, spellings = _find_images(splits, faults)
    faults += name_clashes((split_name(folder)[0], folder) for folder in images)
    roles = _assign_roles(images, spellings, source)

    subjects = {}
    skipped_folders = []
    for folder in splits:
        files = images.get(folder, {})
        if any(role in files for role in (*roles.labels, *roles.usual_channels)):
            subjects[folder] = files
        elif files or _may_lack_its_scans(folder):
            skipped_folders.append(folder)
    # An unreadable folder stays a case, so that reading it reports the fault.
    for folder, split in _unreadable_subject_splits(root).items():
        subjects[folder] = {}
        splits[folder] = split
    channels = _channel_roles(subjects, roles)

    cases = []
    test_cases = []
    for folder, files in subjects.items():
        case = _build_case(folder, files, splits[folder], channels, roles)
        if splits[folder] == "test":
            test_cases.append(case)
        else:
            cases.append(case)

    channel_names = tuple(spellings[role] for role in channels)
    label_names = description.label_names
    if roles.structures:
        label_names = dict(enumerate(["background", *roles.structures]))
    structure = ""
    if source.label_file and len(roles.labels) == 1:
        structure = structure_name(spellings[roles.labels[0]])
    skipped_files: list[Path] = []
    for folder in skipped_folders:
        skipped_files += images.get(folder, {}).values()
    return Dataset(
        cases=tuple(cases),
        test_cases=tuple(test_cases),
        channel_names=channel_names,
        channel_files="named",
        spare_channels=tuple(spellings[role] for role in channels if role not in roles.usual_channels),
        label_names=label_names,
        ignore_label=description.ignore_label,
        regions=description.regions,
        structure=structure,
        faults=tuple(faults),
        doubts=_skipped_folder_doubts(skipped_folders),
        set_aside=tuple(skipped_files),
        folder=root,
        label_home=_describe_label_home(roles, channel_names),
        reading=_describe_roles(roles),
    )


SUBJECTS = Layout("a folder with a folder for each subject", _matches, _open)


# The images of one subject


def images_under(folder: Path, depth: int = 0) -> list[Path]:
    """Return the images in a subject's folder and below it. A DICOM series or a stack of slices is one image."""
    if is_results(folder):
        return []
    images = image_files(folder)
    may_be_stack = depth > 0 or len(images) > _MOST_NUMBERED_CHANNELS
    if holds_dicom(folder):
        # A mask may lie among the files of a series.
        other_images = [path for path in images if suffix_of(path) not in DICOM or is_segmentation(path)]
        images = [folder, *other_images]
    elif may_be_stack and is_volume(folder):
        images = [folder]
    if depth < _DEEPEST:
        for inner_folder in subfolders(folder):
            images += images_under(inner_folder, depth + 1)
    return without_extras(images)


def images_by_role(
    subject: Path, images: Iterable[Path], common_roles: Container[str], faults: list[str]
) -> dict[str, Path]:
    """Key a subject's images by their role, which is their path less the subject's name and the suffix.

    BraTS_001/BraTS_001_flair.nii.gz is `flair`. One of the `common_roles` keeps every word, as 1/echo_1.nii must.
    Two images of one role are reported in `faults`.
    """
    subject_name = _subject_name_pattern(subject)
    by_role: dict[str, Path] = {}
    first_by_role: dict[str, Path] = {}
    for path in images:
        role = _full_role(subject, path)
        if role.casefold() not in common_roles:
            parts = [subject_name.sub("", part, count=1).strip(" _-.") for part in role.split("/")]
            role = "/".join(part for part in parts if part)
        if not is_label_like(role) and (suffix_of(path) == ".seg.nrrd" or is_segmentation(path)):
            role = f"{role}.seg".lstrip(".")
        role = role or _DEFAULT_ROLE
        by_role[role] = path
        first_path = first_by_role.setdefault(role.casefold(), path)
        if first_path != path:
            faults.append(f"{first_path} and {path} differ only in their suffix or letter case. Move one away.")
    return by_role


def _full_role(subject: Path, image: Path) -> str:
    """Return an image's path within its subject's folder, less the suffix: 12/pre/T1.nii.gz is `pre/T1`."""
    return "/".join(split_name(part)[0] for part in image.relative_to(subject).parts)


def _subject_name_pattern(subject: Path) -> re.Pattern[str]:
    """Match the subject's name as a whole word. Its number alone counts too, as in case_7/img_7.nii."""
    name = split_name(subject.resolve())[0]
    spellings = [name, *re.findall(r"\d+$", name)]
    alternatives = "|".join(re.escape(spelling) for spelling in spellings)
    return re.compile(rf"(?<![^\W_])({alternatives})(?![^\W_])", re.IGNORECASE)


# The subjects' folders


def _subject_splits(root: Path) -> dict[Path, Split]:
    """Map each folder that may be a subject to its split."""
    splits: dict[Path, Split] = {}
    for folder in subfolders(root):
        split = _split_of(folder)
        if split:
            splits |= dict.fromkeys(subfolders(folder), split)
        else:
            splits[folder] = "train"
    return splits


def _unreadable_subject_splits(root: Path) -> dict[Path, Split]:
    splits: dict[Path, Split] = dict.fromkeys(unreadable_folders(root), "train")
    for folder in subfolders(root):
        split = _split_of(folder)
        if split:
            splits |= dict.fromkeys(unreadable_folders(folder), split)
    return splits


def _split_of(folder: Path) -> Split | None:
    """Return the split that a folder stands for. With images of its own, a folder named test is a subject."""
    split = split_named(folder.name)
    if split is None or image_files(folder):
        return None
    return split


def _may_lack_its_scans(folder: Path) -> bool:
    """Whether a folder with no images is empty or holds an unread format, unlike one of documents or results."""
    paths = entries(folder)
    return not paths or any(is_other_format(path) for path in paths)


# The roles that the subjects have in common


def _find_images(folders: Iterable[Path], faults: list[str]) -> tuple[_SubjectImages, dict[str, str]]:
    """Return the images of each folder that has any, and the commonest spelling of each lower-case role."""
    paths_by_folder = {}
    full_role_counts: Counter[str] = Counter()
    for folder in folders:
        paths = images_under(folder)
        if paths:
            paths_by_folder[folder] = paths
            full_role_counts.update({_full_role(folder, path).casefold() for path in paths})
    common_roles = {role for role, count in full_role_counts.items() if count > 1}

    images = {}
    spelling_counts: Counter[str] = Counter()
    for folder, paths in paths_by_folder.items():
        by_role = images_by_role(folder, paths, common_roles, faults)
        spelling_counts.update(by_role.keys())
        images[folder] = {role.casefold(): path for role, path in by_role.items()}

    spellings: dict[str, str] = {}
    for role, _ in spelling_counts.most_common(_MOST_ROLES):
        spellings.setdefault(role.casefold(), role)
    return images, spellings


def _assign_roles(images: _SubjectImages, spellings: Mapping[str, str], source: DatasetSource) -> _Roles:
    if source.label_file:
        labels = choose_labels(spellings, source.label_file, source.path)
    else:
        labels = _find_label_roles(images, spellings, source)
    masks = [role for role in spellings if is_brain_mask(role) and role not in labels]
    usual_channels = _usual_channel_roles(spellings, labels, images, source.path)
    return _Roles(labels, min(masks, default=None), usual_channels, spellings)


def _find_label_roles(images: _SubjectImages, spellings: Mapping[str, str], source: DatasetSource) -> list[str]:
    """Return the role of the label map, those of several structures, or none if that is unclear."""
    counts = Counter(role for files in images.values() for role in files if role in spellings)
    named = [role for role in counts if is_label_map(role)]
    most = max((counts[role] for role in named), default=0)
    usual = [role for role in named if 2 * counts[role] >= most]  # and not one subject's draft
    if _holds_several_cases(images, named):
        return []
    if len(usual) == 1:
        return usual

    labels = named
    unnamed = [role for role in counts if not is_label_like(role) and 2 * counts[role] >= len(images)]
    if source.wants_labels and len(unnamed) > 1:
        paths = {role: [files[role] for files in images.values() if role in files] for role in unnamed}
        found = [role for role in unnamed if are_label_maps(paths[role])]
        if len(found) < len(unnamed):
            labels = named + found
    if len(labels) <= 1:
        return labels

    masks = [[files[role] for role in labels if role in files] for files in images.values()]
    if may_be_structures(labels) and are_structures([paths for paths in masks if paths]):
        return sorted(labels)
    return []


def _holds_several_cases(images: _SubjectImages, label_roles: Container[str]) -> bool:
    """Whether most subjects have several scans that each have a label map of their own name, as frames do."""
    count = 0
    for files in images.values():
        scans = {case_words(role) for role in files if role not in label_roles}
        labelled = {case_words(role) for role in files if role in label_roles}
        if len(scans & labelled) > 1:
            count += 1
    return 2 * count > len(images)


def _usual_channel_roles(roles: Iterable[str], labels: Sequence[str], images: _SubjectImages, root: Path) -> list[str]:
    """Return the roles that at least half of the labelled subjects have, less those that look like label maps."""
    subjects = [files for files in images.values() if not files.keys().isdisjoint(labels)]
    if not subjects:
        subjects = list(images.values())
    counts = {}
    for role in roles:
        if role not in labels and not is_label_like(role):
            counts[role] = sum(role in files for files in subjects)
    if not counts:
        return []

    usual_roles = [role for role, count in counts.items() if 2 * count >= len(subjects)]
    is_any_shared = len(subjects) == 1 or max(counts.values()) > 1
    if not usual_roles or not is_any_shared:
        raise ValueError(
            f"{root} is not laid out as a data set: its subfolders would be subjects, but their images have no name "
            f"in common ({first_few(sorted(counts))}). Give the folder that directly holds the subjects or the images, "
            "or list the cases in a CSV."
        )
    return usual_roles


def _channel_roles(subjects: _SubjectImages, roles: _Roles) -> list[str]:
    """Return every role that may be a channel, the rare ones too, in alphabetical order."""
    present_roles: set[str] = set()
    for files in subjects.values():
        present_roles.update(role for role in files if role in roles.spellings)
    return sorted(present_roles - {*roles.labels, roles.mask})


# Cases and messages


def _build_case(folder: Path, files: Mapping[str, Path], split: Split, channels: list[str], roles: _Roles) -> Case:
    """Make a subject's case. A channel that it lacks gets the path at which it was expected."""
    mask = None
    if roles.mask:
        mask = files.get(roles.mask)
    images = tuple(files.get(role, folder / roles.spellings[role]) for role in channels)
    case = Case(split_name(folder)[0], images, mask=mask, is_validation=split == "validation")
    if len(roles.labels) == 1:
        return replace(case, label=files.get(roles.labels[0]))
    paths = [files.get(role) for role in roles.labels]
    return case.with_structures(tuple(map(MaskFile, roles.structures, paths)))


def _skipped_folder_doubts(folders: list[Path]) -> tuple[str, ...]:
    if not folders:
        return ()
    names = [str(folder) for folder in folders]
    return (f"These folders hold none of the channels, and are left out: {first_few(names)}.",)


def _describe_label_home(roles: _Roles, channel_names: tuple[str, ...]) -> str:
    if roles.labels:
        return f"each subject's folder, as {first_few([roles.spellings[role] for role in roles.labels])}"
    return f"each subject's folder: name one of its files ({first_few(channel_names)}) with --label-file"


def _describe_roles(roles: _Roles) -> str:
    parts = []
    if roles.labels:
        parts.append(f"label maps from {first_few([roles.spellings[role] for role in roles.labels])}")
    if roles.mask:
        parts.append(f"brain masks from {roles.spellings[roles.mask]}")
    return "; ".join(parts)
