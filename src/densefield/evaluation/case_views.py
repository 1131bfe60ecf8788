"""Label maps as they were scored, ready to be drawn over their scan."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from densefield.images.label_codes import members_of
from densefield.metrics.case import Protocol, as_scored
from densefield.reports.overlays import CaseView


def with_only_scored(view: CaseView, labels: Collection[int], protocol: Protocol) -> CaseView:
    """Turn whatever no metric counts into background, so that it is not marked as an error."""
    labels = {member for label in labels for member in members_of(label)}
    shown_labels = list(labels)
    if view.ignore_label is not None:
        shown_labels.append(view.ignore_label)
    background = np.min_scalar_type(view.background).type(view.background)

    def clear_unscored(label_map: np.ndarray) -> np.ndarray:
        scored, _ = as_scored(label_map, view.truth, protocol, view.ignore_label)
        return np.where(np.isin(scored, shown_labels, kind="sort"), scored, background)

    return replace(
        view,
        truth=clear_unscored(view.truth),
        predictions={title: clear_unscored(label_map) for title, label_map in view.predictions.items()},
        label_names={label: name for label, name in view.label_names.items() if label in labels},
    )
