"""Gradients in what the filters were built from: the reference maps and the sigmas."""

from collections.abc import Sequence

import torch
from torch import Tensor

from densefield.crf.mean_field import mix
from densefield.crf.problem import MeanFieldInputs, Term
from densefield.crf.scaling import scale_reference
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.sigma_gradient import sampled_sigma_gradient


def source_gradients(
    problem: MeanFieldInputs,
    filters: Sequence[GaussianFilter],
    posteriors: Sequence[Tensor],
    cotangents: Sequence[Tensor],
) -> dict[str, Tensor]:
    """The gradient in each of `problem.sources`, from every iteration's input and its output's gradient."""
    wanted = problem.sources.split()
    gradients: dict[str, Tensor] = {}
    in_sigmas = []
    for term, blur, matrix in zip(problem.terms(), filters, problem.mixing, strict=True):
        calls = [(sent, mix(matrix.T, cotangent)) for sent, cotangent in zip(posteriors, cotangents, strict=True)]
        scaled = None
        if term.reference is not None:
            scaled = scale_reference(problem.reference(term.reference, posteriors[0]), term.feature_sigmas)
            if term.reference in wanted:
                gradient = scale_reference(_summed_gradient(blur, scaled, calls), term.feature_sigmas)
                gradients[term.reference] = gradient + gradients.get(term.reference, 0)
        if problem.log_factors is not None and "log_factors" in wanted:
            in_sigmas.append(_in_log_sigmas(problem, term, blur, scaled, calls).to(problem.log_factors))
    if in_sigmas:
        gradients["log_factors"] = torch.cat(in_sigmas)
    return gradients


def _in_log_sigmas(
    problem: MeanFieldInputs,
    term: Term,
    blur: GaussianFilter,
    scaled: Tensor | None,
    calls: list[tuple[Tensor, Tensor]],
) -> Tensor:
    # A feature is a quantity over its sigma, so its derivative in the log sigma is minus itself.
    if scaled is None:
        steps = torch.tensor(term.steps, dtype=torch.float64)
        return -steps * _summed_gradient(blur, steps, calls)
    points = problem.points(term, scaled)
    if problem.backend != "exact":
        return sampled_sigma_gradient(blur, points, calls)
    features = points.stacked()
    return -(features * _summed_gradient(blur, features, calls)).sum((0, 2))


def _summed_gradient(blur: GaussianFilter, source: Tensor, calls: list[tuple[Tensor, Tensor]]) -> Tensor:
    total = blur.source_gradient(source, *calls[0])
    for call in calls[1:]:
        total += blur.source_gradient(source, *call)
    return total
