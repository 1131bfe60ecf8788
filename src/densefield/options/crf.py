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
        How far voxels that look alike pull on each other (θα), in millimetres, or voxels if no size is known.
        Give one number, or one for each axis. By default it is chosen from the data.
    feature_sigma
        How different two voxels may look and still pull on each other (θβ), in intensity or probability.
        Give one number, or one for each channel. By default it is chosen from the data.
    smoothness_weight
        How hard neighbours pull towards one label, whatever they look like, in logits (ω2).
    smoothness_sigma
        How far neighbours pull, whatever they look like (θγ), in millimetres, or voxels if no size is known.
        Give one number, or one for each axis. By default it is chosen from the data.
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
        Train the CRF's sigmas, which otherwise keep their starting values.
    compatibility
        How each class pulls on the others: learned, or fixed so that a class pulls only towards itself (potts).
    reference_gradient
        Also train the network through the probabilities or features by which the CRF compares voxels.
    """

    learn_sigmas: bool = False
    compatibility: Compatibility = "learned"
    reference_gradient: bool = False
