"""Holds some cases out of training."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from densefield.datasets.fingerprint import Fingerprint
from densefield.datasets.splits import kept_together
from densefield.workflows.training.settings import TrainingSettings

_MOST_VALIDATION_CASES = {2: 64, 3: 32}


def choose_validation(cases: Sequence[Fingerprint], settings: TrainingSettings) -> tuple[str, ...]:
    """Draw whole subjects, with any copies of their images, and never take a label's last case from training."""
    if settings.validation_share == 0:
        return ()
    wanted = min(max(1, round(settings.validation_share * len(cases))), _MOST_VALIDATION_CASES[len(cases[0].shape)])
    groups = kept_together({case.name: (case.subject, case.digest) for case in cases})
    labels = {case.name: case.structures.keys() for case in cases}
    cases_left = Counter(value for values in labels.values() for value in values)
    chosen: list[str] = []
    for index in np.random.default_rng(settings.seed).permutation(len(groups)):
        held = Counter(value for name in groups[index] for value in labels[name])
        # The first must hold foreground, since Dice on empty cases alone cannot rank models.
        informative = bool(chosen) or len(held) > 1
        fits = len(chosen) < wanted and len(chosen) + len(groups[index]) <= max(wanted, len(cases) / 2)
        if fits and informative and all(cases_left[value] > count for value, count in held.items()):
            chosen += groups[index]
            cases_left -= held
    return tuple(sorted(chosen))
