"""Positions and image channels over their sigmas. They are divided in float32, to get pydensecrf's last bits."""

from collections.abc import Sequence

import numpy as np


def positions(shape: Sequence[int]) -> list[np.ndarray]:
    """Each axis's indices, ready to broadcast."""
    return list(np.indices(shape, np.float32, sparse=True))


def over_sigmas(fields: Sequence[np.ndarray], sigmas: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """(D, N) features from D finite fields that broadcast to `shape`."""
    features = np.empty((len(fields), *shape), np.float32)
    try:
        with np.errstate(all="raise", under="ignore"):
            for feature, field, sigma in zip(features, fields, sigmas.astype(np.float32), strict=True):
                np.divide(field.astype(np.float32, copy=False), sigma, out=feature)
    except FloatingPointError:
        raise ValueError(
            f"With sigmas of {sigmas.tolist()} the features overflow float32: use sigmas on the scale of the image."
        ) from None
    return features.reshape(len(fields), -1)
