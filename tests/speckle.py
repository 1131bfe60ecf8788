"""Made-up predictions with known errors."""

import numpy as np


def ball(shape):
    """A label map with one ellipsoid, off the centre so that no flip or swap of axes leaves it as it is."""
    offsets = [
        (index - (0.42 + 0.06 * axis) * size) / (0.3 * size)
        for axis, (index, size) in enumerate(zip(np.indices(shape), shape, strict=True))
    ]
    return (sum(offset**2 for offset in offsets) < 1).astype(np.uint8)


def speckled(truth, classes=2, *, wrong=0.1, confidence=0.6, seed=0):
    """Probabilities that give `confidence` to one label, which is `wrong` at that share of the voxels."""
    generator = np.random.default_rng(seed)
    shift = generator.integers(1, classes, truth.shape) * (generator.random(truth.shape) < wrong)
    chosen = np.stack([(truth + shift) % classes == label for label in range(classes)])
    return np.where(chosen, confidence, (1 - confidence) / (classes - 1)).astype(np.float32)


def noisy_image(truth, channels=1, seed=0):
    """Of 8-bit grey levels."""
    noise = np.random.default_rng(seed).normal(0, 12, (channels, *truth.shape))
    return (80 + 80 * truth + noise).clip(0, 255).astype(np.uint8)
