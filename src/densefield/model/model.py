"""`Model`: a trained network with its CRF, which can segment a scan and be saved and loaded."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from densefield.crf.layer import DenseCRF
from densefield.devices import choose_device
from densefield.model.config import ModelConfig
from densefield.model.inference import Prediction, segment
from densefield.model.inputs import ImageSource, MaskSource, as_image, as_mask
from densefield.model.storage import DESCRIPTION_FILE, export_model, read_config, read_weights, reading
from densefield.networks.network import Network
from densefield.networks.with_crf import WithCRF
from densefield.preprocessing.intensities import EightBit


class Model(WithCRF):
    """A network and its CRF, with the preprocessing and the labels that they were trained with.

    `predict` segments a scan. Called as a module, the model takes preprocessed (B, C, *S) images.
    """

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
        """Apply the CRF. One whose sigmas are in grey levels sees the image on that scale."""
        if self.description.crf and self.description.crf.image_unit == "grey levels":
            channels = self.description.preprocessing.normalization
            deviations = [channel.deviation for channel in channels if isinstance(channel, EightBit)]
            # The CRF compares differences, so the mean need not be put back.
            spatial_axes = (1,) * (image.ndim - 2)
            image = image * image.new_tensor(deviations).view(-1, *spatial_axes)
        return super().refine(logits, image, auxiliary, spacing=spacing, origin=origin, mask=mask)

    def predict(
        self,
        image: ImageSource,
        spacing: Sequence[float] | None = None,
        *,
        mask: MaskSource | None = None,
        probabilities: bool = False,
        crf: bool = True,
        allow_unusual: bool = False,
    ) -> Prediction:
        """Segment an array, a file, a file for each channel, or an image from `read_image`.

        Neither the input nor the model is changed, so several threads may predict with one model.

        Args:
            image: An array or a tensor is (C, z, y, x) or (C, y, x), of any real type, with no batch axis.
            spacing: The voxel size in millimetres, slowest axis first. A model that was trained with one needs it. A
                file or an image that states a size needs none, and is refused if it states another.
            mask: A brain mask, as a file or an array on the image's grid. All outside it is background.
            probabilities: Also return each label's probability.
            crf: False stops after the network.
            allow_unusual: Segment an image even if it is far from all that the model was trained on.
        """
        if any(module.training for module in self.modules()):
            # Switching this model's mode would disturb any other thread that is using it.
            copy = deepcopy(self).eval()
            return copy.predict(
                image, spacing, mask=mask, probabilities=probabilities, crf=crf, allow_unusual=allow_unusual
            )
        image = as_image(image, spacing, self.description)
        if mask is not None:
            mask = as_mask(mask, image, self.description)
        return segment(self, image, mask, probabilities=probabilities, crf=crf, allow_unusual=allow_unusual)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to `folder`, where `densefield.load` and `densefield.predict` can open it.

        Args:
            folder: It is created if need be.
            overwrite: Replace a model or a run in `folder`. That run's checkpoint, history and report are deleted.
        """
        export_model(Path(folder), self.description, self.state_dict(), overwrite=overwrite)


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
    """Return a model whose starting weights depend on the seed alone. The caller's generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Model(description, pretrained=pretrained)
