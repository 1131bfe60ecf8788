"""Find the problems that a data set's file names show: unpaired, shared and unused files."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import Problem
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import entries, image_files, is_other_format, is_results, subfolders
from densefield.datasets.loading import load_case
from densefield.images.formats.dicom import holds_dicom
from densefield.images.guards import first_few
from densefield.images.names import BMP, GIF, PHOTOS, suffix_of

_DEEPEST = 6


def listing_problems(dataset: Dataset) -> Iterator[Problem]:
    for fault in dataset.faults:
        yield Problem("listing", fault)
    for doubt in dataset.doubts:
        yield Problem("doubtful listing", doubt, is_error=False)
    if not any(case.label for case in dataset.cases):
        text = f"There are no labelled cases to train on. Expected label maps in {dataset.label_home}."
        yield Problem("no labels", text)
        return
    if not any(case.images for case in dataset.cases):
        yield Problem("no images", "There are label maps but no images. Add the scans, or choose some with --channels.")
        return
    if all(case.is_validation for case in dataset.cases if case.label):
        yield Problem("listing", "Every labelled case is for validation or testing. Give some the split train.")
    # A label map that is left over shows a slip in a name. Otherwise an image without one is an unlabelled scan.
    if any(case.label and not case.images for case in dataset.cases):
        yield from _unpaired_files(dataset.cases, where=f" in {dataset.label_home}", is_error=True)
    else:
        yield from _unlabelled_scans(dataset)
    if any(case.label for case in dataset.test_cases):
        yield from _unpaired_files(dataset.test_cases, where="", is_error=False)
    yield from _undrawn_structures(dataset)
    yield from _shared_images(dataset)
    yield from _shared_label_maps(dataset)
    yield from _unused_files(dataset)


def _unpaired_files(cases: Sequence[Case], *, where: str, is_error: bool) -> Iterator[Problem]:
    for case in cases:
        if case.label and not case.images:
            text = f"{case.label} has no partner among the images. Add or rename its image, or move it away."
            yield Problem("label map without an image", f"case {case.name}: {text}", (case.name,), is_error)
        elif case.images and not case.label:
            text = f"{case.images[0]} has no partner{where}. Add or rename its label map, or move the case away."
            yield Problem("image without a label map", f"case {case.name}: {text}", (case.name,), is_error)


def _unlabelled_scans(dataset: Dataset) -> Iterator[Problem]:
    unlabelled = [case for case in dataset.cases if case.images and not case.label]
    for_validation = [case for case in unlabelled if case.is_validation]
    yield from _unpaired_files(for_validation, where=f" in {dataset.label_home}", is_error=True)
    names = tuple(case.name for case in unlabelled if not case.is_validation)
    if names:
        text = (
            f"{len(names):,} scan(s) have no label map in {dataset.label_home}, and join the training unlabelled: "
            f"{first_few(names)}."
        )
        yield Problem("image without a label map", text, names, is_error=False)


def _undrawn_structures(dataset: Dataset) -> Iterator[Problem]:
    lacking = defaultdict(list)
    for case in dataset.every_case:
        for structure in case.structures:
            if structure.path is None:
                lacking[structure.name].append(case.name)
    for structure_name, names in lacking.items():
        text = (
            f"There is no mask of {structure_name} for {first_few(names)}, so it is neither learned nor scored there. "
            "If it is absent from those scans, add empty masks."
        )
        yield Problem("missing structure", text, tuple(names), is_error=False)


def _shared_images(dataset: Dataset) -> Iterator[Problem]:
    """Find an image that serves twice, as happens when a spreadsheet is filled down.

    Two cases of one split that share an image are left to the check for duplicates.
    """
    first_cases: dict[Path, dict[str, str]] = defaultdict(dict)  # that use each image in each split
    for split, case in dataset.by_split:
        if len(set(case.images)) < len(case.images):
            text = f"case {case.name} has one file as two channels."
            yield Problem("shared file", text, (case.name,), is_error=False)
        if case.images:
            first_cases[case.images[0]].setdefault(split, case.name)
    for image, name_by_split in first_cases.items():
        if len(name_by_split) > 1:
            places = " and ".join(f"{name} ({split})" for split, name in name_by_split.items())
            text = f"{image} is the image of {places}, which flatters the scores. Keep it in one split."
            yield Problem("shared file", text, tuple(name_by_split.values()))


def copied_test_scans(dataset: Dataset, examined: Sequence[Fingerprint]) -> Iterator[Problem]:
    """Find the test scans that are copies of examined ones, reading only those whose file has such a one's size."""
    names = {case.name for case in examined}
    unread = [case for case in dataset.test_cases if case.name not in names]
    if not unread:
        return
    sizes = {_file_size(case) for case in dataset.cases}
    originals = {case.digest: case.name for case in examined if not case.is_blank}
    for case in unread:
        if _file_size(case) not in sizes:
            continue
        try:
            original = originals.get(load_case(replace(case, label=None, mask=None)).digest)
        except ValueError:
            continue  # a faulty test case does not stand in the way of training
        if original is not None:
            text = (
                f"The test case {case.name} is a duplicate of {original}, which flatters the scores. Keep one of them."
            )
            yield Problem("duplicate images", text, (case.name, original))


def _file_size(case: Case) -> int | None:
    if not case.images or not case.images[0].is_file():
        return None
    return case.images[0].stat().st_size


def _shared_label_maps(dataset: Dataset) -> Iterator[Problem]:
    names_by_label_map = defaultdict(list)
    for case in dataset.every_case:
        if case.label:
            names_by_label_map[case.label].append(case.name)
    for label_map, names in names_by_label_map.items():
        if len(names) > 1:
            text = f"{label_map} is the label map of several cases: {first_few(names)}. Check that this is meant."
            yield Problem("shared file", text, tuple(names), is_error=False)


def _unused_files(dataset: Dataset) -> Iterator[Problem]:
    if dataset.left_out:
        text = f"These are not used as channels: {first_few(dataset.left_out)}. To choose others, pass --channels."
        yield Problem("unused files", text, is_error=False)
    # The faults of a listing say more exactly why a file is not used.
    if dataset.folder is None or dataset.faults:
        return
    known_paths = {os.path.normpath(path) for path in (*dataset.files, *dataset.set_aside)}
    counts = Counter(path.parent for path in _unknown_images(dataset.folder, known_paths))
    if counts:
        places = [f"{os.path.relpath(folder, dataset.folder)}/ ({count:,})" for folder, count in counts.items()]
        text = (
            f"No case uses some images in these folders: {first_few(places)}. They lie where the layout has no "
            "place for them, or are in a format that is not read. Move or convert them, or list the cases in a CSV."
        )
        yield Problem("unused files", text, is_error=False)


def _unknown_images(folder: Path, known_paths: set[str], depth: int = 0) -> Iterator[Path]:
    """Yield the images in and below a folder that are not among the `known_paths`."""
    is_top = depth == 0
    if depth > _DEEPEST or (not is_top and is_results(folder)):
        return
    if os.path.normpath(folder) not in known_paths:
        for path in _possible_scans(folder, is_top):
            if os.path.normpath(path) not in known_paths:
                yield path
    for inner_folder in subfolders(folder):
        yield from _unknown_images(inner_folder, known_paths, depth + 1)


def _possible_scans(folder: Path, is_top: bool) -> list[Path]:
    files = image_files(folder)
    files += [path for path in entries(folder) if is_other_format(path) or suffix_of(path) in GIF + BMP]
    files = list(dict.fromkeys(files))
    if not files and holds_dicom(folder):
        return [folder / "series"]  # one stand-in for all its files, which have no suffix
    # A lone picture is a figure or a preview, and so are any in the top folder.
    if (len(files) == 1 or is_top) and all(suffix_of(path) in PHOTOS for path in files):
        return []
    return files
