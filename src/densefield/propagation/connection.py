"""How well each voxel is connected to each label's strokes: the cost of the cheapest path from them.

A step costs its length and the contrast that it crosses. It costs more where the voxel does not look like the label.
All of that is divided by the distance to the other labels' strokes. So those strokes are walls, a gap in one is hard
to pass, and the costs have no scale: along a line, their difference is the log-odds of a random walker.
"""

from typing import Any

import numpy as np

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.runtime import kernel
from densefield.propagation.features import Features
from densefield.propagation.strokes import Strokes

# The costs are in voxels of length. This is that of the mean contrast under the strokes.
_CONTRAST_COST = 5.0
_LEAST_CONTRAST = 0.002
_UNLIKENESS_COST = 18.0
_WALL_DISTANCE = 1.0
# Each round follows a path through one more U-turn, so a spiral is not followed to its end.
_ROUNDS = 2
_UNREACHED = 1e30


def path_costs(features: Features, strokes: Strokes, appearance: np.ndarray) -> np.ndarray:
    """Return (classes, N) costs, less the lowest at each voxel, from the (classes, N) probabilities by appearance."""
    costs = np.empty_like(appearance)
    scales = np.ones_like(appearance)
    # A first search, blind to appearance, gives the distances that scale the second.
    _find_paths(features, strokes, appearance, 0.0, scales, costs)

    nearest = np.full(costs.shape[1], np.inf, np.float32)
    second_nearest = nearest.copy()
    for distance in costs:
        np.minimum(second_nearest, np.maximum(nearest, distance), out=second_nearest)
        np.minimum(nearest, distance, out=nearest)
    for distance, scale in zip(costs, scales, strict=True):
        to_other_labels = np.where(distance == nearest, second_nearest, nearest)
        to_other_labels += _WALL_DISTANCE
        np.reciprocal(to_other_labels, out=scale)

    _find_paths(features, strokes, appearance, _UNLIKENESS_COST, scales, costs)
    costs -= costs.min(0)
    return costs


def _find_paths(
    features: Features,
    strokes: Strokes,
    appearance: np.ndarray,
    unlikeness_cost: float,
    scales: np.ndarray,
    costs: np.ndarray,
) -> None:
    """Fill `costs` with those of the cheapest paths between face neighbours."""
    costs.fill(_UNREACHED)
    costs[strokes.classes, strokes.voxels] = 0
    axes = len(features.shape)
    usual_contrast = features.contrast.reshape(axes, -1)[np.argmin(features.steps), strokes.sample].mean()
    prices = np.float32(_CONTRAST_COST / (usual_contrast + _LEAST_CONTRAST)), np.float32(unlikeness_cost)

    # The kernel takes a picture as a volume of one slice.
    shape = features.shape
    steps = features.steps
    if axes == 2:
        shape = (1, *shape)
        steps = (1.0, *steps)
    fields = [field.reshape(-1, *shape) for field in (costs, appearance, scales, features.contrast)]
    _sweep(len(costs), *fields, np.array(steps, np.float32), prices, _ROUNDS)


@kernel
def _sweep(
    label: int,
    thread: int,
    costs: Any,
    appearance: Any,
    scales: Any,
    contrast: Any,
    steps: Any,
    prices: Any,
    rounds: int,
) -> None:
    """Go through the rows forwards and then backwards. Unlike Dijkstra's heap, that takes linear time."""
    _, depth, height, _ = costs.shape
    cost = costs[label]
    for turn in range(2 * rounds):
        is_forwards = turn % 2 == 0
        for slices_done in range(depth):
            z, last_z = _place(slices_done, depth, is_forwards)
            for rows_done in range(height):
                y, last_y = _place(rows_done, height, is_forwards)
                row = cost[z, y], appearance[label, z, y], scales[label, z, y]
                if slices_done > 0:
                    _enter_row(row, cost[last_z, y], contrast[0, max(z, last_z), y], steps[0], prices)
                if rows_done > 0:
                    _enter_row(row, cost[z, last_y], contrast[-2, z, max(y, last_y)], steps[1], prices)
                _run_along_row(row, contrast[-1, z, y], steps[2], prices)


@inlined
def _place(done: int, length: int, is_forwards: bool) -> tuple[int, int]:
    """The index that a sweep has come to, and the one that it came from."""
    if is_forwards:
        return done, done - 1
    return length - 1 - done, length - done


@inlined
def _step_cost(contrast: Any, length: Any, likeness: Any, scale: Any, prices: Any) -> Any:
    contrast_cost, unlikeness_cost = prices
    one = np.float32(1)
    return scale * (contrast_cost * contrast + length * (one + unlikeness_cost * (one - likeness)))


@inlined
def _enter_row(row: Any, neighbours: Any, contrast: Any, length: Any, prices: Any) -> None:
    cost, likeness, scale = row
    for x in range(len(cost)):
        cost[x] = min(cost[x], neighbours[x] + _step_cost(contrast[x], length, likeness[x], scale[x], prices))


@inlined
def _run_along_row(row: Any, contrast: Any, length: Any, prices: Any) -> None:
    """Run to the right and to the left at once, so that neither waits for its own last step."""
    cost, likeness, scale = row
    last = np.uint64(len(cost) - 1)  # unsigned indices need no check for negative ones
    one = np.uint64(1)
    from_left = cost[0]
    from_right = cost[last]
    for done in range(last):
        x = np.uint64(done) + one
        from_left = min(cost[x], from_left + _step_cost(contrast[x], length, likeness[x], scale[x], prices))
        cost[x] = from_left
        x = last - x
        from_right = min(cost[x], from_right + _step_cost(contrast[x + one], length, likeness[x], scale[x], prices))
        cost[x] = from_right
