"""The CRF's less usual gradients: those in the reference maps and the sigmas, and second derivatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from densefield.crf.inputs import MeanFieldInputs, PairwiseTerm
from densefield.crf.mean_field import mix, pull_back, through_softmax
from densefield.crf.sigmas import pull_back_to_posterior, scale_reference
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.registration import stand_in
from densefield.filtering.sigma_gradient import sampled_sigma_gradient

# Up to here a call costs more than its memory does.
_FEW_NUMBERS = 2**21


class _FilterCalls(NamedTuple):
    """What a filter was given in each iteration, and the gradient in what it returned."""

    blur: GaussianFilter
    sent: list[Tensor]
    received: list[Tensor]

    def source_gradient(self, source: Tensor) -> Tensor:
        blur, sent, received = self
        if len(sent) * sent[0].numel() <= _FEW_NUMBERS:  # to a filter, the iterations are just more channels
            return blur.source_gradient(source, torch.cat(sent, dim=1), torch.cat(received, dim=1))
        total = torch.zeros_like(source)
        for values, cotangent in zip(sent, received, strict=True):
            total += blur.source_gradient(source, values.contiguous(), cotangent)
        return total


def source_gradients(
    inputs: MeanFieldInputs,
    filters: Sequence[GaussianFilter],
    posteriors: Sequence[Tensor],
    cotangents: Sequence[Tensor],
) -> dict[str, Tensor]:
    """The gradient in each of `inputs.sources`, from every iteration's posterior and the gradient in its result.

    That in "posterior" is taken back to the logits.
    """
    sources = inputs.sources.split()
    classes = inputs.unary.shape[1]
    posterior = with_first_class(posteriors[0], classes, total=1)
    if inputs.normalize == "mean":
        # The first probability is one less the others, and the mean of ones depends on nothing.
        sent = [field[:, 1 - classes :] for field in posteriors]
        matrices = inputs.mixing.mT[:, 1:] - inputs.mixing.mT[:, :1]
    else:
        sent = [with_first_class(field, classes, total=1) for field in posteriors]
        matrices = inputs.mixing.mT

    gradients: dict[str, Tensor] = {}
    sigma_gradients = []
    for term, blur, matrix in zip(inputs.terms(), filters, matrices, strict=True):
        if term.reference not in sources and "log_factors" not in sources:
            continue
        calls = _FilterCalls(blur, sent, [_mix_gradient(matrix, cotangent) for cotangent in cotangents])
        if term.reference in sources:
            gradient = _reference_gradient(inputs, term, posterior, calls)
            gradients[term.reference] = gradient + gradients.get(term.reference, 0)
        if inputs.log_factors is not None and "log_factors" in sources:
            gradient = _log_sigma_gradient(inputs, term, posterior, calls)
            sigma_gradients.append(gradient.to(inputs.log_factors))
    if "posterior" in gradients:
        gradients["posterior"] = through_softmax(gradients["posterior"], posterior)
    if sigma_gradients:
        gradients["log_factors"] = torch.cat(sigma_gradients)
    return gradients


def with_first_class(field: Tensor, classes: int, total: int) -> Tensor:
    """A (B, C, N) field that sums to `total` over the classes, of which the engine may have left out the first."""
    if field.shape[1] == classes:
        return field
    return torch.cat([total - field.sum(1, keepdim=True), field], dim=1)


def _mix_gradient(matrix: Tensor, gradient: Tensor) -> Tensor:
    """`mix` for a gradient whose first class the engine may have left out, as it is minus the sum of the others."""
    if gradient.shape[1] < matrix.shape[1]:
        matrix = matrix[:, 1:] - matrix[:, :1]
    return mix(matrix, gradient)


def _reference_gradient(inputs: MeanFieldInputs, term: PairwiseTerm, posterior: Tensor, calls: _FilterCalls) -> Tensor:
    gradient = calls.source_gradient(inputs.channels(term, posterior))
    if term.reference == "posterior":
        return pull_back_to_posterior(gradient, term.feature_sigmas, full=inputs.full_posterior)
    return scale_reference(gradient, term.feature_sigmas)


def _log_sigma_gradient(inputs: MeanFieldInputs, term: PairwiseTerm, posterior: Tensor, calls: _FilterCalls) -> Tensor:
    """The gradient in one kernel's log sigmas."""
    # A feature is a quantity over its sigma, so its derivative in the log sigma is minus itself.
    if term.reference is None:
        steps = torch.tensor(term.steps, dtype=torch.float64)
        return -steps * calls.source_gradient(steps)
    reference = inputs.reference(term.reference, posterior)
    points = inputs.points(term, scale_reference(reference, term.feature_sigmas))
    if inputs.backend != "exact":
        return sampled_sigma_gradient(calls.blur, points, calls.sent, calls.received, inputs.chosen_backend)
    features = points.stacked()
    return -(features * calls.source_gradient(features)).sum((0, 2))


class UnaryLink(torch.autograd.Function):
    """`unary − unary.detach()` in no memory. It lets a second derivative reach logits that were not kept."""

    @staticmethod
    def forward(ctx: Any, unary: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return stand_in(unary)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Tensor | None:
        return cotangent


def tracked_pull_back(
    cotangent: Tensor, posteriors: Sequence[Tensor], filters: Sequence[GaussianFilter], mixing: Tensor, link: Tensor
) -> tuple[Tensor, Tensor]:
    """A `pull_back` that autograd can follow, for second derivatives in the logits and the weights.

    Each saved posterior is first made a function of its logits again: softmax(z + δ) ∝ softmax(z) · exp(δ), where δ
    has the value zero and the derivatives of z.
    """
    tracked_posteriors = []
    delta = link
    for posterior in posteriors:
        odds = with_first_class(posterior, cotangent.shape[1], total=1) * delta.exp()
        tracked = odds / odds.sum(1, keepdim=True)
        tracked_posteriors.append(tracked)
        messages = torch.stack([mix(matrix, blur(tracked)) for matrix, blur in zip(mixing, filters, strict=True)])
        delta = link + (messages - messages.detach()).sum(0)
    return pull_back(cotangent, tracked_posteriors, filters, mixing)
