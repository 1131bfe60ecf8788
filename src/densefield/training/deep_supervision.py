"""Losses on the decoder's coarser levels, through heads that only training has."""

from collections.abc import Sequence

from torch import Tensor, nn

from densefield.networks.blocks import Pointwise, crop
from densefield.networks.decoders import UNetDecoder
from densefield.networks.encoders import reduced_further
from densefield.networks.network import Network
from densefield.training.labelled_loss import LabelledLoss

_LEVEL_WEIGHTS = (0.5, 0.25)


class DeepSupervision(nn.Module):
    """Has a head for each supervised level: none if it is not `enabled`, or the decoder has no levels."""

    def __init__(self, network: Network, *, enabled: bool) -> None:
        super().__init__()
        self.heads = nn.ModuleList()
        self._reductions = []
        decoder = network.decoder
        if not enabled or not isinstance(decoder, UNetDecoder):
            return
        levels = slice(1, 1 + len(_LEVEL_WEIGHTS))
        for channels, reduction in zip(decoder.channels[levels], decoder.reductions[levels], strict=True):
            head = Pointwise(channels, network.settings.num_classes)
            nn.init.zeros_(head.weight)  # so that they need no seed, and do not disturb a trained network
            nn.init.zeros_(head.bias)
            self.heads.append(head)
            self._reductions.append(reduced_further(reduction, network.settings.cell))

    def forward(self, decoded: Sequence[Tensor], classes: Tensor, labelled_loss: LabelledLoss) -> Tensor | float:
        """The weighted loss of the decoder's maps. Each of their voxels has the class of the one in its middle."""
        loss: Tensor | float = 0.0
        levels = zip(self.heads, decoded[1:], self._reductions, _LEVEL_WEIGHTS, strict=False)
        for head, features, reduction, weight in levels:
            middles = []
            for size, step in zip(classes.shape[1:], reduction, strict=True):
                middles.append(slice(min(step // 2, size - 1), None, step))
            coarse_classes = classes[:, *middles]
            logits = crop(head(features.float()), coarse_classes.shape[1:])
            loss = loss + weight * labelled_loss(logits, coarse_classes)
        return loss
