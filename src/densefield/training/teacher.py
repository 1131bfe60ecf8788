"""The network's running average, which labels the unlabelled scans for it."""

import copy

import torch
from torch import Tensor

from densefield.networks.network import Network

_SHARE_OF_A_STEP = 0.01
# In logits. A doubtful find in an unlabelled scan is taken for background, or false ones would be reinforced.
_DOUBT = 1.5


class Teacher:
    """Steadier than the network itself. It is no module, so that DDP and the optimiser leave its weights alone."""

    def __init__(self, student: Network) -> None:
        self._student = student
        self.network = copy.deepcopy(student).requires_grad_(False).eval()

    @torch.no_grad()
    def follow(self, step: int) -> None:
        """Move towards the student, which has just taken its `step`, counted from 0."""
        # The first steps change the student fastest, and the average must keep up.
        share = max(_SHARE_OF_A_STEP, min(4 / (step + 1), 1.0))
        for own, latest in zip(self.network.state_dict().values(), self._student.state_dict().values(), strict=True):
            if own.is_floating_point():
                own.lerp_(latest, share)

    def classes_of(self, images: Tensor) -> Tensor:
        logits, _, _ = self.network.outputs(images)
        logits[:, 0] += _DOUBT
        return logits.max(1).indices
