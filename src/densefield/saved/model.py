"""A network with its CRF, and the way from a scan to its label map."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from densefield.crf import DenseCRF
from densefield.datasets.preprocessing import most_likely, require_memory, resample
from densefield.images import Image, align, canonical, read_image
from densefield.networks import UNet
from densefield.saved.description import Description

_WINDOW_OVERLAP = 0.5
_WINDOWS_AT_ONCE = 2


@dataclass(frozen=True)
class Prediction:
    """On the input's own grid. Channel i of `probabilities` is the model's i-th label value."""

    labels: Image
    probabilities: Image | None


class Model(nn.Module):
    def __init__(self, description: Description) -> None:
        super().__init__()
        self.description = description
        self.network = UNet(description.network)
        self.crf: DenseCRF | None = None
        if crf := description.crf:
            classes = description.network.num_classes
            self.crf = DenseCRF(classes, kernels=crf.kernels, iterations=crf.iterations, normalize=crf.normalize)

    @property
    def device(self) -> torch.device:
        return self.network.head.weight.device

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """The logits of preprocessed (B, C, *S) images."""
        return self.refine(self.network(images), images, mask)

    def refine(self, logits: Tensor, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """The network's logits after the CRF, if there is one."""
        if self.crf is None:
            return logits
        return self.crf(logits, images, spacing=self.description.preprocessing.spacing, mask=mask)

    def predict(self, image: Image | str | Path, *, probabilities: bool = False, crf: bool = True) -> Prediction:
        """Segment a file, or an image from `read_image`. With `crf=False`, stop after the network."""
        original = image if isinstance(image, Image) else read_image(image)
        self._check(original)
        upright = canonical(original)
        shape = upright.data.shape[1:]
        scores = self._probabilities(upright, crf)

        def on_own_grid(data: np.ndarray) -> Image:
            return align(replace(upright, data=data), like=original)

        values = self.description.label_values
        dtype = np.result_type(*map(np.min_scalar_type, values))
        labels = on_own_grid(np.array(values, dtype)[most_likely(scores, shape)][None])
        if not probabilities:
            return Prediction(labels, None)
        return Prediction(labels, on_own_grid(np.stack([resample(score, shape) for score in scores])))

    def _check(self, image: Image) -> None:
        names, axes = self.description.channel_names, len(self.description.patch_size)
        if (len(image.data), image.data.ndim - 1) != (len(names), axes):
            raise ValueError(
                f"the image is {image.data.ndim - 1}D with {len(image.data)} channel(s), but the model was "
                f"trained on {axes}D images with {len(names)}: {', '.join(names)}."
            )
        if not np.isfinite(image.data).all():
            raise ValueError("the image holds NaN or infinite values. Replace them with the background's.")

    @torch.no_grad()
    def _probabilities(self, image: Image, crf: bool) -> np.ndarray:
        """(classes, *S) at the model's own spacing."""
        preprocessing = self.description.preprocessing
        shape = preprocessing.shape_for(image.data.shape[1:], image.spacing)
        require_memory(
            [shape],
            4 * len(image.data) + (120 + 24 * len(self.description.label_values)) // (1 if self.crf else 2),
            f"Resampled from a spacing of {image.spacing} to the model's {preprocessing.spacing}, the image",
            "Check the spacing in its header, or crop it.",
        )
        images = torch.from_numpy(preprocessing(image.data, image.spacing))[None].to(self.device)
        logits = self._blended_logits(images)
        # The CRF sees the whole volume at once: run on each window, it would draw their edges.
        return (self.refine(logits, images) if crf else logits).softmax(1)[0].cpu().numpy()

    def _blended_logits(self, images: Tensor) -> Tensor:
        from monai.inferers.utils import sliding_window_inference  # takes seconds to import

        def network(windows: Tensor) -> Tensor:
            if len(windows) == 1 and windows.is_cpu:
                # Torch convolves one small volume many times slower than two.
                return self.network(torch.cat([windows, windows]))[:1]
            return self.network(windows)

        was_training = self.training
        self.eval()
        try:
            logits = sliding_window_inference(
                images, self.description.patch_size, _WINDOWS_AT_ONCE, network, _WINDOW_OVERLAP, "gaussian"
            )
        finally:
            self.train(was_training)
        assert isinstance(logits, Tensor)
        return logits
