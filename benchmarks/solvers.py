"""One workload's CRF in densefield and in pydensecrf.

Both start from arrays in memory and end with probabilities. pydensecrf and the drop-in are handed their features
ready made, while the layer's time includes making them and checking its input.
"""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from workloads import APPEARANCE_WEIGHT, ITERATIONS, SMOOTHNESS_WEIGHT, Workload

import densefield


def as_layer(workload: Workload) -> tuple[densefield.DenseCRF, torch.Tensor, torch.Tensor | None]:
    """The layer, and its logits and image."""
    crf = densefield.DenseCRF(
        len(workload.logits),
        reference="posterior" if workload.image is None else "image",
        appearance_weight=APPEARANCE_WEIGHT,
        position_sigma=workload.position_sigma,
        feature_sigma=workload.feature_sigma,
        smoothness_weight=SMOOTHNESS_WEIGHT,
        smoothness_sigma=workload.smoothness_sigma,
        iterations=ITERATIONS,
    )
    image = None if workload.image is None else torch.from_numpy(workload.image)[None]
    return crf, torch.from_numpy(workload.logits)[None], image


def with_densefield(workload: Workload) -> Callable[[], np.ndarray]:
    crf, logits, image = as_layer(workload)
    return torch.no_grad()(lambda: crf(logits, image).softmax(1)[0].numpy())


def with_pydensecrf(workload: Workload) -> Callable[[], np.ndarray]:
    from pydensecrf import densecrf  # here, so that benchmarks that do without it need no C++ compiler

    return through_interface(densecrf, workload)


def through_interface(densecrf: ModuleType, workload: Workload) -> Callable[[], np.ndarray]:
    """pydensecrf's calls, on its own `densecrf` module or on the drop-in's."""
    classes = len(workload.logits)
    kernels = [
        (workload.features(), APPEARANCE_WEIGHT),
        (workload.positions() / workload.smoothness_sigma, SMOOTHNESS_WEIGHT),
    ]
    energy = -workload.logits.reshape(classes, -1)

    def run() -> np.ndarray:
        crf = densecrf.DenseCRF(energy.shape[1], classes)
        crf.setUnaryEnergy(energy)
        for features, weight in kernels:
            crf.addPairwiseEnergy(features, compat=weight, normalization=densecrf.NORMALIZE_AFTER)
        return np.asarray(crf.inference(ITERATIONS)).reshape(workload.logits.shape)

    return run
