"""The CRF's less usual gradients: those in the reference maps and the sigmas, and second derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from densefield.crf.inputs import MeanFieldInputs, PairwiseTerm
from densefield.crf.mean_field import mix, pull_back, through_softmax
from densefield.crf.sigmas import pull_back_to_posterior, scale_reference
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.registration import stand_in
from densefield.filtering.sigma_gradient import sampled_sigma_gradient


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
    # (B, iterations, C, N). To a filter, the iterations are just more channels.
    sent = _stack_all_classes(posteriors, classes, total=1)
    result_gradients = _stack_all_classes(cotangents, classes, total=0)
    posterior = sent[:, 0]

    gradients: dict[str, Tensor] = {}
    sigma_gradients = []
    for term, blur, matrix in zip(inputs.terms(), filters, inputs.mixing, strict=True):
        if term.reference not in sources and "log_factors" not in sources:
            continue
        received = mix(matrix.T, result_gradients.flatten(0, 1)).view_as(sent)
        if term.reference in sources:
            gradient = _reference_gradient(inputs, term, blur, sent, received)
            gradients[term.reference] = gradient + gradients.get(term.reference, 0)
        if inputs.log_factors is not None and "log_factors" in sources:
            gradient = _log_sigma_gradient(inputs, term, blur, sent, received)
            sigma_gradients.append(gradient.to(inputs.log_factors))
    if "posterior" in gradients:
        gradients["posterior"] = through_softmax(gradients["posterior"], posterior)
    if sigma_gradients:
        gradients["log_factors"] = torch.cat(sigma_gradients)
    return gradients


def _stack_all_classes(fields: Sequence[Tensor], classes: int, total: int) -> Tensor:
    """Stack (B, C, N) fields on a second axis. Where the engine left out the first class, it is the rest of `total`."""
    batch, _, points = fields[0].shape
    stack = fields[0].new_empty(batch, len(fields), classes, points)
    for index, field in enumerate(fields):
        stack[:, index, -field.shape[1] :] = field
        if field.shape[1] < classes:
            stack[:, index, 0] = total - field.sum(1)
    return stack


def _reference_gradient(
    inputs: MeanFieldInputs, term: PairwiseTerm, blur: GaussianFilter, sent: Tensor, received: Tensor
) -> Tensor:
    channels = inputs.channels(term, sent[:, 0])
    gradient = torch.zeros_like(channels)
    for iteration in range(sent.shape[1]):  # one at a time, as each takes a lattice of all its channels
        gradient += blur.source_gradient(channels, sent[:, iteration].contiguous(), received[:, iteration])
    if term.reference == "posterior":
        return pull_back_to_posterior(gradient, term.feature_sigmas, full=inputs.full_posterior)
    return scale_reference(gradient, term.feature_sigmas)


def _log_sigma_gradient(
    inputs: MeanFieldInputs, term: PairwiseTerm, blur: GaussianFilter, sent: Tensor, received: Tensor
) -> Tensor:
    """The gradient in one kernel's log sigmas."""
    values = sent.flatten(1, 2)
    cotangent = received.flatten(1, 2)
    # A feature is a quantity over its sigma, so its derivative in the log sigma is minus itself.
    if term.reference is None:
        steps = torch.tensor(term.steps, dtype=torch.float64)
        return -steps * blur.source_gradient(steps, values, cotangent)
    reference = inputs.reference(term.reference, sent[:, 0])
    points = inputs.points(term, scale_reference(reference, term.feature_sigmas))
    if inputs.backend != "exact":
        return sampled_sigma_gradient(blur, points, values, cotangent, inputs.chosen_backend)
    features = points.stacked()
    return -(features * blur.source_gradient(features, values, cotangent)).sum((0, 2))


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
