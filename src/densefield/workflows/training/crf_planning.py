"""Chooses the kernels that a CRF starts from."""

import numpy as np

from densefield.crf.kernel import Kernel, Reference, one_each
from densefield.datasets.preprocessing import Preprocessing
from densefield.saved.description import CRFConfig, ImageUnit
from densefield.workflows.training.settings import TrainingSettings

_REFERENCES: dict[str, Reference] = {"posterior": "posterior", "intensity": "image"}
_FEATURE_SIGMAS = {"probability": 0.3, "normalised intensity": 0.5, "grey levels": 30.0, "raw intensity": 30.0}
_IMAGE_UNITS: dict[str, ImageUnit] = {"8-bit": "grey levels", "raw": "raw intensity"}


def plan_crf(
    thinnest: float, labels: int, preprocessing: Preprocessing, spacing: np.ndarray, settings: TrainingSettings
) -> CRFConfig:
    """`thinnest` is the radius of the thinnest label, in the unit of `spacing`."""
    image_unit = _IMAGE_UNITS.get(preprocessing.normalization[0].kind, "normalised intensity")
    finest = float(spacing.min())
    reach = min(max(thinnest, 2 * finest), 8 * finest)
    kernels = [Kernel(weight=settings.smoothness_weight, position_sigma=settings.smoothness_sigma or reach / 4)]
    if settings.crf != "spatial":
        reference = _REFERENCES.get(settings.crf, "features")
        unit = image_unit if reference == "image" else "probability"
        appearance = Kernel(
            reference=reference,
            weight=settings.appearance_weight,
            position_sigma=settings.position_sigma or reach,
            feature_sigma=settings.feature_sigma or _FEATURE_SIGMAS[unit],
        )
        kernels.insert(0, appearance)
    # The layer would only say so when the warm-up is over.
    for kernel in settings.kernels or kernels:
        name = "position_sigma" if kernel.reference or settings.kernels else "smoothness_sigma"
        one_each(name, kernel.position_sigma, len(spacing), "axis")
        if kernel.reference == "image":
            one_each("feature_sigma", kernel.feature_sigma, len(preprocessing.normalization), "channel")
        elif kernel.reference:
            one_each("feature_sigma", kernel.feature_sigma, labels, "label")
    return CRFConfig(
        kernels=settings.kernels or tuple(kernels),
        iterations=settings.iterations,
        compatibility=settings.compatibility,
        weights=settings.kernel_weights,
        learn_sigmas=settings.learn_sigmas,
        reference_gradient=settings.reference_gradient,
        position_unit="voxels" if preprocessing.spacing is None else preprocessing.unit or "header units",
        image_unit=image_unit,
    )
