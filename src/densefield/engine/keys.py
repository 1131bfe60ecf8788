"""The permutohedral lattice's geometry, and integer keys for its vertices that never collide.

D features are lifted into the plane of D+1 coordinates that sum to zero (Adams, Baek and Davis, 2010).
The whole parts of a point's coordinates, its cell, are the first corner of its simplex. Lowering them by one,
from the smallest fraction to the largest, walks round the other corners, and the gaps between the fractions
are the corners' weights. A key is linear in the cell, so each step through the lattice adds a constant to it.

Every back end plans its keys here, so this module imports neither Numba nor torch.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

# Grid points often lie exactly between two simplices. Rounding coordinates to this fraction of a cell
# keeps the last bit of a sum from choosing between them, so that every back end builds the same lattice.
# Beyond about a million sigmas float64 is coarser than this, and they may differ at a few points.
SUBDIVISIONS = 2.0**30
MAX_VERTICES = 2**29

# The usual scale, which pydensecrf has, matches the Gaussian's variance, but the lattice's kernel has a
# flatter top. From 2% to 4% narrower, its worst error in benchmarks/filter_error.py falls below 3%.
_NARROWING = 1.03
_WORD_CAPACITY = 2**62
# Up to here float64 places a point to a millionth of a sigma.
_LARGEST_FEATURE = 1e9
# A simplex reaches one layer of vertices beyond a point, along any feature. The rest covers rounding.
_MARGIN = 1.01
# Layers and keys are counted in whole parts of this many to one, since floats would lose the last digits.
_PARTS = 1024
# In sigmas from the origin. Further out, pydensecrf's 16-bit keys have overflowed, so there is nothing to match.
_FURTHEST_IN_FLOAT32 = 2**15
_FLOAT32_EPSILON = 2.0**-23


@dataclass(frozen=True)
class KeyLayout:
    """How to embed one batch of points. A key has W int64 words, as many as the data need.

    A cell's key is `origin_key + item · item_step − Σ cell[i] · axis_steps[i]`, in arithmetic that wraps round.
    Keys of one word sort by item, then by the first feature, then the second, and so on.
    """

    lift: np.ndarray  # (D+1, D): features to coordinates, in cells
    origin_key: np.ndarray  # (W,)
    item_step: np.ndarray  # (W,): the change from one item of the batch to the next
    axis_steps: np.ndarray  # (D+1, W): the change to the neighbour along each lattice axis
    size: int | None  # with one word, every vertex's and neighbour's key lies in range(size)
    first_key: int = 0  # and the first item's vertices have the `item_step` keys from this one
    # (D,) for a classic lattice that is embedded in float32: each feature's factor, with a cell D+1 wide
    float32_scales: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))


def plan_keys(bounds: np.ndarray, batch: int, classic: bool = False, x_first: bool = False) -> KeyLayout:
    """Size the keys from `bounds`, (2, D), each feature's least and greatest value. See `has_huge_features` first.

    A `classic` lattice is pydensecrf's, vertex for vertex. It is not narrowed, and its coordinates are rounded as
    there: the last bit chooses a point's simplex, and even a corner of no weight carries its neighbours' blur.

    With `x_first`, the features begin with an image's x and y. Keys then sort by y before x, as the pixels do.
    """
    dimensions = bounds.shape[1]
    narrowing = 1.0 if classic else _NARROWING
    lift = _lift(dimensions, narrowing)
    furthest = math.hypot(*np.abs(bounds).max(0).tolist())
    if not classic or furthest >= _FURTHEST_IN_FLOAT32:
        return _lay_out(lift, bounds, batch, x_first)

    # Rounding in float32 can carry a point out of the box.
    slack = (dimensions + 3) ** 1.5 * _FLOAT32_EPSILON * furthest
    layout = _lay_out(lift, bounds + np.array([[-slack], [slack]]), batch, x_first)
    return replace(layout, float32_scales=_float32_scales(dimensions))


def has_huge_features(bounds: np.ndarray) -> bool:
    """Whether features within these bounds must go through `close_gaps`. It refuses those that are not finite."""
    if not np.isfinite(bounds).all():
        raise ValueError("The features overflow once divided by their sigmas: use larger sigmas.")
    return bool(np.abs(bounds).max() > _LARGEST_FEATURE)


def close_gaps(features: np.ndarray) -> np.ndarray:
    """Shrink the empty stretches of huge (B, D, N) features to a width that still no weight crosses, in float64."""
    features = features.astype(np.float64, order="C")
    # The blur reaches further in more dimensions, about √(D+1) sigmas times a small constant.
    widest_gap = 16 * math.sqrt(features.shape[1] + 1)
    for feature in features.reshape(-1, features.shape[2]):
        if np.abs(feature).max() <= _LARGEST_FEATURE:
            continue
        order = feature.argsort()
        levels = feature[order]
        with np.errstate(over="ignore"):
            gaps = np.diff(levels, prepend=levels[0])
        feature[order] = np.minimum(gaps, widest_gap).cumsum()
    return features


def output_scale(dimensions: int) -> float:
    """The factor that brings the row sums near a Gaussian's of height one (Krähenbühl and Koltun's constant)."""
    return 1 / (1 + 2.0**-dimensions)


def check_vertex_count(count: int) -> None:
    if count > MAX_VERTICES:
        raise ValueError(
            f"The lattice needs more than {MAX_VERTICES:,} vertices: use larger sigmas or a smaller image."
        )


@cache
def _lift(dimensions: int, narrowing: float) -> np.ndarray:
    """An orthogonal basis of the plane, scaled so that splat, blur and slice together have a sigma near one."""
    order = np.arange(1, dimensions + 1)
    basis = np.triu(np.ones((dimensions + 1, dimensions)))
    basis[order, order - 1] = -order
    return basis * narrowing * math.sqrt(2 / 3) / np.sqrt(order * (order + 1))


@cache
def _float32_scales(dimensions: int) -> np.ndarray:
    """The lift's first row times D+1, rounded twice as pydensecrf's is."""
    order = np.arange(1, dimensions + 1)
    length = float(np.float32(math.sqrt(2 / 3) * (dimensions + 1)))
    return (1 / np.sqrt(order * (order + 1)) * length).astype(np.float32)


def _lay_out(lift: np.ndarray, bounds: np.ndarray, batch: int, x_first: bool) -> KeyLayout:
    """Mixed-radix keys that fit the features' box tightly, though the lattice's own axes are oblique to it.

    The lift is triangular, so vertices that agree in the features before j lie in evenly spaced layers along
    feature j. With the digits yⱼ = cell[j] − cell[j+1], a vertex's layer is uⱼ = yⱼ + uⱼ₋₁ · j/(j+1). So the key
    Σ strideⱼ · yⱼ is also Σ gainⱼ · uⱼ, and it names one vertex if each gain exceeds all that the later features
    can add.

    With `x_first`, the first two digits are 2y₁ + y₀ and −y₁ instead. Their layers are 2u₁ and u₀/2.
    """
    dimensions = bounds.shape[1]
    layer_bounds = (bounds * lift[0] * np.arange(2, dimensions + 2)).T.tolist()
    # One more for a neighbour.
    layer_bounds = [(low - _MARGIN, high + _MARGIN + 1) for low, high in layer_bounds]
    if x_first:
        (x_low, x_high), (y_low, y_high) = layer_bounds[:2]
        layer_bounds[:2] = (2 * y_low, 2 * y_high), (x_low / 2, x_high / 2)
    strides = np.zeros((dimensions + 1, dimensions + 2), np.int64)  # by word and digit, with a zero at each end
    word = stride = 0
    reach = lowest = 0  # in parts of a key, rounded outwards
    for feature in reversed(range(dimensions)):
        low, high = layer_bounds[feature]
        first_layer = math.floor(low * _PARTS)
        layers = math.ceil(high * _PARTS) - first_layer
        if (reach + _PARTS) * (layers + _PARTS) > _WORD_CAPACITY * _PARTS**2:
            word += 1
            stride = reach = 0
        # The gain is this stride less a share of the last one. Here both are times the divisor.
        divisor = feature + 2
        carried = stride * (feature + 1)
        if x_first and feature == 1:  # on whose layer no later one depends
            carried = 0
        if x_first and feature == 0:  # a half of its layer is in the next, and a third in the one after
            divisor = 6
            third_stride = int(strides[word, 3])
            carried = 3 * stride + 2 * third_stride
        stride = (reach * divisor + carried * _PARTS) // (divisor * _PARTS) + 1
        strides[word, feature + 1] = stride
        gain = stride * divisor - carried
        reach += layers * gain // divisor + 1
        lowest += first_layer * gain // divisor
    item_stride = reach // _PARTS + 1
    if item_stride * batch > _WORD_CAPACITY:
        word += 1
        item_stride = 1
    if x_first:
        if word > 0:  # such keys are hashed, and their order is lost anyway
            return _lay_out(lift, bounds, batch, x_first=False)
        strides[0, 2] = 2 * strides[0, 1] - strides[0, 2]  # back to y₁'s, as y₀'s is the first digit's

    # Kernels are compiled for each word count, so it is rounded up to a power of two.
    words = 1 << word.bit_length()
    axis_steps = np.zeros((dimensions + 1, words), np.int64)
    axis_steps[:, : word + 1] = (strides[word::-1, :-1] - strides[word::-1, 1:]).T
    item_step = np.zeros(words, np.int64)
    item_step[0] = item_stride
    origin_key = np.zeros(words, np.int64)
    if words > 1:
        return KeyLayout(lift, origin_key, item_step, axis_steps, size=None)

    longest_step = int(np.abs(axis_steps).max())
    origin_key[0] = (longest_step - lowest // _PARTS + 2**63) % 2**64 - 2**63  # wrapped round into int64
    size = item_stride * batch + 2 * longest_step + 1
    return KeyLayout(lift, origin_key, item_step, axis_steps, size, first_key=longest_step)
