"""Any segmentation network with a CRF after it."""

from collections.abc import Sequence

from torch import Tensor, nn

from densefield.crf.layer import DenseCRF
from densefield.networks.network import Network


class WithCRF(nn.Module):
    """Runs `network`, which maps images to logits, and hands `crf` the logits and whatever reference map it needs.

    Args:
        crf: None leaves the network alone, for a baseline with the same interface.
        spacing: The voxel size, for calls that give none.
    """

    def __init__(self, network: nn.Module, crf: DenseCRF | None, *, spacing: Sequence[float] | None = None) -> None:
        super().__init__()
        self.network, self.crf, self.spacing = network, crf, spacing
        self._has_feature_head = isinstance(network, Network) and network.feature_head is not None
        wants_features = crf is not None and any(kernel.reference == "features" for kernel in crf.kernels)
        if wants_features and not self._has_feature_head:
            raise ValueError(
                'This CRF has reference="features", which WithCRF takes from a densefield.Network with a '
                "feature_level. For a map of your own, call crf(logits, features=...) yourself."
            )
        if self._has_feature_head and crf is not None and not wants_features:
            raise ValueError('The network has a feature_level that no kernel uses: give the CRF reference="features".')

    def forward(self, image: Tensor, *, spacing: Sequence[float] | None = None, mask: Tensor | None = None) -> Tensor:
        return self.with_auxiliary(image, spacing=spacing, mask=mask)[0]

    def with_auxiliary(
        self, image: Tensor, *, spacing: Sequence[float] | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The refined logits and, for an FL-CRF, the logits of its feature level, which need a loss of their own."""
        logits, auxiliary = self.unaries(image)
        return self.refine(logits, image, auxiliary, spacing=spacing, mask=mask), auxiliary

    def unaries(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        """As `with_auxiliary`, but stopping before the CRF."""
        if self._has_feature_head:
            assert isinstance(self.network, Network)
            return self.network.with_auxiliary(image)
        logits = self.network(image)
        if not isinstance(logits, Tensor):
            raise TypeError(
                f"The network returned a {type(logits).__name__}, but WithCRF needs one tensor of logits. "
                "Pick them out in your own forward, and call crf(logits, image) there."
            )
        if self.crf is not None and logits.ndim > image.ndim and logits.shape[3:] == image.shape[2:]:
            raise ValueError(
                f"The network returned {tuple(logits.shape)} for images of {tuple(image.shape)}. If that is a stack "
                "of heads, as with deep supervision, pick the first in your own forward, and call crf(logits) there."
            )
        return logits, None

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
        """What `unaries` gave, after the CRF."""
        if self.crf is None:
            return logits
        features = None
        if auxiliary is not None:
            features = auxiliary.softmax(1) if auxiliary.shape[1] > 1 else auxiliary.sigmoid()
        spacing = self.spacing if spacing is None else spacing
        return self.crf(logits, image, features=features, spacing=spacing, origin=origin, mask=mask)
