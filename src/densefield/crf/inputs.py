"""One call of the CRF, as the registered operations receive it, and the filters that it asks for."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from densefield.crf.kernel import as_numbers, one_each
from densefield.crf.sigmas import current_sigmas, scale_posterior, scale_reference
from densefield.engine.features import posterior_dimensions
from densefield.filtering.backends import choose_backend, feature_operator, grid_operator, restore_feature_operator
from densefield.filtering.checks import as_finite
from densefield.filtering.gaussian import SAVED_COUNT, GaussianFilter
from densefield.filtering.operator import Operator, Tables
from densefield.filtering.points import Points
from densefield.options.crf import Backend, Normalization

SCHEMA = (
    "Tensor unary, Tensor? link, Tensor mixing, Tensor? log_factors, Tensor? image, Tensor? features, Tensor? mask, "
    "Tensor spacing, Tensor origin, str references, float[] sigmas, int iterations, str normalize, str? backend, "
    "bool full_posterior, bool keep, str sources, bool multilabel"
)
_NIFTI_PIXDIM = 8


@dataclass(frozen=True)
class PairwiseTerm:
    """One kernel at its current sigmas."""

    reference: str | None
    steps: tuple[float, ...]  # a voxel's size in sigmas, along each axis
    feature_sigmas: np.ndarray


class MeanFieldInputs(NamedTuple):
    """The arguments of `SCHEMA`.

    An operation takes only tensors, numbers and strings, so lists of names are joined by spaces.
    """

    unary: Tensor  # (B, C, *S), contiguous
    link: Tensor | None  # stands for the unary in a second derivative
    mixing: Tensor  # (K, C, C)
    log_factors: Tensor | None  # learned, one for each of `sigmas`
    image: Tensor | None  # (B, R, N)
    features: Tensor | None  # (B, R, N)
    mask: Tensor | None  # (B, 1, N)
    spacing: Tensor  # (axes,) on the CPU, like `origin`. As numbers, each new value would compile a new graph.
    origin: Tensor
    references: str  # each kernel's, or "none"
    sigmas: Sequence[float]  # for each kernel, one an axis and then one a channel of its reference
    iterations: int
    normalize: Normalization
    backend: Backend | None
    full_posterior: bool
    keep: bool  # whether a backward pass may follow
    sources: str  # which of "log_factors", "image", "features" and "posterior" get a gradient through the filters
    multilabel: bool  # whether each channel is a mask's log-odds. `mixing` then holds the gains of `masks.py`.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.unary.shape[2:])

    @property
    def chosen_backend(self) -> Backend:
        return choose_backend(self.backend, self.unary.device)

    def check(self) -> None:
        """Run the checks that read the data, which `torch.compile` could not trace."""
        as_numbers("spacing", self.spacing.tolist(), positive=True)
        as_numbers("origin", self.origin.tolist(), positive=False)
        check_mask_values(self.mask)

    def with_finite_references(self) -> "MeanFieldInputs":
        """A lattice cannot be built on NaN or infinity, so those become zero. `pass_on_faults` puts them back."""
        return self._replace(
            log_factors=as_finite(self.log_factors), image=as_finite(self.image), features=as_finite(self.features)
        )

    def pass_on_faults(self, finite: "MeanFieldInputs", refined: Tensor) -> Tensor:
        """Make the (B, C, N) result NaN or infinite where these inputs are, of which `finite` were used."""
        for reference, used in ((self.image, finite.image), (self.features, finite.features)):
            if reference is not None and reference is not used:
                faults = (0 * reference).sum(1, keepdim=True).to(refined.dtype)
                refined += faults if self.mask is None else faults.where(self.mask != 0, 0)
        if self.log_factors is not None and self.log_factors is not finite.log_factors:
            refined += (0 * self.log_factors).sum()
        if self.unary is not finite.unary:
            unary = self.unary.flatten(2)
            return refined.where(unary.isfinite(), unary)
        return refined

    def terms(self) -> list[PairwiseTerm]:
        sigmas = current_sigmas(self.sigmas, self.log_factors)
        axes = len(self.shape)
        terms = []
        for name in self.references.split():
            reference = None
            channels = 0
            if name != "none":
                reference = name
                channels = self.reference(name, self.unary).shape[1]
            steps = tuple(self.spacing.tolist() / sigmas[:axes])
            terms.append(PairwiseTerm(reference, steps, feature_sigmas=sigmas[axes : axes + channels]))
            sigmas = sigmas[axes + channels :]
        return terms

    def reference(self, name: str, posterior: Tensor) -> Tensor:
        """The reference map of this name."""
        if name == "posterior":
            return posterior
        return getattr(self, name)

    def points(self, term: PairwiseTerm, channels: Tensor) -> Points:
        return Points(channels, self.shape, tuple(self.origin.tolist()), term.steps)

    def channels(self, term: PairwiseTerm, posterior: Tensor) -> Tensor:
        """The features that a kernel has from its reference."""
        assert term.reference is not None
        if term.reference == "posterior":
            return scale_posterior(posterior, term.feature_sigmas, full=self.full_posterior)
        return scale_reference(getattr(self, term.reference), term.feature_sigmas)

    def build_filters(self, posterior: Tensor) -> list[GaussianFilter]:
        mask = valid = None
        if self.mask is not None:
            mask = self.mask.bool().contiguous()
            valid = mask.to(posterior.dtype)
        backend = self.chosen_backend
        filters = []
        for term in self.terms():
            if term.reference is None:
                operator: Operator = grid_operator(self.shape, term.steps, backend, posterior.device)
            else:
                points = self.points(term, self.channels(term, posterior))
                operator = feature_operator(points, mask, posterior.dtype, backend)
            filters.append(GaussianFilter.build(operator, self.normalize, valid, posterior))
        return filters

    def restore_filters(self, saved: Sequence[Tensor]) -> list[GaussianFilter]:
        """The filters again, from what each one saved."""
        backend = self.chosen_backend
        masked = self.mask is not None
        filters = []
        for index, term in enumerate(self.terms()):
            after, *tables = saved[index * SAVED_COUNT : (index + 1) * SAVED_COUNT]
            if term.reference is None:
                operator: Operator = grid_operator(self.shape, term.steps, backend, after.device)
            else:
                channels = len(term.feature_sigmas)
                if term.reference == "posterior":
                    channels = posterior_dimensions(channels, full=self.full_posterior)
                operator = restore_feature_operator(Tables(*tables), len(self.shape) + channels, backend)
            filters.append(GaussianFilter.restore(operator, self.normalize, masked, after, batch=len(self.unary)))
        return filters


# The tensors come first.
TENSOR_FIELDS = MeanFieldInputs._fields[: SCHEMA.count("Tensor")]


def per_axis(name: str, value: Any, axes: int, *, default: float, positive: bool) -> Tensor:
    """One float64 number for each axis, on the CPU."""
    if value is None:
        value = default
    if not torch.compiler.is_compiling():
        return torch.tensor(one_each(name, value, axes, "axis", positive=positive), dtype=torch.float64, device="cpu")
    # To read the values here would tie the graph to them. The operation checks them.
    if not isinstance(value, Sequence):
        value = [value]
    one = torch.ones((), dtype=torch.float64, device="cpu")
    numbers = []
    for number in value:
        if not isinstance(number, (int, float)):
            number = torch.as_tensor(number).cpu()
        numbers.append((one * number).flatten())
    return torch.cat(numbers).detach().expand(axes).contiguous()


def spacings_by_item(spacing: Any, batch: int, axes: int) -> list[Any]:
    """Return one spacing for the whole batch or, if `spacing` has rows that differ, one for each item.

    A row may be MONAI's `pixdim`: that of a `MetaTensor`, or the eight numbers of a NIfTI header.
    """
    if not _has_axes(spacing) or len(spacing) != batch or not _has_axes(spacing[0]) or len(spacing[0]) < axes:
        return [spacing]
    rows = []
    for row in spacing:
        if len(row) == _NIFTI_PIXDIM:
            row = row[1 : 1 + axes]
        elif len(row) == 3 and axes == 2:  # a MetaTensor of a picture may have a 3D affine
            row = row[:axes]
        rows.append(row)
    if torch.compiler.is_compiling():
        return rows
    distinct = {as_numbers("spacing", row, positive=True) for row in rows}
    if len(distinct) == 1:
        return rows[:1]
    # With as many items as axes, a collated tuple has the very form of `pixdim`, and only its values hint at it.
    if batch == axes and isinstance(spacing, list) and all(len(set(row)) == 1 for row in distinct):
        warnings.warn(
            "spacing is read as a row for each item. If a DataLoader collated it from tuples, it has a row for each "
            "axis: pass torch.stack(spacing, 1). To say that it is right, pass torch.stack(spacing).",
            stacklevel=2,
        )
    return rows


def _has_axes(value: Any) -> bool:
    if isinstance(value, (Tensor, np.ndarray)):
        return value.ndim > 0 and len(value) > 0
    return isinstance(value, (list, tuple)) and len(value) > 0


def flat_mask(mask: Tensor, logits: Tensor) -> Tensor:
    """A mask of (B, *S) or (B, 1, *S) as (B, 1, N), on the device of the logits."""
    batch, _, *shape = logits.shape
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}, not a tensor: convert it with torch.as_tensor.")
    if mask.shape not in ((batch, *shape), (batch, 1, *shape)):
        raise ValueError(f"mask has shape {tuple(mask.shape)}; expected {(batch, *shape)} or {(batch, 1, *shape)}.")
    if mask.dtype == torch.float64:  # which Apple's GPUs lack
        mask = mask.float()
    return mask.detach().to(logits.device).reshape(batch, 1, math.prod(shape))


def check_mask_values(mask: Tensor | None) -> None:
    if mask is None or mask.dtype == torch.bool:
        return
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("mask holds values other than 0 and 1; pass a boolean tensor, True where valid.")
