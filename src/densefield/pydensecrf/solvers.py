"""Which of the engine's loops runs an inference."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from densefield.engine import mean_field, potts
from densefield.engine.lattice import ArrayLattice
from densefield.engine.mean_field import ArrayFilter
from densefield.engine.softmax import softmax
from densefield.pydensecrf.terms import NormalizationType, build_filter

# Up to here the fused loop is faster, which shares the points between the threads, and not the labels.
_FEW_LABELS = 5
# On small lattices it stays so up to here, from where leaving out unlikely labels gains more.
_FEW_LABELS_ON_SMALL_LATTICES = 25
# But it launches more kernels, which on fewer points take longer than their work.
_FEW_POINTS = 2**11


def infer(
    logits: np.ndarray,
    filters: Sequence[ArrayFilter],
    matrices: Sequence[np.ndarray],
    steps: int,
    start: np.ndarray | None,
) -> np.ndarray:
    """Q after some steps, as (labels, points). The arguments are those of `mean_field.infer`."""
    if steps == 0 or not filters:
        return softmax(logits[0])
    _load_both_loops(len(filters))
    mixing = np.array(matrices)
    if start is not None or not mean_field.is_diagonal(mixing) or _is_fused_loop_faster(logits, filters):
        return mean_field.infer(logits, filters, mixing, steps, start)[0]
    return potts.infer(logits, filters, mixing.diagonal(axis1=1, axis2=2), steps)[0]


def _is_fused_loop_faster(logits: np.ndarray, filters: Sequence[ArrayFilter]) -> bool:
    _, labels, points = logits.shape
    if points <= _FEW_POINTS:
        return False
    vertices = sum(blur.operator.vertex_count for blur in filters if isinstance(blur.operator, ArrayLattice))
    if vertices < points / 2:
        return labels <= _FEW_LABELS_ON_SMALL_LATTICES
    return labels <= _FEW_LABELS


@cache
def _load_both_loops(kernels: int) -> None:
    """Have both compiled at the first call, so that no later number of labels must wait for the other."""
    one_point = np.zeros((1, 2, 1), np.float32)
    filters = [build_filter(one_point[0], NormalizationType.NORMALIZE_SYMMETRIC)] * kernels
    mean_field.infer(one_point, filters, np.zeros((kernels, 2, 2), np.float32), 1)
    potts.load_kernels(one_point, filters)
