"""Pair images, label maps and predictions by their names. Every command pairs by these rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from pathlib import Path
from statistics import mode
from typing import TypeVar, get_args

from densefield.datasets.cases import Split
from densefield.datasets.roles import case_words, without_prediction_words
from densefield.images.names import split_name

ADVICE = "Files are paired by name, less the suffix: add or rename the partners, or move these away."

_NUMBERED_CHANNEL = re.compile(r"(.+)_([0-9]{4})")
_MOST_CHANNELS = 64

_Key = TypeVar("_Key", bound=Hashable)
_NamesByWords = dict[tuple[str, ...], str]


def match(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Map each of `names` to its partner among `others`, if it has one.

    The partner is the same name or, failing that, one that differs only in its role, as `a_img` and `a_mask` do.
    """
    pairs = {name: name for name in names if name in others}

    names_by_words = _by_case_words(name for name in names if name not in pairs)
    others_by_words = _by_case_words(name for name in others if name not in pairs)
    pairs |= _pair_by_words(names_by_words, others_by_words)

    # test_1 of a data set is the 1 of its test folder, unless train_1 could be too.
    names_by_words = _by_case_words(set(names) - pairs.keys())
    others_by_words = _by_case_words(set(others) - set(pairs.values()))
    pairs |= _pair_by_words(_without_split_prefix(names_by_words), others_by_words)
    return _pair_by_words(names_by_words, _without_split_prefix(others_by_words)) | pairs


def match_predictions(
    names: Collection[str], others: Collection[str], plain: Callable[[str], str] = without_prediction_words
) -> dict[str, str]:
    """Pair as `match` does, and then pair `a_pred` with `a` too, or whatever else `plain` turns into `a`.

    `match` itself keeps such words, or a prediction could pass for a true label map.
    """
    pairs = match(names, others)
    by_plain_name = _invert_unique({name: plain(name) for name in names if name not in pairs})
    plain_pairs = match(by_plain_name, set(others) - set(pairs.values()))
    for plain_name, name in by_plain_name.items():
        if plain_name in plain_pairs:
            pairs[name] = plain_pairs[plain_name]
    return pairs


def channel_numbers(names: Collection[str]) -> dict[str, set[int]]:
    """Map each NAME to the numbers that occur among the names NAME_0000, NAME_0001 and so on."""
    numbers = defaultdict(set)
    for name in names:
        parts = _NUMBERED_CHANNEL.fullmatch(name)
        if parts:
            numbers[parts[1]].add(int(parts[2]))
    return dict(numbers)


def are_numbered(
    images: Collection[str], partners: Collection[str], plain: Callable[[str], str] = without_prediction_words
) -> bool:
    """Whether more of the `partners` find an image if the images are read as nnU-Net's numbered channels."""
    pairs_if_numbered = match_predictions(partners, channel_numbers(images), plain)
    pairs_as_named = match_predictions(partners, images, plain)
    return len(pairs_if_numbered) > len(pairs_as_named)


def as_channels(files: Mapping[str, Path], *, numbered: bool) -> dict[str, tuple[Path, ...]]:
    """Group files into cases, sorted by name. Unless they are `numbered`, each file is a case.

    A numbered case gets at least as many channels as most cases have, even if some of its files are missing.
    """
    cases: dict[str, tuple[Path, ...]] = {}
    grouped_names: set[str] = set()
    if numbered:
        for case_name, channel_names in _numbered_channel_names(files).items():
            cases[case_name] = _channel_paths(channel_names, files)
            grouped_names.update(channel_names)
            if case_name in files:
                raise ValueError(
                    f"{files[case_name]} and {cases[case_name][0]} both are the case {case_name}. Move one away."
                )
    for name, path in files.items():
        if name not in grouped_names:
            cases[name] = (path,)
    return dict(sorted(cases.items()))


def _numbered_channel_names(names: Collection[str]) -> dict[str, list[str]]:
    """Map each NAME to the names that its channels should have, from NAME_0000 on."""
    counts = {name: max(numbers) + 1 for name, numbers in channel_numbers(names).items()}
    # Higher numbers count something else, and must not call for thousands of files.
    counts = {name: count for name, count in counts.items() if count <= _MOST_CHANNELS}
    if not counts:
        return {}
    usual_count = mode(counts.values())
    channel_names = {}
    for name, count in counts.items():
        channel_names[name] = [f"{name}_{number:04}" for number in range(max(usual_count, count))]
    return channel_names


def _channel_paths(channel_names: list[str], files: Mapping[str, Path]) -> tuple[Path, ...]:
    """Return each channel's file. A missing one is expected beside the first that exists, with the same suffix."""
    existing = [files[name] for name in channel_names if name in files]
    suffix = split_name(existing[0])[1]
    return tuple(files.get(name, existing[0].with_name(name + suffix)) for name in channel_names)


def _by_case_words(names: Iterable[str]) -> _NamesByWords:
    return _invert_unique({name: case_words(name) for name in names})


def _without_split_prefix(names: _NamesByWords) -> _NamesByWords:
    """Keep only the names that start with a split, and key them by the words after it."""
    splits = get_args(Split)
    return _invert_unique({name: words[1:] for words, name in names.items() if words and words[0] in splits})


def _pair_by_words(names: _NamesByWords, others: _NamesByWords) -> dict[str, str]:
    return {name: others[words] for words, name in names.items() if words in others}


def _invert_unique(keys: Mapping[str, _Key]) -> dict[_Key, str]:
    """Map each key back to its name. Names that share a key are left out, and so stay unpaired."""
    counts = Counter(keys.values())
    return {key: name for name, key in keys.items() if counts[key] == 1}
