"""The whole CRF as one registered operation, `torch.ops.densefield.mean_field`, and its backward pass."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from densefield.crf import mean_field
from densefield.crf.problem import SCHEMA, Problem
from densefield.crf.sources import source_gradients
from densefield.filtering.gaussian import SAVED_DTYPES
from densefield.filtering.registration import (
    kept_for_backward,
    of_unknown_length,
    refuse_second_derivative,
    register,
)


def solve(problem: Problem) -> Tensor:
    """The refined logits, differentiable in the unary, the mixing and the problem's sources."""
    return torch.ops.densefield.mean_field(*problem)[0]


def _solver(problem: Problem) -> ModuleType:
    if problem.backend == "numba" and problem.unary.dtype == torch.float32 and not problem.sources:
        from densefield.crf import fused

        return fused
    return mean_field


def _forward(*inputs: Any) -> tuple[Tensor, list[Tensor]]:
    problem = Problem(*inputs)
    problem.check()
    solver, unary = _solver(problem), problem.unary.contiguous().flatten(2)
    posteriors = [solver.first_posterior(unary)]
    filters = problem.build_filters(posteriors[0])
    refined = solver.iterate(unary, posteriors, filters, problem.mixing, problem.iterations, problem.keep)
    saved = []
    if problem.keep:
        saved = [*map(torch.flatten, posteriors), *(tensor for blur in filters for tensor in blur.saved(unary))]
    return refined.view(problem.unary.shape), saved


def _fake_forward(*inputs: Any) -> tuple[Tensor, list[Tensor]]:
    problem = Problem(*inputs)
    dtypes = (None,) * int(problem.iterations) + SAVED_DTYPES * len(problem.references.split())
    return problem.unary.new_empty(problem.unary.shape), of_unknown_length(problem.unary, dtypes * problem.keep)


def _differentiated(problem: Problem) -> list[str]:
    """The inputs that the backward operation gives a gradient for, in order."""
    return ["unary", "mixing", *(name for name in problem.sources.split() if name != "posterior")]


def _backward(cotangent: Tensor, saved: list[Tensor], *inputs: Any) -> list[Tensor]:
    problem, cotangent = Problem(*inputs), cotangent.contiguous().flatten(2)
    batch, _, points = cotangent.shape
    posteriors = [posterior.view(batch, -1, points) for posterior in saved[: problem.iterations]]
    filters = problem.restore_filters(posteriors[0], saved[problem.iterations :])
    gradients: dict[str, Tensor] = {}
    if problem.sources:
        cotangents: list[Tensor] = []
        in_unary, in_mixing = mean_field.pull_back(cotangent, posteriors, filters, problem.mixing, cotangents.append)
        gradients = source_gradients(problem, filters, posteriors, cotangents[::-1])
        if "posterior" in gradients:
            in_unary += mean_field.through_softmax(gradients["posterior"], posteriors[0])
    else:
        in_unary, in_mixing = _solver(problem).pull_back(cotangent, posteriors, filters, problem.mixing)
    gradients |= {"unary": in_unary.view(problem.unary.shape), "mixing": in_mixing}
    return [gradients[name].contiguous() for name in _differentiated(problem)]


def _fake_backward(cotangent: Tensor, saved: list[Tensor], *inputs: Any) -> list[Tensor]:
    problem = Problem(*inputs)
    fields = [getattr(problem, name) for name in _differentiated(problem)]
    return [field.new_empty(field.shape) for field in fields]


def _tracked_backward(cotangent: Tensor, saved: list[Tensor], *inputs: Any) -> list[Tensor]:
    """`_backward` in steps that autograd can follow, for a second derivative."""
    problem = Problem(*inputs)
    if problem.sources:
        refuse_second_derivative()
    with torch.autocast(cotangent.device.type, enabled=False):
        unary = problem.unary.flatten(2)
        posteriors = [mean_field.first_posterior(unary)]
        filters = problem.restore_filters(posteriors[0].detach(), saved[problem.iterations :])
        mean_field.iterate(unary, posteriors, filters, problem.mixing, problem.iterations, keep=True)
        in_unary, in_mixing = mean_field.pull_back(cotangent.flatten(2), posteriors, filters, problem.mixing)
    return [in_unary.reshape(cotangent.shape), in_mixing]


def _gradients(ctx: Any, cotangent: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    gradients = {}
    if cotangent is not None:
        saved, inputs = kept_for_backward(ctx)
        backward = _tracked_backward if torch.is_grad_enabled() else torch.ops.densefield.mean_field_backward
        gradients = dict(zip(_differentiated(Problem(*inputs)), backward(cotangent, saved, *inputs), strict=True))
    return tuple(gradients.get(name) for name in Problem._fields)


register("mean_field", f"({SCHEMA}) -> (Tensor, Tensor[])", _forward, _fake_forward, _gradients)
register("mean_field_backward", f"(Tensor cotangent, Tensor[] saved, {SCHEMA}) -> Tensor[]", _backward, _fake_backward)
