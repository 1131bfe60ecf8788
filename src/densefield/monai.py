"""`refine` as a post-processing transform of MONAI, for tensors and for dictionaries."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from torch import Tensor
from torch.nn.functional import normalize

from densefield.refinement.options import Kind
from densefield.refinement.refine import refine


class Refine(Transform):
    """Refine one decollated prediction, (C, *S), and return its probabilities on the image's grid.

    The spacing is that of the image's `MetaTensor` or else the prediction's, so sigmas are in millimetres.

    Args:
        kind: What the prediction holds. The default suits a place after `Activations`.
        options: Those of `densefield.refine`, such as `settings` or `multilabel`.

    >>> scan = MetaTensor(torch.rand(1, 16, 16, 8), affine=torch.diag(torch.tensor([1.0, 1.0, 3.0, 1.0])))
    >>> Refine(kind="logits")(torch.randn(3, 16, 16, 8), scan).shape
    torch.Size([3, 16, 16, 8])
    """

    def __init__(self, *, kind: Kind = "probabilities", **options: Any) -> None:
        self.options: dict[str, Any] = {"kind": kind, **options}

    def __call__(self, prediction: Tensor, image: Tensor | None = None) -> Tensor:
        prediction = torch.as_tensor(prediction)
        if isinstance(prediction, MetaTensor) and isinstance(image, MetaTensor):
            _check_orientations(prediction, image)
        defaults: dict[str, Any] = {"device": str(prediction.device) if prediction.is_cuda else "cpu"}
        placed = next((tensor for tensor in (image, prediction) if isinstance(tensor, MetaTensor)), None)
        if placed is not None:
            defaults["spacing"] = torch.as_tensor(placed.pixdim)[: placed.ndim - 1].tolist()
        refined = torch.from_numpy(refine(prediction, image, **defaults | self.options)).to(prediction.device)
        # A prediction's own record of transforms is what `Invertd` follows, unless it has left its grid.
        if isinstance(prediction, MetaTensor) and prediction.shape[1:] == refined.shape[1:]:
            placed = prediction
        if placed is None:
            return refined
        return MetaTensor(refined).copy_meta_from(placed)


class Refined(MapTransform):
    """`Refine` for the predictions under `keys`, with the image under `image_key`, or None for no image."""

    def __init__(
        self,
        keys: KeysCollection,
        image_key: Hashable | None = "image",
        *,
        allow_missing_keys: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.image_key = image_key
        self.refine = Refine(**options)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        image = None if self.image_key is None else data[self.image_key]
        for key in self.key_iterator(result):
            result[key] = self.refine(data[key], image)
        return result


def _check_orientations(prediction: MetaTensor, image: MetaTensor) -> None:
    """Only directions are compared, since a network's coarse output inherits its image's whole affine."""
    directions = [normalize(tensor.affine[:-1, :-1], dim=0) for tensor in (prediction, image)]
    if directions[0].shape == directions[1].shape and not torch.allclose(directions[0], directions[1], atol=0.01):
        raise ValueError(
            "The prediction's axes run other ways than its image's. Put Refined before Invertd, or give it the image "
            "as it was loaded."
        )
