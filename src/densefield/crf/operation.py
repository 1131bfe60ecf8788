"""The whole CRF as one registered operation, `torch.ops.densefield.mean_field`, and its backward pass."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from densefield.crf import masks, mean_field
from densefield.crf.gradients import UnaryLink, source_gradients, tracked_pull_back
from densefield.crf.inputs import SCHEMA, TENSOR_FIELDS, MeanFieldInputs
from densefield.filtering.checks import as_finite
from densefield.filtering.gaussian import saved_dtypes
from densefield.filtering.registration import (
    refuse_forward_mode,
    refuse_second_derivative,
    register,
    register_gradients,
    saved_and_inputs,
    tensors_of_unknown_length,
)

_SUREST_LOGIT = 1e30  # stands in for infinity, which less itself would be NaN


def solve(inputs: MeanFieldInputs) -> Tensor:
    """The refined logits, differentiable in the unary, the mixing and `inputs.sources`."""
    refuse_forward_mode(inputs.unary, inputs.mixing, inputs.log_factors, inputs.image, inputs.features)
    if inputs.keep and not torch.compiler.is_compiling():
        inputs = inputs._replace(link=UnaryLink.apply(inputs.unary))
    refined, _ = torch.ops.densefield.mean_field(*inputs)
    return refined


def _choose_solver(inputs: MeanFieldInputs) -> ModuleType:
    """The module `mean_field` or its twin `cpu`. Both have `first_posterior`, `iterate` and `pull_back`."""
    if inputs.chosen_backend == "numba" and inputs.unary.dtype == torch.float32:
        from densefield.crf import cpu  # only now, as it loads Numba

        return cpu
    return mean_field


def _forward(*arguments: Any) -> tuple[Tensor, list[Tensor]]:
    """The refined logits and, for a backward pass, each iteration's posterior and then each filter's tensors."""
    given = MeanFieldInputs(*arguments)
    given.check()
    inputs = given.with_finite_references()._replace(unary=as_finite(given.unary, _SUREST_LOGIT))
    solver = _choose_solver(inputs)
    unary = inputs.unary.contiguous().flatten(2)
    if inputs.multilabel:
        iterate = masks.iterate if solver is mean_field else solver.iterate_masks
        posteriors = []
        filters = inputs.build_filters(unary)
    else:
        iterate = solver.iterate
        posteriors = [solver.first_posterior(unary)]
        filters = inputs.build_filters(posteriors[0])
    refined = iterate(unary, posteriors, filters, inputs.mixing, inputs.iterations, inputs.keep)
    refined = given.pass_on_faults(inputs, refined)
    saved = []
    if inputs.keep:
        saved = [posterior.flatten() for posterior in posteriors]
        for blur in filters:
            saved += blur.saved(unary, inputs.chosen_backend)
    # Detached, as autograd forbids changing in place an output that is a view.
    return refined.view(inputs.unary.shape).detach(), saved


def _fake_forward(*arguments: Any) -> tuple[Tensor, list[Tensor]]:
    inputs = MeanFieldInputs(*arguments)
    unary = inputs.unary
    dtypes = []
    if inputs.keep:
        dtypes = [unary.dtype] * int(inputs.iterations)
        dtypes += saved_dtypes(unary.dtype, inputs.backend) * len(inputs.references.split())
    return unary.new_empty(unary.shape), tensors_of_unknown_length(unary, dtypes)


def _differentiated_fields(inputs: MeanFieldInputs) -> list[str]:
    """The inputs that the backward operation gives a gradient for, in order. The posterior's is part of the unary's."""
    sources = [name for name in inputs.sources.split() if name != "posterior"]
    return ["unary", "mixing", *sources]


def _backward(cotangent: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    inputs = MeanFieldInputs(*arguments)
    if inputs.sources:
        inputs = inputs.with_finite_references()
    mixing = inputs.mixing
    cotangent = cotangent.contiguous().flatten(2)
    batch, _, points = cotangent.shape
    posteriors = [posterior.view(batch, -1, points) for posterior in saved[: inputs.iterations]]
    filters = inputs.restore_filters(saved[inputs.iterations :])

    gradients: dict[str, Tensor] = {}
    if inputs.multilabel:
        unary_gradient, mixing_gradient = masks.pull_back(cotangent, posteriors, filters, mixing)
    elif torch.is_grad_enabled() and inputs.link is not None:
        link = inputs.link.flatten(2)
        unary_gradient, mixing_gradient = tracked_pull_back(cotangent, posteriors, filters, mixing, link)
    elif inputs.sources:
        cotangents: list[Tensor] = []
        solver = _choose_solver(inputs)
        unary_gradient, mixing_gradient = solver.pull_back(cotangent, posteriors, filters, mixing, cotangents)
        gradients = source_gradients(inputs, filters, posteriors, cotangents)
        if "posterior" in gradients:
            unary_gradient += gradients["posterior"]
    else:
        unary_gradient, mixing_gradient = _choose_solver(inputs).pull_back(cotangent, posteriors, filters, mixing)
    gradients["unary"] = unary_gradient.reshape(inputs.unary.shape)
    gradients["mixing"] = mixing_gradient
    return [gradients[name].contiguous() for name in _differentiated_fields(inputs)]


def _fake_backward(cotangent: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    inputs = MeanFieldInputs(*arguments)
    fields = [getattr(inputs, name) for name in _differentiated_fields(inputs)]
    return [field.new_empty(field.shape) for field in fields]


def _gradients(ctx: Any, cotangent: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if cotangent is None:
        return (None,) * len(MeanFieldInputs._fields)
    saved, arguments = saved_and_inputs(ctx)
    inputs = MeanFieldInputs(*arguments)
    differentiated = _differentiated_fields(inputs)
    needed = {name for name, is_needed in zip(TENSOR_FIELDS, ctx.needs_input_grad, strict=False) if is_needed}
    if not inputs.keep or not needed <= {"link", *differentiated}:
        raise RuntimeError("The CRF was traced without this gradient: export it with inputs that require one.")

    if not torch.is_grad_enabled():
        gradients = torch.ops.densefield.mean_field_backward(cotangent, saved, *arguments)
    elif inputs.multilabel:
        raise RuntimeError("A multilabel CRF has no second derivative: call backward without create_graph.")
    elif inputs.sources or inputs.link is None:
        refuse_second_derivative()
    else:  # outside the operation, so that autograd can follow
        with torch.autocast(cotangent.device.type, enabled=False):
            gradients = _backward(cotangent, saved, *arguments)
    gradient_by_name = dict(zip(differentiated, gradients, strict=True))
    return tuple(gradient_by_name.get(name) for name in MeanFieldInputs._fields)


def _read_by_backward(*arguments: Any) -> list[bool]:
    unread = {"unary", "mask"}
    if not MeanFieldInputs(*arguments).sources:
        unread |= {"image", "features"}
    return [name not in unread for name in TENSOR_FIELDS]


register("mean_field", f"({SCHEMA}) -> (Tensor, Tensor[])", _forward, _fake_forward)
register("mean_field_backward", f"(Tensor cotangent, Tensor[] saved, {SCHEMA}) -> Tensor[]", _backward, _fake_backward)
register_gradients("mean_field", _gradients, _read_by_backward)
