"""Any tree of folders in which scans and label maps pair up, as public data sets are downloaded.

Partners are found by the words of their paths, by the series that a DICOM segmentation refers to, or in one file.

By words, the pairing that takes in the most files wins. Its label maps are the side with a word such as `mask` or, with
no such word, the side whose files look like label maps. Other label maps of the same scans are further kinds, such as
a structure or a rater each. A file with no partner is an unlabelled scan only if it lies and is named as the paired
scans are, which leaves out ACDC's `_4d` and Cellpose's `_flows`. Lists of splits, such as VOC's, are not read.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.contents import are_label_maps, are_structures, some
from densefield.datasets.dataset_json import read_description
from densefield.datasets.folders import entries, holds_predictions, is_results, name_clashes, subfolders
from densefield.datasets.layouts.base import DatasetSource
from densefield.datasets.layouts.paired_folders import with_unique_names
from densefield.datasets.path_words import Named, Pairing, PathIndex, Role, Words, role_text, words_of
from densefield.datasets.roles import (
    is_brain_mask,
    is_by_product,
    is_label_like,
    is_label_map,
    is_scan_like,
    may_be_structures,
    structure_name,
    structure_names,
    unknown_label_file,
    wanted_patterns,
)
from densefield.datasets.splits import split_named
from densefield.images.files import holds_own_labels
from densefield.images.formats.dicom import holds_series, is_dicom, is_segmentation
from densefield.images.formats.dicom.segments import referenced_series
from densefield.images.formats.dicom.series import series_uid
from densefield.images.guards import first_few
from densefield.images.mask_files import MaskFile
from densefield.images.names import DICOM, PHOTOS, ZARR, is_image, split_name, suffix_of, without_extras

DESCRIPTION = "any folder in which the paths of scans and their label maps differ in the same words"

_DEEPEST = 6
# Roles are proposed by comparing a few example files, each with those whose paths are most like its own.
_EXAMPLES = 12
_NEIGHBOURS = 8
_MOST_PARTNERS = 256  # of one scan, which has a file for each structure of whole-body CT
_MOST_PAIRINGS = 40
# With no word for a label map, the pairs must take in this share of the files, or they are chance.
_LEAST_SHARE = 0.2
_NEARLY_ALL = 0.7

_LabelFiles = Mapping[str, Mapping[Named, Path]]
"""For each kind of label map, the file of each scan."""


def pair_by_name(source: DatasetSource) -> Dataset | None:
    """List the cases, or return None if no files pair up."""
    if not source.pairs_by_name or not source.path.is_dir():
        return None
    root = source.path
    depth = 0 if source.loose_images else _DEEPEST
    index = PathIndex(root, list(_images_below(root, depth)))
    kinds = _by_reference(index.files) or _by_words(index, source) or _in_own_files(index.files)
    if not kinds:
        return None

    chosen = {kind: kinds[kind] for kind in _choose(kinds, source)}
    label_paths = {path for labels in kinds.values() for path in labels.values()}
    paired = {scan for labels in kinds.values() for scan in labels}
    unpaired = [file for file in index.files if file not in paired and file.path not in label_paths]
    scans = paired.union(_alike(unpaired, list(paired)))
    if source.loose_images:  # a plain folder, whose other scans may have any names
        scans.update(file for file in unpaired if not is_segmentation(file.path))
    left_out = [file for file in unpaired if file not in scans]

    description = read_description(root)
    label_names = description.label_names
    structure = ""
    stray_labels = []
    if len(chosen) > 1:
        label_names = dict(enumerate(["background", *structure_names(list(chosen))]))
    elif chosen:
        (kind,) = chosen
        chosen_paths = set(chosen[kind].values())
        stray_labels = _alike(left_out, [file for file in index.files if file.path in chosen_paths])
        if source.label_file:
            structure = structure_name(kind)

    ordered_scans = [file for file in index.files if file in scans]
    cases, test_cases = _build_cases(root, ordered_scans, stray_labels, chosen)
    doubts = []
    if left_out and not source.wants_labels:  # `check` names them for training
        paths = [os.path.relpath(file.path, root) for file in left_out]
        doubts.append(f"These images of {root} are not named as its scans are, and are left out: {first_few(paths)}.")
    dataset = Dataset(
        cases=tuple(cases),
        test_cases=tuple(test_cases),
        channel_names=description.channel_names,
        label_names=label_names,
        ignore_label=description.ignore_label,
        regions=description.regions,
        structure=structure,
        doubts=tuple(doubts),
        set_aside=tuple(label_paths),
        folder=root,
        label_home=_describe_label_home(kinds, list(chosen), root),
        takes_label_file=True,
    )
    dataset = with_unique_names(dataset)
    faults = name_clashes((case.name, case.files[0]) for case in dataset.every_case)
    return replace(dataset, faults=tuple(faults))


def _build_cases(
    root: Path, scans: Sequence[Named], stray_labels: Sequence[Named], chosen: _LabelFiles
) -> tuple[list[Case], list[Case]]:
    """Return the training and validation cases, and the test cases. A stray label map is a case with no image."""
    structures = structure_names(list(chosen))
    strays = set(stray_labels)
    cases = []
    test_cases = []
    for file, name in _case_names(root, scans, stray_labels).items():
        case = Case(name, (file.path,), is_validation=file.split == "validation")
        paths = [labels.get(file) for labels in chosen.values()]
        if file in strays:
            case = replace(case, images=(), label=file.path)
        elif len(paths) > 1:
            case = case.with_structures(tuple(map(MaskFile, structures, paths)))
        elif paths:
            case = replace(case, label=paths[0])

        if file.split == "test":
            test_cases.append(case)
        else:
            cases.append(case)
    return cases, test_cases


def _describe_label_home(kinds: _LabelFiles, chosen: Sequence[str], root: Path) -> str:
    examples = {kind: os.path.relpath(min(labels.values()), root) for kind, labels in kinds.items()}
    if chosen:
        return f"the manner of {examples[chosen[0]]}"
    return f"one of several kinds of file, such as {first_few(list(examples.values()))}: name it with --label-file"


def _images_below(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the image files and the DICOM series, but not what densefield has written."""
    paths = entries(folder)
    files = [path for path in paths if is_image(path) and (suffix_of(path) in ZARR or not path.is_dir())]
    files += [path for path in paths if not suffix_of(path) and is_dicom(path)]
    if holds_series(folder):
        yield folder
        files = [path for path in files if suffix_of(path) not in ("", *DICOM) or is_segmentation(path)]
    usual = set(without_extras(files))
    for path in files:
        # A picture among scans is a preview, unless it is named as their mask.
        if path in usual or (suffix_of(path) in PHOTOS and is_label_like(path.name)):
            yield path
    if depth:
        for inner_folder in subfolders(folder):
            if not is_results(inner_folder) and not holds_predictions(inner_folder):
                yield from _images_below(inner_folder, depth - 1)


# The three ways to find partners


def _by_reference(files: Sequence[Named]) -> _LabelFiles:
    """Pair DICOM segmentations with their series, whose names are often only UIDs."""
    segmentations = [file.path for file in files if is_segmentation(file.path)]
    if not segmentations:
        return {}
    series = {series_uid(file.path): file for file in files if file.path.is_dir() and not is_image(file.path)}
    labels: dict[Named, Path] = {}
    for path in segmentations:
        scan = series.get(referenced_series(path) or "")
        if scan is not None and labels.setdefault(scan, path) != path:
            raise ValueError(
                f"{labels[scan]} and {path} are both segmentations of {scan.path}. Move one away, or list the cases "
                "in a CSV."
            )
    if not labels:
        return {}
    return {"DICOM segmentation": labels}


def _in_own_files(files: Sequence[Named]) -> _LabelFiles:
    labels = {file: file.path for file in files if holds_own_labels(file.path)}
    if not labels:
        return {}
    return {"inside each scan's file": labels}


def _by_words(index: PathIndex, source: DatasetSource) -> _LabelFiles:
    best = _best_pairing(index, source)
    if best is None:
        return {}
    scans = [scan for scan, _ in best.pairs]
    kinds = {role_text(best.second): {scan: label.path for scan, label in best.pairs}}
    used = {file for pair in best.pairs for file in pair}
    roles = index.roles_near(some(scans, _EXAMPLES), _MOST_PARTNERS)
    for role in sorted((second for first, second in roles if first == best.first), key=_length):
        pairs = index.pairing(best.first, role).pairs
        labels = {scan: label.path for scan, label in pairs}
        is_new = len(pairs) > 1 and used.isdisjoint(label for _, label in pairs) and _is_word(role)
        if not is_new or is_brain_mask(role_text(role)):
            continue
        if _is_label_role(role) or (not _is_label_role(best.second) and are_label_maps(list(labels.values()))):
            kinds[role_text(role)] = labels
            used.update(file for pair in pairs for file in pair)

    # The rest may be further scans with the same kind of label map, as in a download of several parts.
    first_kind = kinds[role_text(best.second)]
    named = [file for file in index.files if file not in used and is_label_map(" ".join(file.words))]
    for label_role, scan_role in index.roles_near(some(named, _MOST_PARTNERS // _NEIGHBOURS), _NEIGHBOURS):
        if label_role == best.second and not _is_label_role(scan_role) and _differ_in_numbers(scan_role, best.first):
            for scan, label in index.pairing(scan_role, label_role).pairs:
                if used.isdisjoint((scan, label)):
                    first_kind[scan] = label.path
                    used.update((scan, label))
    return kinds


def _best_pairing(index: PathIndex, source: DatasetSource) -> Pairing | None:
    """Return the pairing of scans, which come first, with label maps that takes in the most files."""
    named = [file for file in index.files if is_label_map(" ".join(file.words))]
    if source.loose_images and not named:
        return None
    roles = index.roles_near([*some(named, _EXAMPLES), *some(index.files, _EXAMPLES)], _NEIGHBOURS)
    roles = [pair for pair in roles if not any(is_brain_mask(role_text(role)) for role in pair)]
    roles += [(second, first) for first, second in roles]
    by_names = [(first, second) for first, second in roles if _is_label_role(second) and not _is_label_role(first)]

    pairings = [index.pairing(*pair) for pair in list(dict.fromkeys(by_names))[:_MOST_PAIRINGS]]
    # Among many names, two are alike by chance.
    for tied in _ties([pairing for pairing in pairings if len(pairing.pairs) >= min(len(named), 2)]):
        if _is_as_named(tied[0], source):
            return _only_scans(tied, source)
    if source.loose_images:
        return None

    verdicts: dict[Role, bool] = {}

    def holds_labels(role: Role, files: Sequence[Named]) -> bool:
        if role not in verdicts:
            verdicts[role] = are_label_maps([file.path for file in files])
        return verdicts[role]

    pairings = [index.pairing(*pair) for pair in roles[:_MOST_PAIRINGS]]
    pairings += [pairing.swapped() for pairing in pairings]
    for tied in _ties([pairing for pairing in pairings if 2 * len(pairing.pairs) >= _LEAST_SHARE * len(index.files)]):
        fitting = []
        for pairing in tied:
            scans, labels = zip(*pairing.pairs, strict=True)
            if holds_labels(pairing.second, labels) and not holds_labels(pairing.first, scans):
                fitting.append(pairing)
        if fitting:
            return _only_scans(fitting, source)
    return None


def _is_as_named(pairing: Pairing, source: DatasetSource) -> bool:
    """Whether the sides are what their names say. Scans of tumours beside those of controls have such names too."""
    scans = [scan.path for scan, _ in pairing.pairs]
    labels = [label.path for _, label in pairing.pairs]
    if source.loose_images:
        return are_label_maps(labels) and not are_label_maps(scans)
    return source.wants_labels or are_label_maps(labels)  # `check` will say more exactly what is wrong


def _ties(pairings: Sequence[Pairing]) -> list[list[Pairing]]:
    """Group the pairings that are about as large, since a few files may be missing. The largest come first."""
    groups: list[list[Pairing]] = []
    for pairing in sorted(pairings, key=lambda one: (-len(one.pairs), _length(one.first) + _length(one.second))):
        if groups and len(pairing.pairs) > _NEARLY_ALL * len(groups[-1][0].pairs):
            groups[-1].append(pairing)
        elif pairing.pairs:
            groups.append([pairing])
    return groups


def _only_scans(pairings: Sequence[Pairing], source: DatasetSource) -> Pairing:
    """Of the pairings that have the label maps of the first, return the one whose scans belong to those."""
    labels = {label for _, label in pairings[0].pairs}
    left = []
    scans: set[Named] = set()
    for pairing in pairings:
        has_labels = sum(label in labels for _, label in pairing.pairs) > _NEARLY_ALL * len(labels)
        if has_labels and scans.isdisjoint(scan for scan, _ in pairing.pairs):
            left.append(pairing)
            scans.update(scan for scan, _ in pairing.pairs)
    # Each test narrows the choice, unless no pairing passes it. The last reads files.
    for is_likelier in (
        lambda pairing: not is_by_product(role_text(pairing.first)),
        lambda pairing: all(set(scan.name_words) <= set(label.words) for scan, label in pairing.pairs),
        lambda pairing: is_scan_like(role_text(pairing.first)),
        lambda pairing: not are_label_maps([scan.path for scan, _ in pairing.pairs]),
    ):
        if len(left) > 1:
            left = list(filter(is_likelier, left)) or left
    if len(left) > 1:
        label = left[0].pairs[0][1]
        paths = []
        for pairing in left:
            paths += [os.path.relpath(scan.path, source.path) for scan, partner in pairing.pairs if partner == label]
        raise ValueError(
            f"{label.path} pairs with several scans: {first_few(paths)}. Move away those that are not to be "
            "segmented or, if they are channels, list the cases in a CSV."
        )
    return left[0]


def _differ_in_numbers(role: Role, other: Role) -> bool:
    return re.findall(r"[^\W\d_]+", role_text(role)) == re.findall(r"[^\W\d_]+", role_text(other))


def _is_label_role(role: Role) -> bool:
    return is_label_map(role_text(role))


def _is_word(role: Role) -> bool:
    return bool(re.search(r"[^\W\d_]", role_text(role)))


def _length(role: Role) -> int:
    return sum(map(len, role))


# Which label maps, and which other files


def _choose(kinds: _LabelFiles, source: DatasetSource) -> list[str]:
    """Return the kind of label map to use, several if they are structures, or none if it is unclear."""
    if source.label_file:
        return _asked_for(kinds, source.label_file, source.path)
    names = sorted(kinds)
    names = [name for name in names if not is_by_product(name)] or names
    files_by_scan = defaultdict(list)
    for name in names:
        for scan, path in kinds[name].items():
            files_by_scan[scan].append(path)
    if len(names) > 1 and may_be_structures(names) and are_structures(list(files_by_scan.values())):
        return names
    # A second rater may have drawn the test cases alone.
    counts = {name: sum(scan.split != "test" for scan in kinds[name]) for name in names}
    names = [name for name in names if 2 * counts[name] >= max(counts.values())]
    if len(names) != 1:
        return []
    return names


def _asked_for(kinds: _LabelFiles, label_file: str, root: Path) -> list[str]:
    chosen = []
    for pattern in wanted_patterns(label_file):
        wanted = words_of(pattern)
        matches = [name for name in sorted(kinds) if set(wanted) <= set(words_of(name))]
        exact = [name for name in matches if set(wanted) == set(words_of(name))]
        if "*" not in pattern:
            matches = exact or matches
        if not matches or (len(matches) > 1 and "*" not in pattern):
            raise unknown_label_file(label_file, kinds, root)
        chosen += matches
    return list(dict.fromkeys(chosen))


def _alike(files: Sequence[Named], examples: Sequence[Named]) -> list[Named]:
    """Return the files that are named as the `examples` are, and so lack a partner and are not something else."""
    folder_words = set.intersection(*(set(filter(str.isalpha, file.folder_words)) for file in examples))
    depths = {len(file.path.parts) for file in examples}
    ending = _common_ending(examples)
    numbered = {_is_numbered(file, len(ending)) for file in examples}
    formats = {suffix_of(file.path) in PHOTOS for file in examples}
    names = {file.words for file in examples}
    usual_words = set().union(*names)
    alike = []
    for file in files:
        words = file.words
        is_in_place = folder_words.issubset(file.folder_words) and len(file.path.parts) in depths
        ends_alike = words[len(words) - len(ending) :] == ending and _is_numbered(file, len(ending)) in numbered
        extends_a_name = any(words[:length] in names for length in range(len(words)))
        has_another_role = extends_a_name or is_label_like(" ".join(set(words) - usual_words))
        if is_in_place and ends_alike and not has_another_role and (suffix_of(file.path) in PHOTOS) in formats:
            alike.append(file)
    return alike


def _common_ending(files: Sequence[Named]) -> Words:
    """Return the words with which all the names end, from the first that is no number."""
    ending: Words = ()
    for words in zip(*(reversed(file.name_words) for file in files), strict=False):
        if len(set(words)) > 1 or (len(files) == 1 and words[0].isdigit()):
            break
        ending = (words[0], *ending)
    return tuple(dropwhile(str.isdigit, ending))


def _is_numbered(file: Named, ending: int) -> bool:
    """Whether a number comes before the last words, as many as `ending`."""
    last_words = file.words[-ending - 1 :]
    return bool(last_words) and last_words[0][0].isdigit()


def _case_names(root: Path, scans: Sequence[Named], labels: Sequence[Named]) -> dict[Named, str]:
    """Name each case after its file or, if names repeat within a split, after all that varies in the paths."""
    names = {file: split_name(file.path)[0] for file in (*scans, *labels)}
    if len({(file.split, names[file]) for file in scans}) == len(scans):
        return names
    parts = {file: [*file.path.parts[len(root.parts) : -1], names[file]] for file in scans}
    shared = set.intersection(*map(set, parts.values()))
    for file in scans:
        names[file] = "_".join(part for part in parts[file] if part not in shared and not split_named(part))
    return names
