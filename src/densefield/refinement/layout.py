"""Logits sum to nothing in particular, so only their shape and their look can show that an axis is misplaced."""

import numpy as np

_FEW, _MANY = 4, 8
_SAMPLED_VOXELS = 4096


def check_logits_layout(logits: np.ndarray, *, axes_are_named: bool) -> None:
    """For (C, *S) logits that no image's grid confirms."""
    first, *middle, last = logits.shape
    if last < min(middle) and _FEW * last <= first:
        doubt = "have their classes last. They must come first: use numpy.moveaxis(logits, -1, 0)"
    elif axes_are_named:
        return
    elif logits.ndim == 4 and first == 1 and 1 < middle[0] <= _FEW < min(middle[1], last):
        doubt = "have a batch axis. Drop it"
    elif logits.ndim == 3 and first >= _MANY and _run_smoothly(logits):
        doubt = "be one foreground volume. Give that as (1, z, y, x)"
    else:
        return
    raise ValueError(f"The logits have shape {logits.shape} and seem to {doubt}. If not, give the image, to settle it.")


def check_not_two_volumes(logits: np.ndarray, image: np.ndarray) -> None:
    if logits.ndim == 3 and logits.shape == image.shape and len(logits) > _FEW:
        raise ValueError(
            f"The logits and the image both have shape {logits.shape}. Give a foreground volume as (1, z, y, x). "
            f"If these are {len(logits)} classes, give the image with its channels last."
        )


def _run_smoothly(logits: np.ndarray) -> bool:
    """Neighbouring slices are more alike than distant ones, and neighbouring classes are not."""
    flat = logits.reshape(len(logits), -1)
    sample = flat[:, :: flat.shape[1] // _SAMPLED_VOXELS + 1].astype(float)
    with np.errstate(all="ignore"):
        near, far = (np.median(np.square(sample[step:] - sample[:-step]).mean(1)) for step in (1, len(logits) // 3))
    return bool(near < far / 2)
