"""Find the cases of a data set that a model trained on the others would refuse, by the rule in `model/ranges.py`.

Leaving out one case at a time would miss two that are wrong alike, or a set that is split in halves. So a group grows
from one case, by all that are within its range, until no more can join.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import Problem
from densefield.checking.scales import (
    channel_modalities,
    channel_summary,
    choose_normalization,
    ct_window,
    names_normalization,
    stated_modality,
)
from densefield.model.ranges import ChannelRange, GridRange
from densefield.preprocessing.intensities import Normalization

_Cases = Sequence[Fingerprint]
_Judge = Callable[[_Cases, _Cases], list[str | None]]
"""Given a group and some other cases, returns the fault of each of those against the group's range."""


def grid_range(cases: _Cases, axes: int) -> GridRange:
    sized = [case for case in cases if case.spacing]
    return GridRange.of([case.shape for case in sized], [case.spacing or () for case in sized], axes)


def channel_range(cases: _Cases, channel: int, modalities: set[str]) -> ChannelRange:
    return ChannelRange.of([channel_summary(case, channel) for case in cases], list(modalities))


def unusual_grids(cases: _Cases, axes: int) -> Iterator[Problem]:
    sized = sorted((case for case in cases if case.spacing), key=lambda case: min(case.spacing or ()))
    if sized:
        yield from _problems("odd spacing", "", sized, [sized[len(sized) // 2]], partial(_judge_grids, axes))


def unusual_intensities(
    cases: _Cases, channel: int, name: str, foreground: Sequence[int], intensities: str | None
) -> Iterator[Problem]:
    kind = choose_normalization(cases, channel, name, foreground, intensities)
    modalities = channel_modalities(cases, channel, name)
    like_ct = [case for case in cases if channel_summary(case, channel).looks_like_ct or stated_modality(case) == "CT"]
    # A few CT scans among others on another scale do not make the channel CT, but do show that it is mixed.
    if like_ct and not intensities and not names_normalization(name) and modalities != {"MR"}:
        kind = ct_window(cases, channel, foreground)

    by_level = sorted(cases, key=lambda case: channel_summary(case, channel).levels.upper_quartile)
    seeds = [by_level[len(cases) // 2]]
    # CT is within the range of CT that was rescaled to bytes, but not the reverse.
    if like_ct:
        seeds.insert(0, max(like_ct, key=lambda case: channel_summary(case, channel).levels.tissue_width))
    where = ""
    if len(cases[0].minima) > 1:
        where = f" in the channel {name}"
    yield from _problems("odd intensities", where, cases, seeds, partial(_judge_channels, channel, kind))


def _judge_grids(axes: int, group: _Cases, cases: _Cases) -> list[str | None]:
    known = grid_range(group, axes)
    others = _described(group)
    return [known.fault(case.shape, case.spacing or (), others) for case in cases]


def _judge_channels(channel: int, kind: Normalization, group: _Cases, cases: _Cases) -> list[str | None]:
    known = channel_range(group, channel, channel_modalities(group, channel, ""))
    others = _described(group)
    return [known.fault(channel_summary(case, channel), stated_modality(case), kind, others) for case in cases]


def _problems(kind: str, where: str, cases: _Cases, seeds: _Cases, judge: _Judge) -> Iterator[Problem]:
    for seed in seeds:
        group, rest = _grow(seed, cases, judge)
        if not rest:
            continue
        # The fewer are the odd ones, if the rule sees the difference from that side too.
        if len(group) < len(rest) and all(judge(rest, group)):
            group, rest = rest, group
        for case, fault in zip(rest, judge(group, rest), strict=True):
            text = (
                f"case {case.name} is unlike the others{where}: {fault}. Or leave it out or, to train on it as it is, "
                "pass --allow-unusual."
            )
            yield Problem(kind, text, (case.name,))
        return


def _grow(seed: Fingerprint, cases: _Cases, judge: _Judge) -> tuple[list[Fingerprint], list[Fingerprint]]:
    """Return the group that grows from `seed`, and the cases that cannot join it."""
    group = [seed]
    rest = [case for case in cases if case is not seed]
    while rest:
        faults = judge(group, rest)
        if all(faults):
            break
        group += [case for case, fault in zip(rest, faults, strict=True) if not fault]
        rest = [case for case, fault in zip(rest, faults, strict=True) if fault]
    return group, rest


def _described(group: _Cases) -> str:
    return f"{len(group):,} other(s), such as {min(case.name for case in group)},"
