"""Give each case of a data set its subject: from a table's column, from a pattern, or from the names.

Subjects are only ever numbered, since a table may know them by their names or their record numbers.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.splits import split_named
from densefield.datasets.subject_names import subjects_in_names
from densefield.images.guards import first_few
from densefield.images.names import split_name

NO_SUBJECTS = "none"
"""The value of `subject` that makes each case a subject of its own."""

IF_MISREAD = "If the cases are grouped wrongly, state their subjects with --subject, or pass --subject none."

_MOST_FOLDERS = 3  # above an image, that may name its subject


def checked_subject(subject: object) -> str | None:
    if subject is None or (isinstance(subject, str) and subject):
        return subject
    raise ValueError(f"subject is {subject!r}; expected a table's column, a regular expression or 'none', as text.")


def with_subjects(dataset: Dataset, subject: str | None) -> Dataset:
    """Group the cases as `subject` states or else as their names show, unless a table's column has grouped them."""
    cases = dataset.every_case
    if any(case.subject for case in cases):
        return dataset
    if subject is None:
        keys = _found_subjects(cases)
        origin = "the names"
    elif subject.casefold() == NO_SUBJECTS:
        return dataset
    else:
        keys = _matched_subjects(cases, subject, dataset.reading)
        origin = f"the pattern {subject}"
    if not keys:
        return dataset

    numbers = numbered(keys)
    grouped = dataset.with_each(lambda case: replace(case, subject=numbers[case.name]))
    reading = [dataset.reading, _describe(numbers, origin)]
    return replace(grouped, reading="; ".join(filter(None, reading)))


def numbered(keys: Mapping[str, Hashable]) -> dict[str, str]:
    """Replace each case's key by a number, counting from 1 in the order of the cases' names."""
    numbers: dict[Hashable, str] = {}
    for name in sorted(keys):
        numbers.setdefault(keys[name], str(len(numbers) + 1))
    return {name: numbers[key] for name, key in keys.items()}


def unassigned_faults(cases: Sequence[Case]) -> list[str]:
    """Name the cases that have no subject, if others have one."""
    names = [case.name for case in cases if not case.subject]
    if not 0 < len(names) < len(cases):
        return []
    return [f"The table gives no subject for {first_few(names)}. Fill it in, so that a subject's cases stay together."]


def subject_faults(dataset: Dataset) -> list[str]:
    """Say what keeps the subjects from staying on one side of the data set's own splits, or of drawn ones."""
    faults = unassigned_faults(dataset.every_case)
    names: dict[str, dict[Split, str]] = defaultdict(dict)  # of each subject's first case in each split
    for split, case in dataset.by_split:
        if case.subject:
            names[case.subject].setdefault(split, case.name)
    # A lone subject, such as one volume in slices, can only be parted. Training says what that is worth.
    learns_from_one = len({case.subject for case in dataset.cases}) == 1
    for name_by_split in names.values():
        must_be_parted = learns_from_one and (len(names) == 1 or "test" not in name_by_split)
        if len(name_by_split) > 1 and not must_be_parted:
            places = " and ".join(f"{name} ({split})" for split, name in name_by_split.items())
            faults.append(f"The cases {places} are of one subject, which flatters the scores. Give them one split.")
    return faults


def _found_subjects(cases: Sequence[Case]) -> dict[str, str]:
    """Return a key for each case, or nothing if no two cases are of one subject.

    A folder may group what the files' names part, so the coarsest grouping counts, short of a single subject.
    """
    groupings = []
    for texts in _names_and_paths(cases):
        keys = subjects_in_names(texts.values())
        if _subject_count(keys) < len(texts):
            groupings.append({name: keys[text] for name, text in texts.items()})
    with_several_subjects = [keys for keys in groupings if _subject_count(keys) > 1]
    return min(with_several_subjects or groupings, key=_subject_count, default={})


def _subject_count(keys: Mapping[str, str]) -> int:
    return len(set(keys.values()))


def _names_and_paths(cases: Sequence[Case]) -> Iterator[dict[str, str]]:
    """Yield each way to tell the cases apart: by their names, and by ever more of their images' paths."""
    earlier = {case.name: case.name for case in cases}
    yield earlier
    # A split's folder says nothing of the subject, and would hide one that lies in two.
    paths = {name: [part for part in path if not split_named(part)] for name, path in _paths(cases).items()}
    for folders in range(_MOST_FOLDERS + 1):
        texts = {name: "/".join(parts[-1 - folders :]) for name, parts in paths.items()}
        if texts != earlier and len(set(texts.values())) == len(cases):
            yield texts
        earlier = texts


def _paths(cases: Sequence[Case]) -> dict[str, list[str]]:
    """Return the parts of each case's first path, less the suffix and the folders that all the cases share."""
    paths = {}
    for case in cases:
        paths[case.name] = [case.name]
        if case.files:
            path = case.files[0].absolute()
            paths[case.name] = [*path.parts[:-1], split_name(path)[0]]
    shared = 0
    for folders_at_depth in zip(*(parts[:-1] for parts in paths.values()), strict=False):
        if len(set(folders_at_depth)) > 1:
            break
        shared += 1
    return {name: parts[shared:] for name, parts in paths.items()}


def _matched_subjects(cases: Sequence[Case], subject: str, reading: str) -> dict[str, str]:
    """Return what a regular expression, or its first group, matches in each case's name, or else in each one's path."""
    advice = r"Give a table's column, a regular expression such as 'patient(\d+)', or none."
    if reading:
        advice += f" The data set is read as: {reading}."
    try:
        pattern = re.compile(subject, re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"--subject {subject} is no column, and no regular expression ({error}). {advice}") from error

    names = {case.name: case.name for case in cases}
    paths = {name: "/".join(parts) for name, parts in _paths(cases).items()}
    keys = max(_matches(pattern, names), _matches(pattern, paths), key=len)
    unmatched = [name for name in names if name not in keys]
    if unmatched:
        raise ValueError(f"--subject {subject} is no column, and matches nothing in {first_few(unmatched)}. {advice}")
    # As a regular expression, the wildcard sub-* matches only the sub- of every name.
    if _subject_count(keys) == 1 and _subject_count(_found_subjects(cases)) > 1:
        raise ValueError(f"--subject {subject} matches the same text in every case's name, so it parts none. {advice}")
    return keys


def _matches(pattern: re.Pattern[str], texts: Mapping[str, str]) -> dict[str, str]:
    keys = {}
    for name, text in texts.items():
        match = pattern.search(text)
        if match and match[0]:
            groups = [group for group in match.groups() if group] or [match[0]]
            keys[name] = groups[0].casefold()
    return keys


def _describe(numbers: Mapping[str, str], origin: str) -> str:
    names_by_subject = defaultdict(list)
    for name, number in sorted(numbers.items()):
        names_by_subject[number].append(name)
    count = len(names_by_subject)
    if count == 1:
        return f"all the cases as one subject, from {origin}"
    text = f"{count:,} subjects from {origin}"
    for names in names_by_subject.values():
        if len(names) > 1:
            return f"{text}, so that {names[0]} stays with {names[1]}"
    return text
