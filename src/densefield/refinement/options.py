"""What a user may set for refining, in the groups of the command's help. Whatever is None is chosen from the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from densefield.options.base import Label, Options
from densefield.options.crf import KernelOptions, Normalization

Kind = Literal["probabilities", "logits", "labels"]
PositionUnit = Literal["mm", "voxels"]
FeatureUnit = Literal["raw", "sd"]

USUAL_ITERATIONS = 3

# Far above any useful value, and far below what overflows a logit.
_HEAVIEST = 1e6
_MOST_ITERATIONS = 1000


@dataclass(frozen=True, kw_only=True)
class UnaryOptions(Options):
    """How to read the prediction.

    Parameters
    ----------
    confidence
        For labels: the probability that a voxel's label is right. By default 0.9.
    unknown
        For labels: the value of voxels that have none. 0 is the background unless you name it here.
    label_values
        The label that each channel stands for, the background first. By default 0, 1, 2 and so on.
    full_scale
        For probabilities: the value that means 1. By default 255 in 8-bit files and 65535 in 16-bit ones.
    threshold
        The foreground probability at which the prediction is undecided, before the CRF.
    """

    confidence: float | None = None
    unknown: Label | None = None
    label_values: tuple[Label, ...] | None = None
    full_scale: float | None = None
    threshold: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("confidence", "threshold"):
            probability = getattr(self, name)
            if probability is not None and probability >= 1:
                raise ValueError(f"{name} is {probability!r}; expected a probability between 0 and 1.")
        values = self.label_values
        if not values:
            return
        has_repeats = len(set(values)) < len(values)
        if len(values) < 2 or has_repeats or self.unknown in values:
            raise ValueError(
                f"label_values is {list(values)}; expected two or more different labels, none of them the unknown one."
            )


@dataclass(frozen=True, kw_only=True)
class RefineCRFOptions(KernelOptions):
    """The CRF.

    Parameters
    ----------
    iterations
        Mean-field iterations. By default 3, or 8 for a coarse prediction.
    balance
        From 0 to 1: how much of the appearance kernel's pull is taken back where nearness alone explains it. At 1, a
        wide kernel no longer wears down small structures. By default 1 for a coarse prediction, and else 0.
    reference
        What the appearance kernel compares. 'auto' is the image or, without one, the prediction's own probabilities.
    position_unit
        The unit of the position and smoothness sigmas. By default that of the spacing, or voxels without one.
    feature_unit
        The unit of the feature sigma on an image: its own values (the default), or each channel's standard deviation.
    normalize
        How each kernel's sum is normalised. 'symmetric' is pydensecrf's default.
    use_crf
        tune turns this off where the CRF does not help. The labels are then the prediction's own.
    """

    iterations: int | None = None
    balance: float | None = None
    reference: Literal["auto", "image", "posterior", "none"] = "auto"
    position_unit: PositionUnit | None = None
    feature_unit: FeatureUnit | None = None
    normalize: Normalization = "mean"
    use_crf: bool = True

    _RANGES: ClassVar = {"iterations": "not negative", "balance": "not negative"}

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = {
            "appearance_weight": _HEAVIEST,
            "smoothness_weight": _HEAVIEST,
            "iterations": _MOST_ITERATIONS,
            "balance": 1,
        }
        for name, limit in limits.items():
            value = getattr(self, name)
            if value is not None and value > limit:
                raise ValueError(f"{name} is {value!r}; expected at most {limit:,.0f}.")


@dataclass(frozen=True, kw_only=True)
class RefineSettings(RefineCRFOptions, UnaryOptions):
    """All that a settings file can hold. The last three describe the cases that `tune` saw.

    Attributes:
        channel_names: Those of the files or folders that gave one channel each.
        voxel_size: Their median spacing, in millimetres.
        intensity_scales: Their median standard deviation in each channel, in the images' own values.
    """

    channel_names: tuple[str, ...] | None = None
    voxel_size: tuple[float, ...] | None = None
    intensity_scales: tuple[float, ...] | None = None

    def check_channel_order(self, names: Sequence[str]) -> None:
        """Refuse the tuned channels in another order, since each has a sigma of its own, by position.

        Other names may mean anything, so they pass.
        """
        tuned = [name.lower() for name in self.channel_names or ()]
        names = [name.lower() for name in names]
        if tuned != names and sorted(tuned) == sorted(names):
            raise ValueError(
                f"The settings were tuned on the channels {', '.join(tuned)}, in that order, but these are "
                f"{', '.join(names)}. Reorder the images, or the file's channel_names and its numbers for each."
            )
