"""What training learns from unlabelled voxels: the recipe for each kind of sparse labels, and its losses.

Strokes get the CRF loss and thinning, and unlabelled scans get self-training. Painted slices get nothing, since their
outlines are drawn. These are left out because they do no better:

- on strokes: an entropy penalty, a CRF's output as the teacher, unlabelled voxels as weak background, and correcting
  for how often each label is stroked, which can erase labels;
- self-training on strokes or slices alone;
- the CRF loss on slices or on unlabelled scans.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from densefield.checking.coverage import Coverage
from densefield.crf.loss import CRFLoss
from densefield.images.orientation import THICK_SLICE_RATIO
from densefield.training.checkpoint import TrainingState
from densefield.training.patches import IGNORED

# In the CRF loss, each voxel counts for this much of a stroked one.
_CRF_LOSS_FOR_A_VOXEL = 0.1
# With a higher weight, predicting one class everywhere could cost less than missing a few strokes.
_HEAVIEST_CRF_LOSS = 5.0
_REACH_IN_VOXELS = 3.0
_INTENSITY_SIGMA = 0.25
_STROKES_SELF_TRAINING = 0.5
_MOST_PASTING = 0.5  # of the steps. Pasted patches lack the surroundings that tell an organ from its look-alikes.
_RAMP_SHARE = 0.2  # of the budget

_THINNING_GAIN = 6.0
# Twice this overshoots once the network fits its strokes, as on easy images or in a long run.
_MOST_THINNING = 0.75
_RECALL_POWER = 4


@dataclass(frozen=True, kw_only=True)
class SparseRecipe:
    """The weights of the losses on unlabelled voxels. All are 0 for full masks, unless the user has set them."""

    crf_loss: float
    position_sigma: float
    feature_sigma: float
    thinning: float
    self_training: float
    pasting_share: float  # of the steps
    spacing: tuple[float, ...]

    @classmethod
    def of(cls, run: TrainingState) -> Self:
        settings = run.settings
        coverage = run.coverage
        spacing = run.description.preprocessing.spacing or (1.0,) * run.description.network.axes
        labelled = coverage.dense + coverage.slices + coverage.strokes
        crf_loss = 0.0
        thinning = 0.0
        self_training = 1.0
        if coverage.has_strokes:
            crf_loss = crf_loss_weight(coverage) * coverage.strokes / labelled
            thinning = 1.0
            self_training = _STROKES_SELF_TRAINING
        self_training = _given_or(settings.self_training, self_training)
        pasting_share = 0.0
        if self_training and coverage.unlabelled:
            pasting_share = min(coverage.unlabelled / labelled, _MOST_PASTING)
        return cls(
            crf_loss=_given_or(settings.crf_loss, crf_loss),
            position_sigma=_REACH_IN_VOXELS * min(spacing),
            feature_sigma=_INTENSITY_SIGMA,
            thinning=_given_or(settings.thinning, thinning),
            self_training=self_training,
            pasting_share=pasting_share,
            spacing=spacing,
        )

    @property
    def covers_scan(self) -> bool:
        """Whether a patch with no labels teaches anything."""
        return self.crf_loss > 0 or self.thinning > 0

    def describe(self) -> str:
        terms = []
        if self.crf_loss:
            sigmas = f"{self.position_sigma:.3g} in distance and {self.feature_sigma:.3g} in intensity"
            terms.append(f"the CRF loss (weight {self.crf_loss:.2g}, sigmas {sigmas})")
        if self.thinning:
            terms.append("thinning")
        if self.pasting_share:
            terms.append("self-training on the unlabelled scans")
        return ", ".join(terms) or "the loss on labelled voxels alone"

    def losses(self, logits: Tensor, images: Tensor, classes: Tensor, inside: Tensor, step: int) -> Tensor | float:
        """The weighted CRF loss and thinning penalty of a batch."""
        loss: Tensor | float = 0.0
        spacing = np.array(self.spacing)
        is_fine = spacing <= THICK_SLICE_RATIO * spacing.min()
        if self.crf_loss:
            # Each further channel about doubles the lattice's cost, so the patches then take turns.
            stride = min(2 ** (images.shape[1] - 1), len(images))
            turn = slice(step % stride, None, stride)
            crf_loss = self._crf_loss(logits[turn], images[turn], inside[turn], by_slice=not is_fine[0])
            loss = loss + self.crf_loss * crf_loss
        if self.thinning:
            loss = loss + self.thinning * thinning_penalty(logits, classes, inside, np.flatnonzero(is_fine).tolist())
        return loss

    def _crf_loss(self, logits: Tensor, images: Tensor, inside: Tensor, *, by_slice: bool) -> Tensor:
        spacing = self.spacing
        if by_slice:  # a boundary moves too far between thick slices, and a lattice of one axis less is cheaper
            logits = logits.transpose(1, 2).flatten(0, 1)
            images = images.transpose(1, 2).flatten(0, 1)
            inside = inside.flatten(0, 1)
            spacing = spacing[1:]
        loss = CRFLoss(position_sigma=self.position_sigma, feature_sigma=self.feature_sigma)
        return loss(logits, images, spacing, inside)


def crf_loss_weight(coverage: Coverage) -> float:
    return min(_CRF_LOSS_FOR_A_VOXEL / coverage.labelled_share, _HEAVIEST_CRF_LOSS)


def ramp(done: float) -> float:
    """The share of their weights that these losses have. An untrained network's guesses must not be reinforced."""
    return min(done / _RAMP_SHARE, 1.0) ** 2


def thinning_penalty(logits: Tensor, classes: Tensor, inside: Tensor, fine_axes: list[int]) -> Tensor:
    """Penalise each class's volume among the unlabelled voxels, and the more so the thinner it is predicted.

    Strokes run near the boundary of a thin structure and far from that of a wide one. A network puts the boundary
    midway between strokes, so thin structures come out too thick. The penalty fades for a class that begins to
    lose its own strokes, and is capped, or the class could vanish.

    Thinness is surface over volume, in voxels and along an average fine axis.
    """
    count = logits.shape[1]
    is_free = (classes == IGNORED) & inside
    with torch.no_grad():
        predicted = logits.max(1).indices.byte().masked_fill_(~inside, IGNORED)
        volume = _voxels_by_class(predicted, count)
        surface = torch.zeros_like(volume)
        for axis in fine_axes:
            before = predicted.narrow(axis + 1, 0, predicted.shape[axis + 1] - 1)
            after = predicted.narrow(axis + 1, 1, predicted.shape[axis + 1] - 1)
            is_boundary = before != after
            surface += _voxels_by_class(before[is_boundary], count) + _voxels_by_class(after[is_boundary], count)
        thinness = surface / len(fine_axes) / (volume + 1)

        # A patch of a full mask has no strokes to count.
        has_strokes = 2 * is_free.flatten(1).sum(1) > inside.flatten(1).sum(1)
        is_stroke = (classes != IGNORED) & has_strokes.view(-1, *[1] * (classes.ndim - 1))
        stroke_classes = classes[is_stroke]
        strokes = _voxels_by_class(stroke_classes, count)
        found = _voxels_by_class(stroke_classes[stroke_classes == predicted[is_stroke]], count)
        recall = found / strokes.clamp(min=1)
        strength = (_THINNING_GAIN * thinness**2).clamp(max=_MOST_THINNING) * recall**_RECALL_POWER

    free_volume = (logits.softmax(1) * is_free[:, None]).transpose(0, 1).flatten(1).sum(1)
    relative_volume = free_volume / (free_volume.detach() + 2 * strokes + 1)
    return (strength * strokes * relative_volume).sum() / strokes.sum().clamp(min=1)


def _voxels_by_class(classes: Tensor, count: int) -> Tensor:
    return torch.bincount(classes.flatten(), minlength=count)[:count].float()


def _given_or(given: float | None, chosen: float) -> float:
    if given is None:
        return chosen
    return given
