"""The CRF's options, as training, refining, tuning and a stored model share them.

`crf.kernel.build_kernels` turns them into kernels.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from densefield.options.base import Options, check_choice

Reference = Literal["posterior", "image", "features"]
Normalization = Literal["mean", "symmetric", "none"]
Compatibility = Literal["learned", "potts"]
Weights = Literal["diagonal", "full"]
Backend = Literal["numba", "triton", "torch", "exact"]


def check_backend(backend: Backend | None) -> None:
    check_choice("backend", backend, (*get_args(Backend), None))


@dataclass(frozen=True, kw_only=True)
class KernelOptions(Options):
    """The appearance and smoothness kernels. Whatever is None is chosen from the data.

    Parameters
    ----------
    appearance_weight
        How hard voxels that are near and look alike pull towards one label, in logits (ω1).
    position_sigma
        The reach of that pull (θα): one number, or one for each axis.
    feature_sigma
        How different they may look (θβ): one number, or one for each channel.
    smoothness_weight
        How hard neighbours pull, whatever they look like (ω2).
    smoothness_sigma
        The reach of that pull (θγ): one number, or one for each axis.
    """

    appearance_weight: float | None = None
    position_sigma: tuple[float, ...] | None = None
    feature_sigma: tuple[float, ...] | None = None
    smoothness_weight: float | None = None
    smoothness_sigma: tuple[float, ...] | None = None

    _RANGES: ClassVar = {"appearance_weight": "not negative", "smoothness_weight": "not negative"}


@dataclass(frozen=True, kw_only=True)
class LearningOptions(Options):
    """What a CRF learns when it is trained with a network.

    Parameters
    ----------
    learn_sigmas
        Train the sigmas too.
    compatibility
        How the classes act on each other: learned, or fixed as the Potts model.
    reference_gradient
        Let the gradient flow into the map that the CRF compares.
    """

    learn_sigmas: bool = False
    compatibility: Compatibility = "learned"
    reference_gradient: bool = False
