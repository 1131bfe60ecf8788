"""`Model`: a trained network with its CRF, which can segment a scan and be saved and loaded."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from densefield.crf.layer import DenseCRF
from densefield.devices import choose_device
from densefield.images.prediction import Prediction
from densefield.model.config import ModelConfig
from densefield.model.inference import PredictOptions, segment
from densefield.model.inputs import ImageSource, MaskSource, as_image, as_mask
from densefield.model.storage import DESCRIPTION_FILE, export_model, read_config, read_weights, reading
from densefield.networks.network import Network
from densefield.networks.with_crf import WithCRF
from densefield.options.base import Precision
from densefield.preprocessing.intensities import EightBit


class Model(WithCRF):
    """A network and its CRF, with the preprocessing and the labels that they were trained with.

    `train`, `fit` and `load` return one, and `predict` segments a scan with it. Called as a module, it takes images of
    (B, C, *S) that are already preprocessed, and returns logits of (B, classes, *S).

    Attributes:
        network: The `Network`.
        crf: The `DenseCRF`, or None.
        description: The content of model.json, such as `channel_names`, `label_values` and `patch_size`.

    Example:
        model = densefield.load("run")
        print(model.description.label_names, model.crf)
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
    def members(self) -> Sequence["Model"]:
        """The models that predict together: this one alone, or an ensemble's."""
        return (self,)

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
        postprocess: bool = True,
        mirror: bool = False,
        precision: Precision | None = None,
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
            crf: False leaves the CRF out.
            postprocess: False keeps every component, even of labels for which training chose the largest alone.
            mirror: Average over flips of the image. The model must have been trained with `mirror`.
            precision: The network's. By default "bf16" for a large image on a device that has it, else "float32".
            allow_unusual: Segment an image even if it is far from all that the model was trained on.

        Returns:
            A `Prediction` on the image's own grid. Its `labels` are an `Image` of (1, *S) in the training labels'
            values, or of (3, *S) if those were colours. Its `probabilities` are one of (classes, *S) in the order of
            `description.label_values`, or None.

        Example:
            prediction = model.predict("scan.nii.gz", probabilities=True)
            densefield.write_image("labels.nii.gz", prediction.labels)
        """
        options = PredictOptions(
            probabilities=probabilities,
            crf=crf,
            postprocess=postprocess,
            mirror=mirror,
            precision=precision,
            allow_unusual=allow_unusual,
        )
        model = self
        if any(module.training for module in self.modules()):
            # Switching this model's mode would disturb any other thread that is using it.
            model = deepcopy(self).eval()
        image = as_image(image, spacing, self.description)
        if mask is not None:
            mask = as_mask(mask, image, self.description)
        return segment(model, image, mask, options)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to `folder`, where `densefield.load` and `densefield.predict` can open it.

        Args:
            folder: It is created if need be.
            overwrite: Replace a model or a run in `folder`. That run's checkpoint, history and report are deleted.

        Example:
            model.save("shared-model")
        """
        export_model(Path(folder), self.description, self.state_dict(), overwrite=overwrite)


class Ensemble(Model):
    """Models of one description whose probabilities are averaged. Its `members` hold the networks and the CRFs.

    Called as a module, it returns the logarithm of that mean.
    """

    def __init__(self, description: ModelConfig) -> None:
        nn.Module.__init__(self)
        self.description = description
        single = replace(description, members=1)
        self.folds = nn.ModuleList(Model(single) for _ in range(description.members))

    @property
    def members(self) -> Sequence[Model]:
        return cast(list[Model], list(self.folds))

    def __getattr__(self, name: str) -> Any:
        if name in ("network", "crf", "_has_feature_head"):
            raise AttributeError("An ensemble has no single network or CRF. Use each of its `members`.")
        return super().__getattr__(name)

    def forward(self, image: Tensor, *, spacing: Sequence[float] | None = None, mask: Tensor | None = None) -> Tensor:
        each = [member(image, spacing=spacing, mask=mask).log_softmax(1) for member in self.members]
        return torch.stack(each).logsumexp(0) - math.log(len(each))


def load(run: str | Path, *, device: str | torch.device | None = "cpu") -> Model:
    """Open the model that `train` or `Model.save` left in the folder `run`, in eval mode.

    Args:
        run: A folder with model.json and weights.safetensors. That of a cross-validation gives its ensemble.
        device: Such as "cpu" or "cuda". None takes a GPU, if there is one.

    Example:
        model = densefield.load("run")
        labels = model.predict("scan.nii.gz").labels.data  # (1, z, y, x)
    """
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
        if description.members > 1:
            return Ensemble(description)
        return Model(description, pretrained=pretrained)
