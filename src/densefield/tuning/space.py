"""What the search may vary, and between which bounds. Whatever the user has set stays as it is."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from densefield.refinement.defaults import typical_voxel
from densefield.refinement.options import RefineSettings
from densefield.refinement.refiner import Refiner

Parameters = dict[str, float]


class Range(NamedTuple):
    low: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(self.low * factor, self.high * factor)


_PAPER, _PAPER_ITERATIONS = Range(0.1, 10), Range(1, 5)
# Searched on a logarithmic scale. Position sigmas are in typical voxels, and θβ in probability or standard deviations.
_WIDE = {
    "appearance_weight": Range(0.03, 30),
    "position_sigma": Range(0.5, 20),
    "feature_sigma": Range(0.05, 10),
    "smoothness_weight": Range(0.03, 30),
    "smoothness_sigma": Range(0.3, 12),
    "iterations": Range(1, 10),
}


@dataclass(frozen=True)
class Space:
    """`ranges` has a `feature_sigma_0`, `feature_sigma_1` and so on for the channels. `base` holds all the rest."""

    base: RefineSettings
    ranges: dict[str, Range]

    @property
    def lattice_names(self) -> list[str]:
        """Trials that agree on these can share a lattice."""
        return [name for name in self.ranges if name.startswith(("position_sigma", "feature_sigma"))]

    def settings(self, parameters: Parameters) -> RefineSettings:
        values: dict = {name: value for name, value in parameters.items() if not name.startswith("feature_sigma")}
        if widths := [parameters[name] for name in self.ranges if name.startswith("feature_sigma")]:
            values["feature_sigma"] = tuple(widths)
        return replace(self.base, **values)


def plan_space(
    refiners: Sequence[Refiner], given: RefineSettings, fixed: Collection[str], in_millimetres: bool, *, paper: bool
) -> Space:
    if not given.use_crf:
        raise ValueError("use_crf is what tune finds out. Leave it out.")
    base = _with_units(refiners, given, in_millimetres, paper)
    channels = len(refiners[0].scales) if base.reference == "image" else 1
    voxel = 1.0
    if base.position_unit == "mm":
        voxel = float(np.median([typical_voxel(refiner.shape, refiner.spacing) for refiner in refiners]))
    idle = ["smoothness_sigma"] * (base.smoothness_weight == 0)
    if base.reference == "none" or base.appearance_weight == 0:
        idle += ["appearance_weight", "position_sigma", "feature_sigma"]
    ranges = {}
    for name, wide in _WIDE.items():
        if name in fixed or name in idle:
            continue
        if name == "feature_sigma":
            units = base.intensity_scales if base.feature_unit == "raw" and base.intensity_scales else [1] * channels
            for channel, unit in enumerate(units):
                ranges[f"{name}_{channel}"] = _PAPER if paper else wide.times(unit * math.sqrt(channels))
        elif paper:
            ranges[name] = _PAPER_ITERATIONS if name == "iterations" else _PAPER
        else:
            ranges[name] = wide.times(voxel) if name.endswith("sigma") else wide
    if not ranges:
        raise ValueError("Every setting of the CRF was given, so there is nothing to search. Leave some out.")
    return Space(base, ranges)


def _with_units(
    refiners: Sequence[Refiner], given: RefineSettings, in_millimetres: bool, paper: bool
) -> RefineSettings:
    """Nothing may be left for `refine` to choose, as it would choose for each case anew."""
    reference = refiners[0].reference(given)
    on_image = reference == "image"
    return replace(
        given,
        reference=reference,
        position_unit=given.position_unit or ("mm" if in_millimetres and not paper else "voxels"),
        feature_unit=(given.feature_unit or ("raw" if given.feature_sigma else "sd")) if on_image else None,
        voxel_size=_medians([refiner.spacing for refiner in refiners]) if in_millimetres else None,
        intensity_scales=_medians([refiner.scales for refiner in refiners]) if on_image else None,
    )


def _medians(rows: Sequence[np.ndarray]) -> tuple[float, ...]:
    return tuple(map(rounded, np.median(rows, axis=0).tolist()))


def rounded(value: float) -> float:
    """To the digits that a person reading the settings can use."""
    return float(f"{value:.4g}")
