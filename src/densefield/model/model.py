"""A network with its CRF, and the way from a scan to its label map."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from densefield.crf.layer import DenseCRF
from densefield.devices import choose_device
from densefield.images.guards import require_memory
from densefield.images.image import Image
from densefield.images.orientation import align, for_model
from densefield.model.config import ModelConfig
from densefield.model.inputs import ImageSource, MaskSource, as_image, as_mask
from densefield.model.storage import DESCRIPTION_FILE, export_model, read_config, read_weights, reading
from densefield.networks.network import Network
from densefield.networks.with_crf import WithCRF
from densefield.preprocessing.intensities import EightBit
from densefield.preprocessing.resampling import as_label_values, most_likely, resample

WINDOW_OVERLAP = 0.5
_WINDOWS_AT_ONCE = 2


@dataclass(frozen=True)
class Prediction:
    """On the input's own grid. Channel i of `probabilities` is the model's i-th label value."""

    labels: Image
    probabilities: Image | None


class Model(WithCRF):
    """Called as a module, it takes preprocessed (B, C, *S) images."""

    network: Network

    def __init__(self, description: ModelConfig, *, pretrained: bool | str = False) -> None:
        crf = None
        if description.crf:
            options = {name: value for name, value in vars(description.crf).items() if not name.endswith("_unit")}
            crf = DenseCRF(description.network.num_classes, **options)
        network = Network(**vars(description.network), pretrained=pretrained)
        super().__init__(network, crf, spacing=description.preprocessing.spacing)
        self.description = description

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def refine(
        self,
        logits: Tensor,
        image: Tensor,
        auxiliary: Tensor | None = None,
        *,
        spacing: Sequence[float] | None = None,
        origin: Sequence[float] | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        if self.description.crf and self.description.crf.image_unit == "grey levels":
            channels = self.description.preprocessing.normalization
            deviations = [channel.deviation for channel in channels if isinstance(channel, EightBit)]
            # The CRF compares differences, so the mean need not be put back.
            image = image * image.new_tensor(deviations).view(-1, *[1] * (image.ndim - 2))
        return super().refine(logits, image, auxiliary, spacing=spacing, origin=origin, mask=mask)

    def predict(
        self,
        image: ImageSource,
        spacing: Sequence[float] | None = None,
        *,
        mask: MaskSource | None = None,
        probabilities: bool = False,
        crf: bool = True,
    ) -> Prediction:
        """Segment an array, a file, a file for each channel, or an image from `read_image`.

        Neither the input nor the model is changed, so several threads may predict with one model.

        Args:
            image: An array or a tensor is (C, z, y, x) or (C, y, x), of any real type, with no batch axis.
            spacing: The voxel size in millimetres, slowest axis first. Without one, nothing is resampled. A file or
                an image that states a size needs none, and is refused if it states another.
            mask: A brain mask, as a file or an array on the image's grid. All outside it is background.
            probabilities: Also return each label's probability.
            crf: False stops after the network.
        """
        if any(module.training for module in self.modules()):
            # Switching this model's mode would disturb any other thread that is using it.
            return deepcopy(self).eval().predict(image, spacing, mask=mask, probabilities=probabilities, crf=crf)
        description = self.description
        image = as_image(image, spacing, description)
        with np.errstate(over="ignore"):  # an overflow becomes infinite and is reported later
            image = replace(image, data=image.data.astype(np.float32, copy=False))
        description.check_mask(is_given=mask is not None)
        inside = None if mask is None else as_mask(mask, image, description)
        if description.preprocessing.masked:
            image = replace(image, data=image.data * inside)
        result = self._predict(image, probabilities, crf)
        if inside is not None:
            result.labels.data[:, ~inside] = description.label_values[0]
            if result.probabilities:
                result.probabilities.data[:, ~inside] = np.eye(len(description.label_values), 1)
        return replace(result, labels=description.as_drawn(result.labels))

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to `folder`, where `densefield.load` and `densefield.predict` can open it.

        Args:
            folder: It is created if need be.
            overwrite: Replace a model or a run in `folder`. That run's checkpoint, history and report are deleted.
        """
        export_model(Path(folder), self.description, self.state_dict(), overwrite=overwrite)

    def _predict(self, original: Image, probabilities: bool, crf: bool) -> Prediction:
        preprocessing = self.description.preprocessing
        original = replace(original, data=preprocessing.channels_of(original), channel_names=())
        self.description.check_channels(original.data.shape)
        if not np.isfinite(original.data).all():
            raise ValueError("the image holds NaN or infinite values. Replace them with the background's.")
        if self.description.takes_as_pictures(original.data.shape[1:]):
            return self._predict_pictures(original, probabilities, crf)
        upright = for_model(original, slices=preprocessing.slices)
        shape = upright.data.shape[1:]
        window = preprocessing.window(shape)
        kept = upright.data[0][window].shape
        scores = self._probabilities(upright, crf)

        def on_own_grid(data: np.ndarray, beyond_crop: Sequence[float]) -> Image:
            if kept != shape:
                data, inner = np.stack([np.full(shape, value, data.dtype) for value in beyond_crop]), data
                data[:, *window] = inner
            return align(replace(upright, data=data), like=original)

        values = self.description.label_values
        labels = on_own_grid(as_label_values(most_likely(scores, kept), values)[None], values[:1])
        if not probabilities:
            return Prediction(labels, None)
        background = [float(value == values[0]) for value in values]
        return Prediction(labels, on_own_grid(np.stack([resample(score, kept) for score in scores]), background))

    def _predict_pictures(self, stack: Image, probabilities: bool, crf: bool) -> Prediction:
        results = [self._predict(stack.picture(index), probabilities, crf) for index in range(stack.data.shape[1])]
        labels = replace(stack, data=np.stack([result.labels.data for result in results], axis=1))
        scores = [result.probabilities.data for result in results if result.probabilities]
        return Prediction(labels, replace(stack, data=np.stack(scores, axis=1)) if scores else None)

    @torch.no_grad()
    def _probabilities(self, image: Image, crf: bool) -> np.ndarray:
        """(classes, *S) at the model's own spacing."""
        preprocessing, settings = self.description.preprocessing, self.network.settings
        shape = preprocessing.shape_for(image.data.shape[1:], image.spacing)
        by_slice = len(shape) > settings.axes
        require_memory(
            [shape],
            4 * len(image.data) + (8 * settings.num_classes if by_slice else self.description.bytes_to_segment),
            f"Resampled from a spacing of {image.spacing} to the model's {preprocessing.spacing}, the image",
            "Check the spacing in its header, or crop it.",
        )
        prepared = torch.from_numpy(preprocessing(image.data, image.spacing))
        pictures = prepared.unbind(1) if by_slice else [prepared]
        scores = [self.probabilities_from(self.blended(one), one, crf) for one in pictures]
        return np.stack(scores, axis=1) if by_slice else scores[0]

    @torch.no_grad()
    def blended(self, prepared: Tensor) -> Tensor:
        """The network's logits for a preprocessed (C, *S) image, and after them any of its feature level."""
        from monai.inferers.utils import sliding_window_inference  # takes seconds to import

        def network(windows: Tensor) -> Tensor:
            # Torch convolves one small volume many times slower than two.
            doubled = len(windows) == 1 and windows.is_cpu and windows.ndim == 5
            logits, auxiliary = self.unaries(torch.cat([windows, windows]) if doubled else windows)
            return (logits if auxiliary is None else torch.cat([logits, auxiliary], dim=1))[: len(windows)]

        images = prepared[None].to(self.device)
        blended = sliding_window_inference(
            images, self.description.patch_size, _WINDOWS_AT_ONCE, network, WINDOW_OVERLAP, "gaussian"
        )
        assert isinstance(blended, Tensor)
        return blended[0]

    @torch.no_grad()
    def probabilities_from(
        self, blended: Tensor, prepared: Tensor, crf: bool, origin: Sequence[int] | None = None
    ) -> np.ndarray:
        """The CRF sees all the windows at once: run on each, it would draw their edges."""
        logits, *auxiliary = blended[None].to(self.device).split(self.network.settings.num_classes, dim=1)
        if crf:
            logits = self.refine(logits, prepared[None].to(self.device), *auxiliary, origin=origin)
        return logits.softmax(1)[0].cpu().numpy()


def load(run: str | Path, *, device: str | torch.device | None = "cpu") -> Model:
    """Open the model that `train` or `Model.save` left in the folder `run`. A `device` of None picks the fastest."""
    folder = Path(run)
    target = choose_device(device)
    config, version = read_config(folder)
    with reading(folder / DESCRIPTION_FILE):
        model = build_model(config, seed=0)
    model.load_state_dict(read_weights(folder, version, like=model.state_dict()))
    return model.to(target).eval()


def build_model(description: ModelConfig, seed: int, *, pretrained: bool | str = False) -> Model:
    """A model with starting weights that depend on the seed alone. The caller's generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Model(description, pretrained=pretrained)
