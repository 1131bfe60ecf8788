"""How sure a model is of each label, with no reference: the Dice of where it is certain against where it is possible.

Networks are too sure of themselves for the soft Dice of their probabilities, which hardly moves as a scan is degraded.
Each class is tallied alone, so tiles can be added up.
"""

import numpy as np

_LEVELS = (0.001, 0.5, 0.999)  # possible, likely and certain
TALLY_LENGTH = len(_LEVELS)
_LIKELY_WEIGHT = 0.02  # which orders the cases of a model that is certain of nothing


def tally(probabilities: np.ndarray) -> list[int]:
    """Count the voxels at which one class is possible, likely and certain."""
    return [int(np.count_nonzero(probabilities > level)) for level in _LEVELS]


def confidence(tallies: np.ndarray) -> list[float]:
    """From (classes, 3) tallies. Of a class that is nowhere possible, the model is wholly sure."""
    possible, likely, certain = np.transpose(tallies)
    slack = _LIKELY_WEIGHT * likely + (possible == 0)
    return ((2 * certain + slack) / (certain + possible + slack)).tolist()
