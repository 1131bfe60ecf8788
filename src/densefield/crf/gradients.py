"""The CRF's less usual gradients: those in the reference maps and the sigmas, and second derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from densefield.crf.inputs import MeanFieldInputs, PairwiseTerm
from densefield.crf.mean_field import mix, pull_back
from densefield.crf.sigmas import scale_reference
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.registration import stand_in
from densefield.filtering.sigma_gradient import sampled_sigma_gradient

# What a filter was given in each iteration, and the gradient in what it returned.
_FilterCalls = list[tuple[Tensor, Tensor]]


def source_gradients(
    inputs: MeanFieldInputs,
    filters: Sequence[GaussianFilter],
    posteriors: Sequence[Tensor],
    cotangents: Sequence[Tensor],
) -> dict[str, Tensor]:
    """The gradient in each of `inputs.sources`, from every iteration's posterior and the gradient in its logits."""
    sources = inputs.sources.split()
    gradients: dict[str, Tensor] = {}
    sigma_gradients = []
    for term, blur, matrix in zip(inputs.terms(), filters, inputs.mixing, strict=True):
        calls = [(sent, mix(matrix.T, cotangent)) for sent, cotangent in zip(posteriors, cotangents, strict=True)]
        channels = None
        if term.reference is not None:
            channels = scale_reference(inputs.reference(term.reference, posteriors[0]), term.feature_sigmas)
            if term.reference in sources:
                gradient = scale_reference(_sum_source_gradients(blur, channels, calls), term.feature_sigmas)
                gradients[term.reference] = gradient + gradients.get(term.reference, 0)
        if inputs.log_factors is not None and "log_factors" in sources:
            sigma_gradients.append(_log_sigma_gradient(inputs, term, blur, channels, calls).to(inputs.log_factors))
    if sigma_gradients:
        gradients["log_factors"] = torch.cat(sigma_gradients)
    return gradients


def _log_sigma_gradient(
    inputs: MeanFieldInputs, term: PairwiseTerm, blur: GaussianFilter, channels: Tensor | None, calls: _FilterCalls
) -> Tensor:
    """The gradient in one kernel's log sigmas. `channels` is its reference over its sigmas, if it has one."""
    # A feature is a quantity over its sigma, so its derivative in the log sigma is minus itself.
    if channels is None:
        steps = torch.tensor(term.steps, dtype=torch.float64)
        return -steps * _sum_source_gradients(blur, steps, calls)
    points = inputs.points(term, channels)
    if inputs.backend != "exact":
        return sampled_sigma_gradient(blur, points, calls)
    features = points.stacked()
    return -(features * _sum_source_gradients(blur, features, calls)).sum((0, 2))


def _sum_source_gradients(blur: GaussianFilter, source: Tensor, calls: _FilterCalls) -> Tensor:
    total = blur.source_gradient(source, *calls[0])
    for values, cotangent in calls[1:]:
        total += blur.source_gradient(source, values, cotangent)
    return total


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
        if posterior.shape != cotangent.shape:  # the engine leaves out the first class
            posterior = torch.cat([1 - posterior.sum(1, keepdim=True), posterior], dim=1)
        odds = posterior * delta.exp()
        tracked = odds / odds.sum(1, keepdim=True)
        tracked_posteriors.append(tracked)
        messages = torch.stack([mix(matrix, blur(tracked)) for matrix, blur in zip(mixing, filters, strict=True)])
        delta = link + (messages - messages.detach()).sum(0)
    return pull_back(cotangent, tracked_posteriors, filters, mixing)
