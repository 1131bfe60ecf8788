"""What is wrong with a data set that names alone can show."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from densefield.checking.problem import Problem
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import entries, image_files, is_other_format, is_results, subfolders
from densefield.images.formats.dicom import holds_dicom
from densefield.images.guards import first_few
from densefield.images.names import PHOTOS, suffix_of

_DEEPEST = 6


def listing_problems(dataset: Dataset) -> Iterator[Problem]:
    yield from (Problem("listing", fault) for fault in dataset.faults)
    yield from (Problem("doubtful listing", doubt, is_error=False) for doubt in dataset.doubts)
    if not any(case.label for case in dataset.cases):
        yield Problem(
            "no labels", f"There are no labelled cases to train on. Expected label maps in {dataset.label_home}."
        )
        return
    if not any(case.images for case in dataset.cases):
        yield Problem("no images", "There are label maps but no images. Add the scans, or choose some with --channels.")
        return
    if all(case.is_validation for case in dataset.cases):
        yield Problem("listing", "Every labelled case is for validation or testing. Give some the split train.")
    yield from _partnerless(dataset.cases, f" in {dataset.label_home}", is_error=True)
    if any(case.label for case in dataset.test_cases):
        yield from _partnerless(dataset.test_cases, "", is_error=False)
    yield from _shared_files(dataset)
    yield from _unused_files(dataset)


def _partnerless(cases: Sequence[Case], home: str, *, is_error: bool) -> Iterator[Problem]:
    for case in cases:
        if case.label and not case.images:
            text = f"{case.label} has no partner among the images. Add or rename its image, or move it away."
            yield Problem("label map without an image", f"case {case.name}: {text}", (case.name,), is_error)
        elif case.images and not case.label:
            text = f"{case.images[0]} has no partner{home}. Add or rename its label map, or move the case away."
            yield Problem("image without a label map", f"case {case.name}: {text}", (case.name,), is_error)


def _shared_files(dataset: Dataset) -> Iterator[Problem]:
    """Slips of filling down a spreadsheet. Within one split, a shared image is found as a duplicate."""
    splits: dict[Path, dict[str, str]] = defaultdict(dict)
    owners = defaultdict(list)
    for split, case in dataset.by_split:
        if len(set(case.images)) < len(case.images):
            yield Problem("shared file", f"case {case.name} has one file as two channels.", (case.name,), False)
        for path in case.images[:1]:
            splits[path].setdefault(split, case.name)
        owners[case.label].append(case.name)
    for path, found in splits.items():
        if len(found) > 1:
            places = " and ".join(f"{name} ({split})" for split, name in found.items())
            text = f"{path} is the image of {places}, which flatters the scores. Keep it in one split."
            yield Problem("shared file", text, tuple(found.values()))
    for label, names in owners.items():
        if label and len(names) > 1:
            text = f"{label} is the label map of several cases: {first_few(names)}. Check that this is meant."
            yield Problem("shared file", text, tuple(names), is_error=False)


def _unused_files(dataset: Dataset) -> Iterator[Problem]:
    if dataset.left_out:
        text = f"These are not used as channels: {first_few(dataset.left_out)}. To choose others, pass --channels."
        yield Problem("unused files", text, is_error=False)
    if dataset.folder and not dataset.faults:  # which name such files better
        known = {os.path.normpath(path) for path in (*dataset.files, *dataset.set_aside)}
        counts = Counter(path.parent for path in _images_below(dataset.folder, known, 0))
        if counts:
            places = [f"{os.path.relpath(folder, dataset.folder)}/ ({count:,})" for folder, count in counts.items()]
            text = (
                f"No case uses some images in these folders: {first_few(places)}. They lie where the layout has no "
                "place for them, or are in a format that is not read. Move or convert them, or list the cases in a CSV."
            )
            yield Problem("unused files", text, is_error=False)


def _images_below(folder: Path, known: set[str], depth: int) -> Iterator[Path]:
    if depth > _DEEPEST or (depth and is_results(folder)):
        return
    files = [*image_files(folder), *filter(is_other_format, entries(folder))]
    # A lone picture is a figure or a preview.
    is_figure = (len(files) == 1 or not depth) and all(suffix_of(path) in PHOTOS for path in files)
    if os.path.normpath(folder) not in known and not (files and is_figure):
        found = files or [folder / "series"] * holds_dicom(folder)
        yield from (path for path in found if os.path.normpath(path) not in known)
    for inner in subfolders(folder):
        yield from _images_below(inner, known, depth + 1)
