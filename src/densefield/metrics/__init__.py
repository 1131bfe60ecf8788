"""How well a predicted label map matches its reference, in 2D and 3D."""

from densefield.metrics.case import score_case

__all__ = ["score_case"]
