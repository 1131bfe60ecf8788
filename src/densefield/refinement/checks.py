"""Check that a prediction's values fit its kind, and find the label that each of its classes stands for.

Each part of the prediction is summarised on its own, and the checks look only at the merged summaries. So their verdict
and their message do not depend on how it was cut.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from densefield.images.label_codes import as_code, listed
from densefield.images.lazy import InMemory
from densefield.refinement.axes import MOST_CLASSES, ROUNDING, ClassSums, holds_classes, sum_along
from densefield.refinement.options import Kind, UnaryOptions
from densefield.refinement.unary import full_scale_of, unknown_code

# Whole numbers that take no more values than this could be labels.
_FEW_LABELS = 4
_SAMPLED_VALUES = 1024
_MOST_COUNTED_VALUES = 2**16


@dataclass(frozen=True)
class ValueSummary:
    """What the checks need to know of a prediction or a part of it. What its kind does not need keeps its default.

    Attributes:
        invalid: How many values are NaN or infinite. If there are any, nothing else is measured.
        invalid_voxels: The first voxel that has such a value, in each part.
        distinct: The different values of a label map, or enough of a foreground channel's to tell it from one.
        sums: Those of the voxels over their channels.
        may_have_classes_last: Whether it is empty, or sums to one along its last axis and not along its first.
        is_certain: Whether every probability is 0 or 1. Only then are the next two measured.
    """

    dtype: np.dtype
    invalid: int = 0
    invalid_voxels: tuple[tuple[int, ...], ...] = ()
    low: float = math.inf
    high: float = -math.inf
    distinct: frozenset[float] = frozenset()
    has_fractions: bool = False
    sums: ClassSums = field(default_factory=ClassSums)
    may_have_classes_last: bool = False
    is_certain: bool = False
    has_foreground: bool = False
    has_background: bool = False

    def merge(self, other: "ValueSummary") -> "ValueSummary":
        distinct = self.distinct
        if len(distinct) < _MOST_COUNTED_VALUES:
            distinct |= other.distinct
        return ValueSummary(
            dtype=self.dtype,
            invalid=self.invalid + other.invalid,
            invalid_voxels=self.invalid_voxels + other.invalid_voxels,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            distinct=distinct,
            has_fractions=self.has_fractions or other.has_fractions,
            sums=self.sums.merge(other.sums),
            may_have_classes_last=self.may_have_classes_last and other.may_have_classes_last,
            is_certain=self.is_certain and other.is_certain,
            has_foreground=self.has_foreground or other.has_foreground,
            has_background=self.has_background or other.has_background,
        )


def merged(summaries: Sequence[ValueSummary]) -> ValueSummary:
    return reduce(ValueSummary.merge, summaries)


def summarize_values(values: np.ndarray, origin: Sequence[int], kind: Kind, options: UnaryOptions) -> ValueSummary:
    """Summarise a part, (C, *S), that starts at the voxel `origin` of its prediction."""
    _check_real("The prediction", values)
    invalid = _count_invalid(values)
    if invalid:
        is_invalid = ~np.isfinite(values).all(0)
        voxel = np.add(origin, np.unravel_index(is_invalid.argmax(), is_invalid.shape))
        return ValueSummary(values.dtype, invalid=invalid, invalid_voxels=(tuple(voxel.tolist()),))

    summary = ValueSummary(values.dtype, low=values.min(), high=values.max())
    if kind == "labels":
        return replace(summary, distinct=_distinct_values(values))
    if kind == "logits":
        return _summarize_logits(summary, values)
    if len(values) == 1:
        return _summarize_foreground(summary, values[0], options)
    return _summarize_probabilities(summary, values)


def check_prediction(
    summary: ValueSummary, shape: tuple[int, ...], kind: Kind, options: UnaryOptions
) -> tuple[int, ...]:
    """Check a prediction of `shape`, (C, *S), and return the label of each class, the background first."""
    if summary.invalid:
        where = f", such as at voxel {min(summary.invalid_voxels)}"
        raise _invalid_values("The prediction", summary.invalid, math.prod(shape), where)
    if shape[0] > MOST_CLASSES:
        raise ValueError(
            f"The prediction has shape {shape}, which would be {shape[0]} classes; the limit is "
            f"{MOST_CLASSES}. The classes come first, and one foreground channel is (1, *space)."
        )
    named_values = tuple(as_code(label) for label in options.label_values or ())
    if kind == "labels":
        return _check_labels(summary, shape, named_values, options)

    if kind == "logits":
        _check_logits(summary, shape)
    elif shape[0] == 1:
        _check_foreground(summary, options.full_scale)
    else:
        _check_probabilities(summary, shape)
    classes = max(shape[0], 2)
    if named_values and len(named_values) != classes:
        raise ValueError(f"label_values is {listed(named_values)}, but the prediction has {classes} classes.")
    if summary.is_certain and summary.has_foreground and summary.has_background:
        warnings.warn(
            "every probability is 0 or 1, which leaves the CRF nothing to decide. For a label map, set kind to labels.",
            stacklevel=2,
        )
    return named_values or tuple(range(classes))


def check_image(image: np.ndarray) -> None:
    _check_real("The image", image)
    invalid = _count_invalid(image)
    if invalid:
        raise _invalid_values("The image", invalid, image.size)


def _check_real(name: str, values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf" or values.size == 0:
        raise ValueError(f"{name} has dtype {values.dtype} and shape {values.shape}; expected some real numbers.")


def _count_invalid(values: np.ndarray) -> int:
    if values.dtype.kind != "f":
        return 0
    return values.size - int(np.count_nonzero(np.isfinite(values)))


def _invalid_values(name: str, count: int, total: int, where: str = "") -> ValueError:
    return ValueError(
        f"{name} has NaN or infinite values in {count:,} of {total:,} places{where}. "
        "Replace them, for example with numpy.nan_to_num."
    )


def _distinct_values(values: np.ndarray) -> frozenset[float]:
    # Labels come in long runs, so it pays to sort only the first value of each.
    flat = values.ravel(order="K")
    run_values = flat[1:][flat[1:] != flat[:-1]]
    distinct = np.union1d(flat[:1], np.unique(run_values))
    return frozenset(distinct[:_MOST_COUNTED_VALUES].tolist())


def _summarize_logits(summary: ValueSummary, logits: np.ndarray) -> ValueSummary:
    """Logits that go below zero cannot be probabilities or labels, and nearly all do."""
    if summary.low < 0:
        return summary
    if len(logits) == 1:
        return replace(summary, has_fractions=bool((logits % 1).any()))
    return replace(summary, sums=ClassSums.of(sum_along(logits, 0)))


def _summarize_foreground(summary: ValueSummary, foreground: np.ndarray, options: UnaryOptions) -> ValueSummary:
    if foreground.dtype.kind != "f":
        # A sample nearly always shows that there are more than a few.
        distinct = _distinct_values(foreground.flat[:: foreground.size // _SAMPLED_VALUES + 1])
        if len(distinct) <= _FEW_LABELS:
            distinct = _distinct_values(foreground)
        summary = replace(summary, distinct=distinct)
    is_positive = foreground > 0
    if (is_positive & (foreground < full_scale_of(foreground.dtype, options.full_scale))).any():
        return summary
    return _as_certain(summary, is_positive)


def _summarize_probabilities(summary: ValueSummary, probabilities: np.ndarray) -> ValueSummary:
    sums = ClassSums.of(sum_along(probabilities, 0))
    if _is_empty(summary):
        may_have_classes_last = True
    else:
        may_have_classes_last = not sums.are_equal and holds_classes(InMemory(probabilities), probabilities.ndim - 1)
    summary = replace(summary, sums=sums, may_have_classes_last=may_have_classes_last)

    is_positive = probabilities > 0
    if np.count_nonzero(is_positive) > np.count_nonzero(is_positive.any(0)):  # some voxel has two possible classes
        return summary
    return _as_certain(summary, np.logical_or.reduce(is_positive[1:]))


def _as_certain(summary: ValueSummary, is_foreground: np.ndarray) -> ValueSummary:
    return replace(
        summary, is_certain=True, has_foreground=bool(is_foreground.any()), has_background=not is_foreground.all()
    )


def _is_empty(summary: ValueSummary) -> bool:
    return summary.low == summary.high == 0


def _check_logits(summary: ValueSummary, shape: tuple[int, ...]) -> None:
    is_foreground = shape[0] == 1
    are_from_zero_to_one = 0 <= summary.low < summary.high <= 1
    if are_from_zero_to_one and (is_foreground or summary.sums.are_equal) and math.prod(shape[1:]) > 1:
        raise ValueError("kind is logits, but these are probabilities from 0 to 1. Set kind to probabilities.")
    if is_foreground and summary.low == 0 < summary.high and not summary.has_fractions:
        raise ValueError("kind is logits, but these are whole numbers from 0 up, like labels. Set kind to labels.")


def _check_foreground(summary: ValueSummary, full_scale: float | None) -> None:
    low = float(summary.low)
    high = float(summary.high)
    scale = full_scale_of(summary.dtype, full_scale)
    is_out_of_range = low < -ROUNDING * scale or high > (1 + ROUNDING) * scale
    # On the type's own scale, labels or percentages would all come out as background.
    is_scale_unclear = False
    if summary.dtype.kind != "f" and not full_scale and high > 0:
        may_be_labels = low == 0 and len(summary.distinct) <= _FEW_LABELS
        is_scale_unclear = high < scale / 2 or scale == 1 or may_be_labels
    if is_out_of_range or is_scale_unclear:
        raise ValueError(
            f"The prediction holds {summary.dtype} values from {low:g} to {high:g}, which do not look like "
            f"probabilities from 0 to {scale:g}. Set kind to labels or logits, or give the value that means 1 as "
            "full_scale."
        )


def _check_probabilities(summary: ValueSummary, shape: tuple[int, ...]) -> None:
    if summary.low < -ROUNDING:
        raise ValueError(
            f"The prediction goes down to {summary.low:g}, so it is not probabilities. Set kind to logits?"
        )
    if summary.sums.are_equal or _is_empty(summary):
        return
    if summary.may_have_classes_last:
        raise ValueError(
            f"The prediction has shape {shape}, and sums to one along its last axis. "
            "The classes must come first: use numpy.moveaxis(prediction, -1, 0)."
        )
    raise ValueError(
        f"The prediction's {shape[0]} channels sum to between {summary.sums.lowest:.3g} and "
        f"{summary.sums.highest:.3g}, but probabilities sum to one. Include the background as the first channel; "
        "pass multilabel=True to `refine` for masks that may overlap; give a foreground volume as (1, z, y, x); "
        "or set kind to logits or labels."
    )


def _check_labels(
    summary: ValueSummary, shape: tuple[int, ...], named_values: tuple[int, ...], options: UnaryOptions
) -> tuple[int, ...]:
    if shape[0] != 1:
        raise ValueError(f"The prediction has {shape[0]} channels, but a label map has one. Check its kind.")
    present = sorted(summary.distinct)
    if len(present) > MOST_CLASSES or any(value % 1 for value in present):
        count = f"{len(present):,}"
        if len(present) >= _MOST_COUNTED_VALUES:
            count = f"at least {_MOST_COUNTED_VALUES:,}"
        raise ValueError(
            f"The prediction holds {count} different values from {summary.low:g} to {summary.high:g}, but a "
            f"label map holds up to {MOST_CLASSES} whole numbers. Check its kind."
        )
    known = [int(value) for value in present if value != unknown_code(options)]
    # The background comes first, as it does among channels.
    values = named_values or tuple(sorted(known, key=lambda value: value != 0))
    unlisted = sorted(set(known) - set(values))
    if unlisted:
        raise ValueError(f"The label map holds {listed(unlisted)}, which are not among label_values, {listed(values)}.")
    if len(known) < min(len(present), 2):
        raise ValueError(
            f"Apart from the unknown {options.unknown}, the label map holds only {known or 'that'}, so the result "
            "would be constant. Label some voxels of each class, the background too."
        )
    if len(values) > 1 and options.confidence is not None and options.confidence * len(values) <= 1:
        raise ValueError(
            f"confidence is {options.confidence}, no better than a guess among {len(values)} labels. Raise it."
        )
    return values
