"""Find a case's partner by its name. Every command pairs by these rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import mode
from typing import get_args

from densefield.datasets.cases import Split
from densefield.datasets.roles import without_prediction_words, without_role
from densefield.images.names import split_name

ADVICE = "Files are paired by name, less the suffix: add or rename the partners, or move these away."

_CHANNEL = re.compile(r"(.+)_([0-9]{4})")
_MOST_CHANNELS = 64


def match(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """The partner of each name that has one: its namesake or, failing that, as `a_img` has `a_mask`."""
    pairs = {name: name for name in names if name in others}
    left, right = (_by_core([name for name in side if name not in pairs]) for side in (names, others))
    pairs |= {name: right[core] for core, name in left.items() if core in right}
    # test_1 of a data set is the 1 of its test folder, unless train_1 could be too.
    left, right = _by_core(set(names) - pairs.keys()), _by_core(set(others) - set(pairs.values()))
    pairs |= {name: right[core] for core, name in _less_split(left).items() if core in right}
    return {left[core]: name for core, name in _less_split(right).items() if core in left} | pairs


def match_predictions(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """As `match`, and `a_pred` then has `a` too. Elsewhere such words count, or a prediction could pass for a truth."""
    pairs = match(names, others)
    plain = {name: without_prediction_words(name) for name in names if name not in pairs}
    counts = Counter(plain.values())
    further = match([name for name, count in counts.items() if count == 1], set(others) - set(pairs.values()))
    return pairs | {name: further[short] for name, short in plain.items() if short in further}


def channel_numbers(names: Collection[str]) -> dict[str, set[int]]:
    """For each NAME, the numbers among the names NAME_0000, NAME_0001 and so on."""
    numbers = defaultdict(set)
    for name in names:
        if found := _CHANNEL.fullmatch(name):
            numbers[found[1]].add(int(found[2]))
    return dict(numbers)


def are_numbered(images: Collection[str], partners: Collection[str]) -> bool:
    """Whether more of the `partners` find images as nnU-Net numbers them than under their own names."""
    return len(match_predictions(partners, channel_numbers(images))) > len(match_predictions(partners, images))


def as_channels(files: Mapping[str, Path], *, numbered: bool) -> dict[str, tuple[Path, ...]]:
    """Each case's files. With `numbered`, a case has at least as many as most cases have."""
    numbers = channel_numbers(files) if numbered else {}
    # Such numbers count something else, and must not call for thousands of files.
    numbers = {name: found for name, found in numbers.items() if max(found) < _MOST_CHANNELS}
    usual = mode(max(found) + 1 for found in numbers.values()) if numbers else 0
    cases, grouped = {}, set()
    for name, found in numbers.items():
        present = files[f"{name}_{min(found):04}"]
        channels = [f"{name}_{number:04}" for number in range(max(usual, max(found) + 1))]
        cases[name] = tuple(files.get(one, present.with_name(one + split_name(present)[1])) for one in channels)
        grouped |= set(channels)
    if clashes := [name for name in cases if name in files]:
        raise ValueError(
            f"{files[clashes[0]]} and {cases[clashes[0]][0]} both are the case {clashes[0]}. Move one away."
        )
    return dict(sorted((cases | {name: (path,) for name, path in files.items() if name not in grouped}).items()))


def _less_split(names: Mapping[tuple[str, ...], str]) -> dict[tuple[str, ...], str]:
    prefixed = {core: name for core, name in names.items() if core[:1] in [(split,) for split in get_args(Split)]}
    counts = Counter(core[1:] for core in prefixed)
    return {core[1:]: name for core, name in prefixed.items() if counts[core[1:]] == 1}


def _by_core(names: Collection[str]) -> dict[tuple[str, ...], str]:
    """Without the words that say what a file is. Names that then are alike stay unpaired."""
    cores = {name: without_role(name) for name in names}
    counts = Counter(cores.values())
    return {core: name for name, core in cores.items() if counts[core] == 1}
