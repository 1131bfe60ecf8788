"""Find the logits in what other libraries' networks return, and put others in their place."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Place = str | int | None
"""A key or an attribute, the index of a head, or None for a result that is the logits."""

_USUAL_NAMES = ("out", "logits")  # torchvision's, and transformers'


def find_logits(result: Any, image: Tensor, asked_for: Place) -> Place:
    if isinstance(result, Tensor):
        # With deep supervision, MONAI's DynUNet stacks its heads on the second axis, but only while it trains.
        is_stack = result.ndim == image.ndim + 1 and result.shape[3:] == image.shape[2:]
        return int(asked_for or 0) if is_stack else None
    if asked_for is not None:
        candidates: list[Place] = [asked_for]
    elif isinstance(result, Mapping) and len(result) == 1:
        candidates = list(result)
    else:
        candidates = list(_USUAL_NAMES)
        if isinstance(result, (list, tuple)):
            candidates.append(0)
    for place in candidates:
        if isinstance(_member(result, place), Tensor):
            return place
    names = f" with {', '.join(map(str, result))}" if isinstance(result, Mapping) else ""
    raise TypeError(
        f"The network returned a {type(result).__name__}{names}, which has no tensor at "
        f"{' or '.join(map(repr, candidates))}. Name the logits with WithCRF(..., output=)."
    )


def logits_at(result: Any, place: Place) -> Tensor:
    if place is None:
        return result
    if isinstance(result, Tensor):
        return result.select(1, int(place))
    return _member(result, place)


def with_logits(result: Any, place: Place, logits: Tensor) -> Any:
    """Return a copy of `result` that has `logits` at `place`."""
    if place is None:
        return logits
    if isinstance(result, Tensor):
        return torch.select_scatter(result, logits, 1, int(place))
    if isinstance(result, Mapping):
        members = {**result, place: logits}
        if all(isinstance(key, str) for key in members):
            return type(result)(**members)
        return members
    if isinstance(result, (list, tuple)):
        heads = list(result)
        if hasattr(result, "_fields"):  # a named tuple
            heads[result._fields.index(place) if isinstance(place, str) else place] = logits
            return type(result)(*heads)
        heads[int(place)] = logits
        return type(result)(heads)
    changed = copy.copy(result)
    object.__setattr__(changed, str(place), logits)  # which a frozen dataclass allows too
    return changed


def _member(result: Any, place: Place) -> Any:
    if isinstance(result, Mapping):
        return result.get(place)
    if isinstance(place, str):
        return getattr(result, place, None)
    if isinstance(result, (list, tuple)) and place is not None and -len(result) <= place < len(result):
        return result[place]
    return None
