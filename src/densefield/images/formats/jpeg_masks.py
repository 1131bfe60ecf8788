"""Give a mask that was saved as JPEG its few levels back.

JPEG keeps flat areas to within a grey level or two, and adds ripples along edges. So the flat areas tell the levels,
and each pixel takes the nearest. A rim of a few pixels between two levels passes for their blend, and is lost.
"""

from pathlib import Path

import numpy as np

_MOST_LEVELS = 8
# The rest are in grey levels.
_FLAT_RANGE = 4
_RIPPLE = 32  # which levels must exceed between them
_STRAY = 72  # further from every level than ripples go
_FLAT_ERROR = 6
_MOST_MEAN_ERROR = 12
# Files must agree on a level even where it is off by a little.
_USUAL_LEVELS = np.array([0, 64, 85, 128, 170, 192, 255])
_FLAT_SIDE = 5
_PEAK = 0.8
_BLEND_SIDE = 9
_MOST_TEXTURED = 0.2  # of the blocks, which a smoothed edge may have touched
_BLOCK_SIDE = 8
# JPEG keeps brightness at every pixel, and hue only at every second one.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_CHROMA_WEIGHT = 0.4


def restore_levels(pixels: np.ndarray, path: Path) -> np.ndarray:
    """Return uint8 (C, y, x) `pixels` with each at its level, or refuse them if they have no such levels."""
    colours = pixels.astype(np.float32)
    levels = _find_levels(colours, path)
    errors = np.full(colours.shape[1:], np.inf, np.float32)
    restored = np.empty_like(pixels)
    for level in levels:
        distances = _distances(colours, level)
        restored[:, distances < errors] = level[:, None]
        errors = np.minimum(errors, distances)

    has_faint_levels = len(levels) == 1 and np.ptp(pixels, axis=(1, 2)).any()
    if has_faint_levels or errors.mean() > _MOST_MEAN_ERROR or not _keeps_flat_blocks(colours, restored):
        raise _no_levels_error(path)
    return restored


def _keeps_flat_blocks(colours: np.ndarray, restored: np.ndarray) -> bool:
    """Whether the blocks that have one level are as bright as it and have no texture, as JPEG would leave them."""

    def blocks(picture: np.ndarray) -> np.ndarray:
        luma = picture[0] if len(picture) == 1 else np.tensordot(_LUMA, picture, 1)
        rows, columns = (size // _BLOCK_SIDE for size in luma.shape)
        whole = luma[: rows * _BLOCK_SIDE, : columns * _BLOCK_SIDE].reshape(rows, _BLOCK_SIDE, columns, _BLOCK_SIDE)
        return whole.swapaxes(1, 2).reshape(-1, _BLOCK_SIDE**2)

    levels = blocks(restored)
    errors = (blocks(colours) - levels)[np.ptp(levels, axis=1) == 0]
    is_textured = np.ptp(errors, axis=1) > _FLAT_RANGE
    is_shifted = np.abs(errors.mean(1)) > 2 * _FLAT_ERROR
    return not is_shifted.any() and is_textured.sum() <= _MOST_TEXTURED * len(errors)


def _find_levels(colours: np.ndarray, path: Path) -> list[np.ndarray]:
    from scipy import ndimage  # which takes a while to import

    levels: list[np.ndarray] = []
    is_flat = ndimage.morphological_gradient(colours, size=(1, _FLAT_SIDE, _FLAT_SIDE)).max(0) <= _FLAT_RANGE
    errors = np.full(is_flat.shape, np.inf, np.float32)
    levels_nearby = np.zeros(is_flat.shape, np.uint8)
    while len(levels) <= _MOST_LEVELS:
        is_new = is_flat & (errors > _RIPPLE)
        is_stray = (errors > _STRAY) & (levels_nearby < 2)  # between two levels it is their blend
        if is_new.any():
            level = _nearest_usual(_commonest(colours[:, is_new]))
        elif is_stray.any():
            # A thin or small structure has no flat area, ripples all over, and is dimmed.
            is_stray &= errors >= np.quantile(errors[is_stray], _PEAK)
            level = _level_of_strays(np.median(colours[:, is_stray], axis=1), path)
            if any(np.array_equal(level, known) for known in levels):
                return levels
        else:
            return levels
        levels.append(level)
        distances = _distances(colours, level)
        levels_nearby += ndimage.maximum_filter(distances <= _RIPPLE, _BLEND_SIDE)
        errors = np.minimum(errors, distances)
    raise _no_levels_error(path)


def _commonest(colours: np.ndarray) -> np.ndarray:
    shape = (256,) * len(colours)
    codes, counts = np.unique(np.ravel_multi_index(tuple(colours.astype(int)), shape), return_counts=True)
    return np.array(np.unravel_index(codes[counts.argmax()], shape))


def _level_of_strays(colour: np.ndarray, path: Path) -> np.ndarray:
    """Such a colour is too rough to be told from any but a few levels."""
    is_middle = np.abs(colour - 128) <= _RIPPLE
    is_end = np.minimum(colour, 255 - colour) <= _STRAY
    is_grey = np.ptp(colour) <= _FLAT_ERROR
    if not (is_end | (is_middle & is_grey)).all():
        raise _no_levels_error(path)
    return np.where(is_middle, 128, 255 * (colour > 128)).astype(np.uint8)


def _nearest_usual(level: np.ndarray) -> np.ndarray:
    usual = _USUAL_LEVELS[np.abs(level[:, None] - _USUAL_LEVELS).argmin(1)]
    return np.where(np.abs(usual - level) <= _FLAT_ERROR, usual, np.rint(level)).astype(np.uint8)


def _distances(colours: np.ndarray, level: np.ndarray) -> np.ndarray:
    differences = colours - level[:, None, None]
    if len(colours) == 1:
        return np.abs(differences[0])
    luma = np.tensordot(_LUMA, differences, 1)
    return np.hypot(luma, _CHROMA_WEIGHT * np.linalg.norm(differences - luma, axis=0))


def _no_levels_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} is compressed as JPEG, which changes label values. They can be restored only in a mask of up to "
        f"{_MOST_LEVELS} levels that are far apart, such as 0 and 255, and this is none. Export it again from its "
        "source, as PNG."
    )
