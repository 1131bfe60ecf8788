"""Everything about a trained model but its weights: the content of model.json."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, PlainSerializer

from densefield.crf.kernel import Kernel
from densefield.datasets.cases import ChannelFiles
from densefield.datasets.inputs import InputSpec
from densefield.images.image import Colour, Image
from densefield.images.label_codes import COLOURS, as_code, as_drawn, as_label
from densefield.networks.settings import NetworkSettings
from densefield.options.crf import LearningOptions, Normalization, Weights
from densefield.preprocessing.pipeline import Preprocessing

FORMAT_VERSION = 2

ImageUnit = Literal["normalised intensity", "grey levels", "raw intensity"]
_StoredLabel = Annotated[int, BeforeValidator(as_code), PlainSerializer(as_label)]


@dataclass(frozen=True, kw_only=True)
class CRFConfig(LearningOptions):
    """The CRF as training began. What it has learned is stored with the network's weights."""

    kernels: tuple[Kernel, ...]
    iterations: int
    normalize: Normalization = "mean"
    weights: Weights = "diagonal"
    position_unit: str
    # Of θβ on the image. On the posterior or a feature level, it is in probability.
    image_unit: ImageUnit = "normalised intensity"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Class i of the network is the label `label_values[i]`. The first is the background.

    `palette` has the colour in which the label maps showed each. The last three say how the files held the image.
    """

    format_version: int = FORMAT_VERSION
    channel_names: tuple[str, ...]
    label_values: tuple[_StoredLabel, ...]
    label_names: tuple[str, ...]
    preprocessing: Preprocessing
    patch_size: tuple[int, ...]
    network: NetworkSettings
    crf: CRFConfig | None
    palette: tuple[Colour, ...] | None = None
    channel_files: ChannelFiles = "one"
    file_names: tuple[str, ...] = ()
    axes: str | None = None

    def __post_init__(self) -> None:
        network, preprocessing = self.network, self.preprocessing
        counts = {
            "channels": {network.in_channels, len(self.channel_names), len(preprocessing.normalization)},
            "labels": {
                network.num_classes,
                len(self.label_values),
                len(self.label_names),
                len(self.palette or self.label_values),
            },
            "axes": {network.axes, len(self.patch_size), len(preprocessing.spacing or self.patch_size)},
        }
        for name, found in counts.items():
            if len(found) > 1:
                raise ValueError(f"its parts disagree on the number of {name}")
        is_colour = any(value in COLOURS for value in self.label_values)
        if len(set(self.label_values)) < len(self.label_values):
            raise ValueError("a label value is repeated")
        if is_colour and not all(value in COLOURS or 0 <= value <= 255 for value in self.label_values):
            raise ValueError("its labels are colours mixed with numbers that are no greys")
        sizes = (self.patch_size, preprocessing.spacing, preprocessing.crop, preprocessing.resize)
        if any(min(size) <= 0 for size in sizes if size):
            raise ValueError("its sizes and spacing must be above zero")

    @property
    def needs(self) -> InputSpec:
        return InputSpec(
            channel_names=self.file_names or self.channel_names,
            channel_files=self.channel_files,
            colour=self.preprocessing.colour,
            volumes=self.network.axes == 3 or self.preprocessing.slices,
        )

    @property
    def bytes_to_segment(self) -> int:
        """For each voxel that the network's windows and the CRF hold at once."""
        return (120 + 24 * self.network.num_classes) // (1 if self.crf else 2)

    def takes_as_pictures(self, shape: tuple[int, ...]) -> bool:
        """A model that has only seen 2D images treats each slice as one, with a normalisation of its own."""
        return len(shape) > self.network.axes and not self.preprocessing.slices

    def check_channels(self, shape: tuple[int, ...]) -> None:
        """For an image of shape (C, *S)."""
        names, axes = self.channel_names, self.network.axes
        if shape[0] != len(names) or len(shape) - 1 < axes:
            raise ValueError(
                f"the image is {len(shape) - 1}D with {shape[0]} channel(s), but the model was "
                f"trained on {axes}D images with {len(names)}: {', '.join(names)}."
            )

    def check_mask(self, *, is_given: bool) -> None:
        if self.preprocessing.masked and not is_given:
            raise ValueError(
                "the model was trained inside brain masks, but this scan has none. "
                "Give it one, as a CSV column or a file in its folder named brain_mask."
            )

    def as_drawn(self, labels: Image) -> Image:
        """A map of label values, with the names and colours that the training labels had."""
        values = self.label_values
        names, palette = zip(values, self.label_names, strict=True), zip(values, self.palette or (), strict=False)
        return as_drawn(replace(labels, label_names=dict(names), palette=dict(palette)), values)
