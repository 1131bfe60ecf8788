"""Everything about a trained model but its weights: the content of model.json."""

from dataclasses import dataclass
from typing import Literal

from densefield.crf import Kernel
from densefield.datasets.preprocessing import Preprocessing
from densefield.filtering import Normalization
from densefield.networks import UNetSettings

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class CRFSettings:
    """The CRF as training began. Its learned weights and compatibility are stored with the network's."""

    kernels: tuple[Kernel, ...]
    iterations: int
    normalize: Normalization = "mean"
    position_unit: str
    feature_unit: Literal["probability", "normalised intensity"] | None


@dataclass(frozen=True, kw_only=True)
class Description:
    """Class i of the network is the label `label_values[i]`. The first is the background."""

    format_version: int = FORMAT_VERSION
    channel_names: tuple[str, ...]
    label_values: tuple[int, ...]
    label_names: tuple[str, ...]
    preprocessing: Preprocessing
    patch_size: tuple[int, ...]
    network: UNetSettings
    crf: CRFSettings | None

    def __post_init__(self) -> None:
        network, preprocessing = self.network, self.preprocessing
        counts = {
            "channels": {network.in_channels, len(self.channel_names), len(preprocessing.normalization)},
            "labels": {network.num_classes, len(self.label_values), len(self.label_names)},
            "axes": {len(network.kernel_sizes[0]), len(self.patch_size), len(preprocessing.spacing)},
        }
        for name, found in counts.items():
            if len(found) > 1:
                raise ValueError(f"its parts disagree on the number of {name}")
        if min(*self.patch_size, *preprocessing.spacing, *network.filters) <= 0:
            raise ValueError("its patch size, spacing and filters must be above zero")
