"""What the search may vary, between which bounds, and which settings it tries next.

Whatever the user has set stays as it is. A batch of trials depends only on the seed and the trials before it, so a
search can resume.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from densefield.refinement.defaults import typical_voxel
from densefield.refinement.options import FeatureUnit, PositionUnit, RefineSettings
from densefield.refinement.refiner import Refiner, with_iterations

Parameters = dict[str, float]


class Range(NamedTuple):
    low: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(self.low * factor, self.high * factor)


# Drawn uniformly, in voxels and standard deviations. For CT the paper takes θβ in Hounsfield units: feature_unit="raw".
_PAPER_RANGE = Range(0.1, 10)
_PAPER_ITERATIONS = Range(1, 5)
# Searched on a logarithmic scale. Position sigmas are in typical voxels, and θβ in probability or standard deviations.
_OPTUNA_RANGES = {
    "appearance_weight": Range(0.03, 30),
    "position_sigma": Range(0.5, 20),
    "feature_sigma": Range(0.05, 10),
    "smoothness_weight": Range(0.03, 30),
    "smoothness_sigma": Range(0.3, 12),
    "iterations": Range(1, 10),
}

_WIDEST_IN_STRIDES = 4  # for predictions that were upsampled

# Building a lattice costs about as much as using it once. More trials on each would leave the sigmas too few.
_PAPER_TRIALS_ON_LATTICE = 5
_OPTUNA_TRIALS_ON_LATTICE = 2
_PAPER_BATCH = 20
_OPTUNA_BATCH = 8
_RANDOM_AT_FIRST = 32


@dataclass(frozen=True)
class Trial:
    parameters: Parameters
    score: float


@dataclass(frozen=True)
class Space:
    """`ranges` has a `feature_sigma_0`, `feature_sigma_1` and so on for the channels. `base` holds all the rest."""

    base: RefineSettings
    ranges: dict[str, Range]

    @property
    def lattice_names(self) -> list[str]:
        """The parameters on which trials must agree to share a lattice."""
        return [name for name in self.ranges if name.startswith(("position_sigma", "feature_sigma"))]

    def settings(self, parameters: Parameters) -> RefineSettings:
        values: dict = {name: value for name, value in parameters.items() if not name.startswith("feature_sigma")}
        feature_sigmas = tuple(parameters[name] for name in self.ranges if name.startswith("feature_sigma"))
        if feature_sigmas:
            values["feature_sigma"] = feature_sigmas
        return replace(self.base, **values)


def plan_space(
    refiners: Sequence[Refiner], settings: RefineSettings, fixed: Collection[str], in_millimetres: bool, *, paper: bool
) -> Space:
    """The space of all that acts on these cases and is not `fixed`, with the `paper`'s ranges or with ours."""
    if not settings.use_crf:
        raise ValueError("use_crf is what tune finds out. Leave it out.")
    base = _with_units(refiners, settings, in_millimetres, paper)
    voxel = 1.0
    if base.position_unit == "mm":
        voxel = float(np.median([typical_voxel(refiner.shape, refiner.spacing) for refiner in refiners]))
    stride = float(np.median([refiner.stride for refiner in refiners]))
    if stride > 1 and base.balance is None and not paper:
        base = replace(base, balance=1.0)
    left_out = {*fixed, *_without_effect(base)}

    ranges = {}
    for name, bounds in _OPTUNA_RANGES.items():
        if name in left_out:
            continue
        if name == "feature_sigma":
            units = _feature_units(base)
            for channel, unit in enumerate(units):  # distances grow as the root of the number of channels
                ranges[f"{name}_{channel}"] = bounds.times(unit * math.sqrt(len(units)))
        elif name.endswith("sigma"):
            widest = max(bounds.high, _WIDEST_IN_STRIDES * stride)
            ranges[name] = Range(bounds.low, widest).times(voxel)
        else:
            ranges[name] = bounds
    if not ranges:
        raise ValueError("Every setting of the CRF was given, so there is nothing to search. Leave some out.")
    if paper:
        for name in ranges:
            ranges[name] = _PAPER_ITERATIONS if name == "iterations" else _PAPER_RANGE
    return Space(base, ranges)


def _with_units(
    refiners: Sequence[Refiner], settings: RefineSettings, in_millimetres: bool, paper: bool
) -> RefineSettings:
    """Settle the reference and the units, which `refine` would otherwise choose for each case anew."""
    default_position_unit: PositionUnit = "mm" if in_millimetres and not paper else "voxels"
    base = replace(
        with_iterations(settings),
        reference=refiners[0].reference(settings),
        position_unit=settings.position_unit or default_position_unit,
        feature_unit=None,
        voxel_size=None,
        intensity_scales=None,
    )
    if in_millimetres:
        base = replace(base, voxel_size=_medians([refiner.spacing for refiner in refiners]))
    if base.reference == "image":
        default_feature_unit: FeatureUnit = "raw" if settings.feature_sigma else "sd"
        scales = _medians([refiner.scales for refiner in refiners])
        base = replace(base, feature_unit=settings.feature_unit or default_feature_unit, intensity_scales=scales)
    return base


def _without_effect(settings: RefineSettings) -> list[str]:
    """The parameters of the kernels that the user has turned off."""
    names = []
    if settings.smoothness_weight == 0:
        names.append("smoothness_sigma")
    if settings.reference == "none" or settings.appearance_weight == 0:
        names += ["appearance_weight", "position_sigma", "feature_sigma"]
    return names


def _feature_units(base: RefineSettings) -> Sequence[float]:
    """For each θβ, the size of a standard deviation in its unit. The posterior has one θβ for all its classes."""
    if not base.intensity_scales:
        return [1]
    if base.feature_unit == "raw":
        return base.intensity_scales
    return [1] * len(base.intensity_scales)


def _medians(rows: Sequence[np.ndarray]) -> tuple[float, ...]:
    return tuple(rounded(median) for median in np.median(rows, axis=0).tolist())


def rounded(value: float) -> float:
    """Round to the digits that a person reading the settings can use."""
    return float(f"{value:.4g}")


def paper_batch(space: Space, done: Sequence[Trial], seed: int) -> list[Parameters]:
    """Draw the next trials uniformly. The paper calls its search a grid, but values like its 6.39 lie on none."""
    batch = []
    for number in range(len(done), len(done) + _PAPER_BATCH):
        trial_generator = np.random.default_rng([seed, number, 0])
        lattice_generator = np.random.default_rng([seed, number // _PAPER_TRIALS_ON_LATTICE, 1])
        parameters: Parameters = {}
        for name, (low, high) in space.ranges.items():
            if name == "iterations":
                parameters[name] = int(trial_generator.integers(int(low), int(high), endpoint=True))
            elif name in space.lattice_names:
                parameters[name] = rounded(lattice_generator.uniform(low, high))
            else:
                parameters[name] = rounded(trial_generator.uniform(low, high))
        batch.append(parameters)
    return batch


def optuna_batch(space: Space, done: Sequence[Trial], seed: int, sign: int) -> list[Parameters]:
    """Ask Optuna's tree-structured Parzen estimator for the next trials. Times `sign`, a higher score is better."""
    import optuna

    distributions: dict[str, optuna.distributions.BaseDistribution] = {}
    for name, (low, high) in space.ranges.items():
        if name == "iterations":
            distributions[name] = optuna.distributions.IntDistribution(int(low), int(high), log=True)
        else:
            distributions[name] = optuna.distributions.FloatDistribution(rounded(low), rounded(high), log=True)

    # A batch that was cut short is drawn again from its start, so that more trials only add to fewer.
    done_in_batch = len(done) % _OPTUNA_BATCH
    earlier = done[: len(done) - done_in_batch]
    batch_seed = int(np.random.SeedSequence([seed, len(earlier)]).generate_state(1)[0])
    sampler = optuna.samplers.TPESampler(seed=batch_seed, n_startup_trials=_RANDOM_AT_FIRST)
    with _quiet_optuna():
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for trial in earlier:
            study.add_trial(
                optuna.create_trial(params=trial.parameters, distributions=distributions, value=sign * trial.score)
            )
        batch: list[Parameters] = []
        for number in range(_OPTUNA_BATCH):
            if number % _OPTUNA_TRIALS_ON_LATTICE != 0:
                study.enqueue_trial({name: batch[-1][name] for name in space.lattice_names})
            suggestion = study.ask(distributions).params
            parameters = {name: rounded(suggestion[name]) for name in space.ranges}
            if "iterations" in parameters:
                parameters["iterations"] = suggestion["iterations"]  # which must stay an integer
            batch.append(parameters)
    return batch[done_in_batch:]


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
