"""What a user may set for training. It imports no torch, because the command line's help is made from it."""

import math
from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

DEFAULT_MINUTES = 30.0


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """Whatever is None is chosen from the data and the budget.

    Parameters
    ----------
    crf
        What the CRF compares between voxels: the network's own probabilities, the image, or position alone.
    minutes
        The time budget. It is 30 if there is no limit on steps either.
    steps
        Train for this many steps. With the same seed, it gives the same model on the same CPU.
    seed
        Decides the validation cases, the starting weights and the patches.
    filters
        Filters at the U-Net's first level. Each deeper level has twice as many.
    levels
        The most levels that the U-Net may have.
    norm
        Normalisation inside the U-Net. 'group' is one group of all the filters.
    patch_size
        Voxels in a patch, slowest axis first (inferior-superior, posterior-anterior, left-right).
    spacing
        The voxel size to resample to, in the same order.
    batch_size
        Patches in a step.
    learning_rate
        The highest learning rate of the U-Net.
    mirror
        Flip patches along every axis. Leave it off when labels depend on a side or direction.
    validation_share
        The share of cases kept out of training, to choose the best model.
    patience
        Stop after this many validations in a row without improvement.
    warm_up
        The share of the budget for which the U-Net trains alone, before the CRF is attached.
    iterations
        Mean-field iterations of the CRF.
    appearance_weight
        The starting weight of the CRF's appearance kernel.
    smoothness_weight
        The starting weight of the CRF's smoothness kernel.
    position_sigma
        The reach of the appearance kernel, in the images' unit of length.
    feature_sigma
        Its width in probability or in normalised intensity.
    smoothness_sigma
        The reach of the smoothness kernel, in the images' unit of length.
    """

    crf: Literal["posterior", "intensity", "spatial", "none"] = "posterior"
    minutes: float | None = None
    steps: int | None = None
    seed: int = 0
    filters: int | None = None
    levels: int | None = None
    norm: Literal["instance", "batch", "group"] = "instance"
    patch_size: tuple[int, ...] | None = None
    spacing: tuple[float, ...] | None = None
    batch_size: int = 2
    learning_rate: float = 3e-3
    mirror: bool = False
    validation_share: float = 0.15
    patience: int = 10
    warm_up: float = 0.7
    iterations: int = 3
    appearance_weight: float = 1.0
    smoothness_weight: float = 1.0
    position_sigma: float | None = None
    feature_sigma: float | None = None
    smoothness_sigma: float | None = None

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for name, value in vars(self).items():
            if name in ("crf", "norm"):
                choices = get_args(hints[name])
                valid, rule = value in choices, f"one of {', '.join(choices)}"
            elif value is None or name == "mirror":
                continue
            elif name in ("validation_share", "warm_up"):
                valid, rule = 0 <= value < 1, "a share from 0 up to, but not including, 1"
            elif name in ("seed", "appearance_weight", "smoothness_weight"):
                valid, rule = 0 <= value < 2**63, "zero or more"
            else:
                numbers = value if isinstance(value, tuple) else (value,)
                valid, rule = all(0 < number < math.inf for number in numbers), "a finite number above zero"
            if not valid:
                raise ValueError(f"{name} is {value!r}; expected {rule}.")

    @property
    def seconds(self) -> float:
        """The time limit, which is infinite when only steps are given."""
        if self.minutes is None:
            return math.inf if self.steps else 60 * DEFAULT_MINUTES
        return 60 * self.minutes
