"""Which settings to try next. A batch depends only on the seed and the trials before it, so a search can resume."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from densefield.tuning.space import Parameters, Space, rounded

# Building a lattice costs about as much as using it once. More trials on each would leave the sigmas too few.
_PAPER_TRIALS_ON_LATTICE, _PAPER_BATCH = 5, 20
_OPTUNA_TRIALS_ON_LATTICE, _OPTUNA_BATCH = 2, 8
_RANDOM_AT_FIRST = 32


@dataclass(frozen=True)
class Trial:
    parameters: Parameters
    score: float


def paper_batch(space: Space, done: Sequence[Trial], seed: int) -> list[Parameters]:
    """Uniform draws. The paper calls its search a grid, but its values, such as 6.39 and 4.09, lie on none."""
    batch = []
    for number in range(len(done), len(done) + _PAPER_BATCH):
        own = np.random.default_rng([seed, number, 0])
        shared = np.random.default_rng([seed, number // _PAPER_TRIALS_ON_LATTICE, 1])
        parameters: Parameters = {}
        for name, (low, high) in space.ranges.items():
            if name == "iterations":
                parameters[name] = int(own.integers(int(low), int(high), endpoint=True))
            else:
                parameters[name] = rounded((shared if name in space.lattice_names else own).uniform(low, high))
        batch.append(parameters)
    return batch


def optuna_batch(space: Space, done: Sequence[Trial], seed: int, sign: int) -> list[Parameters]:
    """From Optuna's tree-structured Parzen estimator."""
    import optuna
    from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

    distributions: dict[str, BaseDistribution] = {
        name: IntDistribution(int(low), int(high), log=True)
        if name == "iterations"
        else FloatDistribution(rounded(low), rounded(high), log=True)
        for name, (low, high) in space.ranges.items()
    }
    # A batch that was cut short is drawn again from its start, so that more trials only add to fewer.
    begun = len(done) % _OPTUNA_BATCH
    done = done[: len(done) - begun]
    own_seed = int(np.random.SeedSequence([seed, len(done)]).generate_state(1)[0])
    sampler = optuna.samplers.TPESampler(seed=own_seed, n_startup_trials=_RANDOM_AT_FIRST)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(sampler=sampler, direction="maximize")
        study.add_trials(
            optuna.create_trial(params=trial.parameters, distributions=distributions, value=sign * trial.score)
            for trial in done
        )
        batch: list[Parameters] = []
        for number in range(_OPTUNA_BATCH):
            if number % _OPTUNA_TRIALS_ON_LATTICE:
                study.enqueue_trial({name: batch[-1][name] for name in space.lattice_names})
            drawn = study.ask(distributions).params
            batch.append({name: drawn[name] if name == "iterations" else rounded(drawn[name]) for name in space.ranges})
        return batch[begun:]
    finally:
        optuna.logging.set_verbosity(verbosity)
