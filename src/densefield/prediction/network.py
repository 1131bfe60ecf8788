"""The steps from a scan to the network's logits, each as voxels that are computed when a window of them is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from densefield.images.image import Image
from densefield.images.lazy import Voxels, Window
from densefield.images.windows import within
from densefield.model.config import ModelConfig
from densefield.model.tile_plan import TilePlan
from densefield.prediction.shared_model import SharedModel
from densefield.preprocessing.intensities import NonZero, Normalization, PerImage

Scales = Sequence[Sequence[float] | None]
"""For each channel, the mean and deviation that are the image's own."""


@dataclass(frozen=True)
class Prepared:
    """The image, normalised, on the model's grid.

    Attributes:
        header: The image with one voxel, since even a placeholder would be pickled at full size.
        scales: Those of each slice of the crop, if each is a picture, and otherwise of the whole.
    """

    description: ModelConfig
    geometry: TilePlan
    header: Image
    image: Voxels
    scales: Sequence[Scales]

    def read(self, window: Window) -> np.ndarray:
        needed, kinds = self.geometry.forth.needed_for(window), self.description.preprocessing.normalization
        data = as_model_takes(self.description, self.header, self.image.read(self.geometry.in_image(needed)))
        if self.description.takes_as_pictures(data.shape[1:]):
            pictures = zip(data.swapaxes(0, 1), self.scales[needed[0]], strict=True)
            data = np.stack([list(map(_normalized, picture, kinds, scales)) for picture, scales in pictures], axis=1)
        else:
            data = np.stack(list(map(_normalized, data, kinds, self.scales[0])))
        return np.stack([self.geometry.forth(channel, window) for channel in data])


@dataclass(frozen=True)
class Logits:
    """What `Model.blended` gives for the whole image."""

    model: SharedModel
    prepared: Prepared

    @property
    def shape(self) -> tuple[int, ...]:
        return (logit_channels(self.prepared.description), *self.prepared.geometry.forth.target)

    @property
    def block(self) -> tuple[int, ...]:
        return self.prepared.geometry.patch

    def read(self, window: Window) -> np.ndarray:
        model, covered = self.model.get(), self.prepared.geometry.under_windows(window)
        image = torch.from_numpy(self.prepared.read(covered))
        if len(window) > model.description.network.axes:
            logits = torch.stack([model.blended(picture) for picture in image.unbind(1)], dim=1)
        else:
            logits = model.blended(image)
        return logits[:, *within(window, covered)].contiguous().cpu().numpy()


def logit_channels(description: ModelConfig) -> int:
    return description.network.num_classes * (2 if description.network.feature_level else 1)


def as_model_takes(description: ModelConfig, header: Image, data: np.ndarray) -> np.ndarray:
    data = description.preprocessing.channels_of(replace(header, data=data))
    description.check_channels(data.shape)
    return data


def _normalized(channel: np.ndarray, kind: Normalization, scale: Sequence[float] | None) -> np.ndarray:
    return kind.scaled(channel, *scale) if scale and isinstance(kind, PerImage | NonZero) else kind(channel)
