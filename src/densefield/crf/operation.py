"""The whole CRF as one registered operation, `torch.ops.densefield.mean_field`, and its backward pass."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from densefield.crf import mean_field
from densefield.crf.problem import SCHEMA, MeanFieldInputs
from densefield.crf.second_derivative import Link, tracked_pull_back
from densefield.crf.sources import source_gradients
from densefield.filtering.backends import Backend
from densefield.filtering.gaussian import saved_dtypes
from densefield.filtering.registration import (
    kept_for_backward,
    of_unknown_length,
    refuse_forward_mode,
    refuse_second_derivative,
    register,
    register_gradients,
)


def solve(problem: MeanFieldInputs) -> Tensor:
    """The refined logits, differentiable in the unary, the mixing and the problem's sources."""
    refuse_forward_mode(problem.unary, problem.mixing, problem.log_factors, problem.image, problem.features)
    if problem.keep and not torch.compiler.is_compiling():
        problem = problem._replace(link=Link.apply(problem.unary))
    return torch.ops.densefield.mean_field(*problem)[0]


def fastest_solver(backend: Backend, dtype: torch.dtype) -> ModuleType:
    """`mean_field` or its fused twin."""
    if backend == "numba" and dtype == torch.float32:
        from densefield.crf import fused

        return fused
    return mean_field


def _solver(problem: MeanFieldInputs) -> ModuleType:
    return mean_field if problem.sources else fastest_solver(problem.chosen_backend, problem.unary.dtype)


def _forward(*inputs: Any) -> tuple[Tensor, list[Tensor]]:
    problem = MeanFieldInputs(*inputs)
    problem.check()
    solver, unary = _solver(problem), problem.unary.contiguous().flatten(2)
    posteriors = [solver.first_posterior(unary)]
    filters = problem.build_filters(posteriors[0])
    refined = solver.iterate(unary, posteriors, filters, problem.mixing, problem.iterations, problem.keep)
    saved = []
    if problem.keep:
        saved = [posterior.flatten() for posterior in posteriors]
        saved += [tensor for blur in filters for tensor in blur.saved(unary, problem.chosen_backend)]
    # Detached, as autograd forbids changing in place an output that is a view.
    return refined.view(problem.unary.shape).detach(), saved


def _fake_forward(*inputs: Any) -> tuple[Tensor, list[Tensor]]:
    problem = MeanFieldInputs(*inputs)
    of_a_filter = saved_dtypes(problem.unary.dtype, problem.backend)
    dtypes = [problem.unary.dtype] * int(problem.iterations) + of_a_filter * len(problem.references.split())
    return problem.unary.new_empty(problem.unary.shape), of_unknown_length(problem.unary, dtypes * problem.keep)


def _differentiated(problem: MeanFieldInputs) -> list[str]:
    """The inputs that the backward operation gives a gradient for, in order."""
    return ["unary", "mixing", *(name for name in problem.sources.split() if name != "posterior")]


def _backward(cotangent: Tensor, saved: list[Tensor], *inputs: Any) -> list[Tensor]:
    problem, cotangent = MeanFieldInputs(*inputs), cotangent.contiguous().flatten(2)
    batch, _, points = cotangent.shape
    posteriors = [posterior.view(batch, -1, points) for posterior in saved[: problem.iterations]]
    filters = problem.restore_filters(saved[problem.iterations :])
    gradients: dict[str, Tensor] = {}
    if torch.is_grad_enabled() and problem.link is not None:
        in_unary, in_mixing = tracked_pull_back(cotangent, posteriors, filters, problem.mixing, problem.link.flatten(2))
    elif problem.sources:
        cotangents: list[Tensor] = []
        in_unary, in_mixing = mean_field.pull_back(cotangent, posteriors, filters, problem.mixing, cotangents.append)
        gradients = source_gradients(problem, filters, posteriors, cotangents[::-1])
        if "posterior" in gradients:
            in_unary += mean_field.through_softmax(gradients["posterior"], posteriors[0])
    else:
        in_unary, in_mixing = _solver(problem).pull_back(cotangent, posteriors, filters, problem.mixing)
    gradients |= {"unary": in_unary.reshape(problem.unary.shape), "mixing": in_mixing}
    return [gradients[name].contiguous() for name in _differentiated(problem)]


def _fake_backward(cotangent: Tensor, saved: list[Tensor], *inputs: Any) -> list[Tensor]:
    problem = MeanFieldInputs(*inputs)
    fields = [getattr(problem, name) for name in _differentiated(problem)]
    return [field.new_empty(field.shape) for field in fields]


def _gradients(ctx: Any, cotangent: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if cotangent is None:
        return (None,) * len(MeanFieldInputs._fields)
    saved, inputs = kept_for_backward(ctx)
    problem = MeanFieldInputs(*inputs)
    needed = {
        name for name, wanted in zip(MeanFieldInputs._fields, ctx.needs_input_grad, strict=True) if wanted is True
    }
    if not problem.keep or not needed <= {"link", *_differentiated(problem)}:
        raise RuntimeError("The CRF was traced without this gradient: export it with inputs that require one.")
    if not torch.is_grad_enabled():
        found = torch.ops.densefield.mean_field_backward(cotangent, saved, *inputs)
    elif problem.sources or problem.link is None:
        refuse_second_derivative()
    else:  # outside the operation, so that autograd can follow
        with torch.autocast(cotangent.device.type, enabled=False):
            found = _backward(cotangent, saved, *inputs)
    gradients = dict(zip(_differentiated(problem), found, strict=True))
    return tuple(gradients.get(name) for name in MeanFieldInputs._fields)


def _read_by_backward(*inputs: Any) -> list[bool]:
    unread = {"unary", "mask"} if MeanFieldInputs(*inputs).sources else {"unary", "mask", "image", "features"}
    return [name not in unread for name in MeanFieldInputs._fields[: SCHEMA.count("Tensor")]]


register("mean_field", f"({SCHEMA}) -> (Tensor, Tensor[])", _forward, _fake_forward)
register("mean_field_backward", f"(Tensor cotangent, Tensor[] saved, {SCHEMA}) -> Tensor[]", _backward, _fake_backward)
register_gradients("mean_field", _gradients, _read_by_backward)
