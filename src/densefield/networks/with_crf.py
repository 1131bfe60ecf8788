"""Any segmentation network with a CRF after it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from densefield.crf.layer import DenseCRF
from densefield.networks.network import Network
from densefield.networks.results import find_logits, logits_at, with_logits


class WithCRF(nn.Module):
    """Runs `network`, which maps images to logits, and hands `crf` the logits and whatever reference map it needs.

    The result has the form of the network's: in a dict, an object or a list of heads, the logits are replaced.

    Args:
        crf: None leaves the network alone, for a baseline with the same interface.
        spacing: The voxel size, for calls that give none.
        output: The key, attribute or index of the logits in the network's result. By default it is "out" or
            "logits", or the first head.
    """

    output: str | int | None = None  # in a model that 0.2.0 pickled

    def __init__(
        self,
        network: nn.Module,
        crf: DenseCRF | None,
        *,
        spacing: Sequence[float] | None = None,
        output: str | int | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.crf = crf
        self.spacing = spacing
        self.output = output
        self._has_feature_head = isinstance(network, Network) and network.feature_head is not None
        wants_features = crf is not None and any(kernel.reference == "features" for kernel in crf.kernels)
        if wants_features and not self._has_feature_head:
            raise ValueError(
                'This CRF has reference="features", which WithCRF takes from a densefield.Network with a '
                "feature_level. For a map of your own, call crf(logits, features=...) yourself."
            )
        if self._has_feature_head and crf is not None and not wants_features:
            raise ValueError('The network has a feature_level that no kernel uses: give the CRF reference="features".')

    def forward(self, image: Tensor, *, spacing: Any = None, mask: Tensor | None = None) -> Any:
        if self._has_feature_head:
            refined, _ = self.with_auxiliary(image, spacing=spacing, mask=mask)
            return refined
        result = self.network(image)
        if self.crf is None:
            return result
        place = find_logits(result, image, self.output)
        refined = self.refine(logits_at(result, place), image, spacing=spacing, mask=mask)
        return with_logits(result, place, refined)

    def with_auxiliary(
        self, image: Tensor, *, spacing: Sequence[float] | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the refined logits and, for an FL-CRF, those of its feature level, which need a loss of their own."""
        logits, auxiliary = self.unaries(image)
        return self.refine(logits, image, auxiliary, spacing=spacing, mask=mask), auxiliary

    def unaries(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        """Run the network alone, and return its logits and, for an FL-CRF, those of its feature level."""
        if self._has_feature_head:
            assert isinstance(self.network, Network)
            return self.network.with_auxiliary(image)
        result = self.network(image)
        return logits_at(result, find_logits(result, image, self.output)), None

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
        """Run the CRF, if there is one, on the `logits` and `auxiliary` logits that `unaries` returned."""
        if self.crf is None:
            return logits
        if auxiliary is None:
            features = None
        elif auxiliary.shape[1] == 1:
            features = auxiliary.sigmoid()
        else:
            features = auxiliary.softmax(1)
        if spacing is None:
            spacing = self.spacing
        return self.crf(logits, image, features=features, spacing=spacing, origin=origin, mask=mask)
