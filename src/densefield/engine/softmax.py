"""The softmax of a result. Unlike the kernels' own, it keeps the smallest probabilities."""

import numpy as np

from densefield.engine.threads import for_blocks


def softmax(logits: np.ndarray) -> np.ndarray:
    """Turn (C, *S) logits into probabilities."""
    result = np.empty(logits.shape, logits.dtype)

    def fill(block: slice) -> None:
        part = result[:, block]
        with np.errstate(over="ignore", under="ignore"):
            np.subtract(logits[:, block], logits[:, block].max(0), out=part)
            np.exp(part, out=part)
            part /= part.sum(0)

    for_blocks(fill, logits.shape[1], logits.size)
    return result


def sigmoid(odds: np.ndarray) -> np.ndarray:
    """Turn (M, *S) log-odds into probabilities, in place."""

    def fill(block: slice) -> None:
        for mask in odds[block]:
            with np.errstate(over="ignore", under="ignore"):
                np.exp(np.negative(mask, out=mask), out=mask)
                mask += 1
                np.reciprocal(mask, out=mask)

    for_blocks(fill, len(odds), odds.size)
    return odds
