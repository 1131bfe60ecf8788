"""Everything about a trained model but its weights: the content of model.json."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, PlainSerializer

from densefield.crf.kernel import Kernel
from densefield.datasets.cases import ChannelFiles
from densefield.datasets.inputs import InputSpec
from densefield.engine.features import posterior_dimensions
from densefield.images.image import Colour, Image
from densefield.images.label_codes import COLOURS, as_code, as_drawn, as_label, members_of
from densefield.model.ranges import TrainingRanges
from densefield.networks.settings import NetworkSettings
from densefield.options.base import MOST_MEMBERS
from densefield.options.crf import LearningOptions, Normalization, Weights
from densefield.preprocessing.pipeline import Preprocessing

# What a release has stored must open in every later one. So a change that older files could not follow raises this
# number, and adds a step to storage.py and to training/checkpoint.py.
FORMAT_VERSION = 3

ImageUnit = Literal["normalised intensity", "grey levels", "raw intensity"]
_StoredLabel = Annotated[int, BeforeValidator(as_code), PlainSerializer(as_label)]


@dataclass(frozen=True, kw_only=True)
class CRFConfig(LearningOptions):
    """The CRF as training began. What it has learned is stored with the network's weights."""

    kernels: tuple[Kernel, ...]
    iterations: int
    normalize: Normalization = "mean"
    weights: Weights = "diagonal"
    full_posterior: bool = True  # as in the models that do not state it
    position_unit: str
    # The unit of θβ for a kernel on the image. On the posterior or a feature level, θβ is a probability.
    image_unit: ImageUnit = "normalised intensity"


@dataclass(frozen=True)
class Region:
    name: str
    labels: _StoredLabel


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that is needed to build a model and to apply it.

    Attributes:
        channel_names: The input channels, in order.
        label_values, label_names: The label of each of the network's classes. The first is the background.
        preprocessing: How a scan is cropped, normalised and resampled.
        patch_size: The network's window, in voxels of the resampled scan, slowest axis first.
        network, crf: The arguments of `Network` and of any `DenseCRF`.
        palette: The colour in which the training label maps showed each label.
        channel_files, file_names, axes: How the training files held an image, which is how `predict` looks for one.
        trained_on: The range of the training scans. A model that has none refuses no scan as unusual.
        mirror_axes: The network's axes, from 0, along which training flipped the patches.
        largest_component: The labels of which a prediction keeps only the largest component.
        regions: Sets of labels that are learned, decided and reported together, and may overlap.
        members: How many models of this description predict together.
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
    trained_on: TrainingRanges | None = None
    mirror_axes: tuple[int, ...] = ()
    largest_component: tuple[_StoredLabel, ...] = ()
    regions: tuple[Region, ...] = ()
    members: int = 1

    def __post_init__(self) -> None:
        network = self.network
        preprocessing = self.preprocessing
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
        if self.trained_on and self.trained_on.channels:
            counts["channels"].add(len(self.trained_on.channels))
        if self.trained_on and self.trained_on.grid:
            counts["axes"].update(len(sizes) for sizes in vars(self.trained_on.grid).values())
        for name, distinct_counts in counts.items():
            if len(distinct_counts) > 1:
                raise ValueError(f"its parts disagree on the number of {name}")
        if len(set(self.label_values)) < len(self.label_values):
            raise ValueError("a label value is repeated")
        has_colours = any(value in COLOURS for value in self.label_values)
        if has_colours and not all(value in COLOURS or 0 <= value <= 255 for value in self.label_values):
            raise ValueError("its labels are colours mixed with numbers that are no greys")
        sizes = (self.patch_size, preprocessing.spacing, preprocessing.crop, preprocessing.resize)
        if any(min(size) <= 0 for size in sizes if size):
            raise ValueError("its sizes and spacing must be above zero")
        if not set(self.mirror_axes) <= set(range(network.axes)):
            raise ValueError("it mirrors an axis that its network lacks")
        if not set(self.largest_component) <= set(self.label_values[1:]):
            raise ValueError("it keeps the largest component of what is no foreground label")
        if not 1 <= self.members <= MOST_MEMBERS:
            raise ValueError(f"it must have 1 to {MOST_MEMBERS} members")

    @property
    def reported(self) -> dict[int, str]:
        """The names of what is measured and scored, by its codes: the regions, or else the labels of the foreground."""
        if self.regions:
            return {region.labels: region.name for region in self.regions}
        return dict(zip(self.label_values[1:], self.label_names[1:], strict=True))

    @property
    def membership(self) -> np.ndarray:
        """A (reported, classes) matrix that is 1 where a class belongs to a region, or is the label."""
        members = [members_of(code) for code in self.reported]
        return np.array([[value in labels for value in self.label_values] for labels in members], np.float32)

    @property
    def needs(self) -> InputSpec:
        """What the model needs of the files that it is given."""
        return InputSpec(
            channel_names=self.file_names or self.channel_names,
            channel_files=self.channel_files,
            colour=self.preprocessing.colour,
            volumes=self.network.axes == 3 or self.preprocessing.slices,
        )

    @property
    def logit_channels(self) -> int:
        """Each member gives a logit for each class and, with a feature level, a second one."""
        if self.network.feature_level:
            return 2 * self.network.num_classes * self.members
        return self.network.num_classes * self.members

    @property
    def bytes_to_segment(self) -> int:
        """The memory for each voxel that the network's windows and the CRF hold at once."""
        with_crf = 120 + 24 * self.network.num_classes
        other_members = 4 * self.logit_channels * (self.members - 1) // self.members
        if self.crf is None:
            return with_crf // 2 + other_members
        return with_crf + self._sparse_lattice_bytes + other_members

    @property
    def _sparse_lattice_bytes(self) -> int:
        """Comparing the probabilities of over three classes, a lattice has more vertices than the scan has voxels."""
        if self.crf is None or all(kernel.reference in (None, "image") for kernel in self.crf.kernels):
            return 0
        classes = self.network.num_classes
        dimensions = posterior_dimensions(classes, full=self.crf.full_posterior)
        vertices = max(dimensions - 2, 0) / 2
        corners = self.network.axes + dimensions + 1
        return round(vertices * 16 * (corners + classes))

    def takes_as_pictures(self, shape: tuple[int, ...]) -> bool:
        """Tell whether `shape` is a stack given to a model that has only seen 2D images.

        Such a model treats each slice as an image of its own, which is turned and normalised without the others.
        """
        return len(shape) > self.network.axes and not self.preprocessing.slices

    def check_channels(self, shape: tuple[int, ...]) -> None:
        """Refuse an image of shape (C, *S) that has other channels, or fewer axes, than the model takes."""
        names = self.channel_names
        if shape[0] != len(names) or len(shape) - 1 < self.network.axes:
            raise ValueError(
                f"the image is {len(shape) - 1}D with {shape[0]} channel(s), but the model was "
                f"trained on {self.network.axes}D images with {len(names)}: {', '.join(names)}."
            )

    def check_mask(self, *, is_given: bool) -> None:
        if self.preprocessing.masked and not is_given:
            raise ValueError(
                "the model was trained inside brain masks, but this scan has none. "
                "Give it one, as a CSV column or a file in its folder named brain_mask."
            )

    def check_mirror(self) -> None:
        if not self.mirror_axes:
            raise ValueError(
                "This model has no record of being trained on mirrored patches, so mirroring could swap labels that "
                "have a side, and would lower the others' accuracy. Leave --mirror out, or train with --mirror."
            )

    def check_voxel_size(self, spacing: tuple[float, ...] | None) -> None:
        """Refuse a scan of unknown `spacing` if the model resamples, since it would be seen at a wrong scale."""
        preprocessing = self.preprocessing
        if spacing is None and preprocessing.spacing and not preprocessing.resize:
            raise ValueError(
                f"the scan states no voxel size, but the model resamples every scan to {preprocessing.spacing} mm. "
                "Give the scan's own in millimetres, slowest axis first: with --voxel-size, or spacing= in "
                "Model.predict."
            )

    def as_drawn(self, labels: Image) -> Image:
        """Give a map of label values the names and colours that the training labels had."""
        names = dict(zip(self.label_values, self.label_names, strict=True))
        palette = {}
        if self.palette:
            palette = dict(zip(self.label_values, self.palette, strict=True))
        return as_drawn(replace(labels, label_names=names, palette=palette), self.label_values)
