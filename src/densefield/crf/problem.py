"""One call of the CRF, as the registered operations receive it, and the filters that it asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from densefield.crf.kernel import as_numbers
from densefield.crf.scaling import scale_posterior, scale_reference
from densefield.crf.sigmas import current_sigmas
from densefield.filtering.backends import (
    Backend,
    choose_backend,
    feature_operator,
    grid_operator,
    restore_feature_operator,
)
from densefield.filtering.checks import check_finite
from densefield.filtering.gaussian import SAVED_COUNT, GaussianFilter
from densefield.filtering.operator import Operator, Tables
from densefield.filtering.points import Points
from densefield.options.crf import Normalization

SCHEMA = (
    "Tensor unary, Tensor? link, Tensor mixing, Tensor? log_factors, Tensor? image, Tensor? features, Tensor? mask, "
    "Tensor spacing, Tensor origin, str references, float[] sigmas, int iterations, str normalize, str? backend, "
    "bool keep, str sources"
)


@dataclass(frozen=True)
class Term:
    """One kernel at its current sigmas."""

    reference: str | None
    steps: tuple[float, ...]  # a voxel's size in sigmas, along each axis
    feature_sigmas: np.ndarray


class MeanFieldInputs(NamedTuple):
    """An operation takes only tensors, numbers and strings, so lists of names are joined by spaces."""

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
    keep: bool  # whether a backward pass may follow
    sources: str  # which of "log_factors", "image", "features" and "posterior" get a gradient through the filters

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.unary.shape[2:])

    @property
    def chosen_backend(self) -> Backend:
        return choose_backend(self.backend, self.unary.device)

    def check(self) -> None:
        """The checks that read the data, which `torch.compile` could not trace."""
        as_numbers("spacing", self.spacing.tolist(), positive=True)
        as_numbers("origin", self.origin.tolist(), positive=False)
        check_finite(
            {"logits": self.unary, "image": self.image, "features": self.features},
            parameters={"The CRF's weights": self.mixing, "The CRF's learned sigmas": self.log_factors},
        )
        if self.mask is not None and self.mask.dtype != torch.bool and ((self.mask != 0) & (self.mask != 1)).any():
            raise ValueError("mask holds values other than 0 and 1; pass a boolean tensor, True where valid.")

    def terms(self) -> list[Term]:
        terms, sigmas, axes = [], current_sigmas(self.sigmas, self.log_factors), len(self.shape)
        for name in self.references.split():
            channels = 0 if name == "none" else self.reference(name, self.unary).shape[1]
            in_position, in_features, sigmas = sigmas[:axes], sigmas[axes : axes + channels], sigmas[axes + channels :]
            terms.append(
                Term(None if name == "none" else name, tuple(self.spacing.tolist() / in_position), in_features)
            )
        return terms

    def reference(self, name: str, posterior: Tensor) -> Tensor:
        return posterior if name == "posterior" else getattr(self, name)

    def points(self, term: Term, channels: Tensor) -> Points:
        return Points(channels, self.shape, tuple(self.origin.tolist()), term.steps)

    def build_filters(self, posterior: Tensor) -> list[GaussianFilter]:
        mask = None if self.mask is None else self.mask.bool().contiguous()
        valid = None if mask is None else mask.to(posterior.dtype)
        filters, backend = [], self.chosen_backend
        for term in self.terms():
            if term.reference is None:
                operator: Operator = grid_operator(self.shape, term.steps, backend, posterior.device)
            else:
                scale = scale_posterior if term.reference == "posterior" else scale_reference
                channels = scale(self.reference(term.reference, posterior), term.feature_sigmas)
                operator = feature_operator(self.points(term, channels), mask, posterior.dtype, backend)
            filters.append(GaussianFilter.build(operator, self.normalize, valid, posterior))
        return filters

    def restore_filters(self, saved: Sequence[Tensor]) -> list[GaussianFilter]:
        """The filters again, from what each one saved."""
        filters, backend, batch = [], self.chosen_backend, len(self.unary)
        for index, term in enumerate(self.terms()):
            after, *tables = saved[index * SAVED_COUNT : (index + 1) * SAVED_COUNT]
            if term.reference is None:
                operator: Operator = grid_operator(self.shape, term.steps, backend, after.device)
            else:
                dimensions = len(self.shape) + len(term.feature_sigmas) - (term.reference == "posterior")
                operator = restore_feature_operator(Tables(*tables), dimensions, backend)
            filters.append(GaussianFilter.restore(operator, self.normalize, self.mask is not None, after, batch))
        return filters
