"""The layer and the filter behave as PyTorch's own operations do."""

import copy
import io
import pickle
import shutil

import numpy as np
import pytest
import torch
from filtering.inputs import BACKENDS, random
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from densefield import DenseCRF, Kernel, WithCRF, gaussian_filter

# Torch's tracing raises this itself and hides it, which does not stop it from becoming an error here.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")

EVERY_KIND = [Kernel(reference=name, feature_sigma=0.7) for name in ("posterior", "image", "features", None)]
OPTIONS = {
    "default": {},
    "spatial": {"reference": None, "normalize": "none"},
    "torch": {"backend": "torch", "normalize": "symmetric"},
    "exact": {"backend": "exact", "learn_sigmas": True},
    "everything": {"kernels": EVERY_KIND, "weights": "full", "learn_sigmas": True, "reference_gradient": True},
}


def inputs(*shape):
    logits, image, features = (random(2, channels, *shape, seed=channels).requires_grad_() for channels in (3, 2, 1))
    return {"logits": logits, "image": image, "features": features, "mask": random(2, *shape) > -1}


def with_gradients(module, output, *tensors):
    wanted = [*tensors, *module.parameters()]
    return [output, *torch.autograd.grad(output, wanted, random(*output.shape, seed=9), materialize_grads=True)]


def small_model():
    torch.manual_seed(0)
    return WithCRF(nn.Conv2d(1, 3, 3, padding=1), DenseCRF(3, iterations=2))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    """Notes the calls to densefield's operations, with the arguments that they really get."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.namespace == "densefield":
            self.calls.append((operation, arguments))
        return operation(*arguments, **(keywords or {}))


def check_both_operations(run, differentiable):
    with Recorder() as recorder:
        run().square().sum().backward()
    (forward, arguments), (backward, backward_arguments) = recorder.calls

    def leaves(values, tracked):
        return [
            value.detach().contiguous().requires_grad_(place in tracked) if isinstance(value, torch.Tensor) else value
            for place, value in enumerate(values)
        ]

    assert set(torch.library.opcheck(forward, leaves(arguments, differentiable)).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(backward, leaves(backward_arguments, ())).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_layers_operations_pass_opcheck(name):
    crf = DenseCRF(3, iterations=2, **OPTIONS[name])
    check_both_operations(
        lambda: crf(**inputs(5, 6)), differentiable=(0, 2, 3) if name != "everything" else (0, 2, 3, 4, 5)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_filters_operations_pass_opcheck(backend):
    values, features = random(2, 2, 30).requires_grad_(), random(2, 3, 30, seed=1).requires_grad_()
    check_both_operations(lambda: gaussian_filter(values, features, backend=backend), differentiable=range(2))


@pytest.mark.parametrize("name", ["default", "everything"])
def test_the_layer_compiles_as_one_graph_for_any_size_and_spacing(name):
    crf = DenseCRF(3, iterations=2, **OPTIONS[name])
    compiled = torch.compile(crf, fullgraph=True, backend="aot_eager")
    for shape, spacing in (((5, 6), (1.0, 2.0)), ((7, 9), (0.5, 1.5)), ((8, 4), (3.0, 0.7))):
        given = inputs(*shape)
        fields = given["logits"], given["image"], given["features"]
        found, expected = (with_gradients(crf, layer(**given, spacing=spacing), *fields) for layer in (compiled, crf))
        torch.testing.assert_close(found, expected)


def test_the_filter_compiles_as_one_graph():
    fields = random(2, 2, 5, 6).requires_grad_(), random(2, 3, 5, 6, seed=1).requires_grad_()
    compiled = torch.compile(gaussian_filter, fullgraph=True, backend="aot_eager")
    found, expected = (with_gradients(nn.Module(), blur(*fields), *fields) for blur in (compiled, gaussian_filter))
    torch.testing.assert_close(found, expected)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch's default compiler needs a C++ compiler on a CPU")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_model_trains_under_the_default_compiler(fullgraph):
    model, image = small_model(), random(2, 1, 12, 10)
    compiled = torch.compile(model, fullgraph=fullgraph)
    found, expected = (with_gradients(model, run(image)) for run in (compiled, model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert compiled(image * torch.nan).isnan().all()


def test_a_model_runs_under_autocast_with_the_crf_in_float32():
    model, image = small_model(), random(2, 1, 12, 10)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model.network(image)
        found = with_gradients(model.crf, model(image))
    assert found[0].dtype == torch.bfloat16
    torch.testing.assert_close(found, with_gradients(model.crf, model.crf(logits)), rtol=0, atol=0)


def test_a_model_runs_in_inference_mode_and_trains_afterwards():
    model, image = small_model(), random(2, 1, 12, 10)
    with torch.inference_mode():
        inferred = model(image)
    output, *gradients = with_gradients(model, model(image))
    assert torch.equal(inferred, output)
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


def test_a_used_model_survives_deepcopy_pickling_and_saving():
    model, image, file = small_model(), random(2, 1, 12, 10), io.BytesIO()
    expected = with_gradients(model, model(image))
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.load(file, weights_only=False)):
        torch.testing.assert_close(with_gradients(twin, twin(image)), expected, rtol=0, atol=0)


def test_checkpointing_and_a_second_backward_pass_give_the_same_gradients():
    crf, logits = DenseCRF(3), random(2, 3, 9, 8).requires_grad_()
    output = crf(logits)
    first = torch.autograd.grad(output.square().sum(), logits, retain_graph=True)
    again = torch.autograd.grad(output.square().sum(), logits)
    checkpointed = torch.utils.checkpoint.checkpoint(crf, logits, use_reentrant=False)
    recomputed = torch.autograd.grad(checkpointed.square().sum(), logits)
    torch.testing.assert_close([again, recomputed], [first, first], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["numba", "exact"])
def test_second_derivatives_in_the_logits_and_values_are_right(backend):
    crf = DenseCRF(2, reference="image", feature_sigma=1.0, iterations=2, backend=backend).double()
    logits, image = random(1, 2, 3, 4).double().requires_grad_(), random(1, 1, 3, 4, seed=1).double()
    assert torch.autograd.gradgradcheck(lambda logits: crf(logits, image), logits)
    assert torch.autograd.gradgradcheck(lambda values: gaussian_filter(values, image, backend=backend), logits)


def test_second_derivatives_of_the_fused_iterations_are_the_plain_ones():
    results = []
    for backend in ("numba", "torch"):
        crf, given = DenseCRF(3, reference="image", iterations=3, backend=backend), inputs(7, 6)
        (gradient,) = torch.autograd.grad(crf(**given).square().sum(), given["logits"], create_graph=True)
        results.append(with_gradients(crf, gradient, given["logits"]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", OPTIONS)
def test_inputs_and_the_output_may_be_changed_in_place(name):
    crf, results = DenseCRF(3, **OPTIONS[name]), []
    for in_place in (False, True):
        leaves = inputs(5, 6)
        given = {name: field.clone() for name, field in leaves.items()}
        output = crf(**given)
        if in_place:
            for field in given.values():
                field.zero_()
        results.append(with_gradients(crf, output.div_(2) if in_place else output / 2, *list(leaves.values())[:3]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_filters_inputs_and_output_may_be_changed_in_place(backend):
    values, features = random(1, 1, 30).requires_grad_(), random(1, 3, 30, seed=1)
    expected = gaussian_filter(torch.ones(1, 1, 30), features, backend=backend, normalize="none")
    sent = values.clone()
    output = gaussian_filter(sent, features, backend=backend, normalize="none")
    sent.zero_(), features.zero_()
    output.mul_(2).sum().backward()
    torch.testing.assert_close(values.grad.sum(), 2 * expected.sum())


@pytest.mark.parametrize("name", OPTIONS)
def test_the_crf_alone_trains_on_what_a_frozen_network_inferred(name):
    crf, given = DenseCRF(3, **OPTIONS[name]), inputs(5, 6)
    with torch.inference_mode():
        inferred = {name: field.clone() for name, field in given.items()}
    torch.testing.assert_close(with_gradients(crf, crf(**inferred)), with_gradients(crf, crf(**given)))


def test_forward_mode_is_refused_and_not_taken_as_zero():
    logits = random(1, 3, 4, 4)
    for function in (DenseCRF(3), lambda values: gaussian_filter(values, logits)):
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            torch.func.jvp(function, (logits,), (logits,))


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor, lambda values: tuple(np.float32(values))])
def test_new_spacings_and_origins_do_not_keep_compiling(kind):
    crf, logits = DenseCRF(3, iterations=1), random(1, 3, 5, 6)
    compiled = torch.compile(crf, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2), torch.no_grad():
        for step in range(2, 6):
            place = {"spacing": kind([1 + step / 7, 0.6]), "origin": (8 * step, 3)}
            torch.testing.assert_close(compiled(logits, **place), crf(logits, **place))
        with pytest.raises(ValueError, match="above zero"):
            compiled(logits, spacing=kind([-2.5, 0.6]), origin=(9, 3))


def test_an_export_gives_the_right_gradient_or_says_that_it_cannot():
    crf, logits = DenseCRF(3, reference_gradient=True, iterations=2), random(1, 3, 6, 7)
    trainable = torch.export.export(crf, (logits,)).module()
    with torch.no_grad():
        frozen = torch.export.export(crf, (logits,)).module()
    logits = logits.clone().requires_grad_()
    torch.testing.assert_close(*(with_gradients(nn.Module(), run(logits), logits) for run in (trainable, crf)))
    with pytest.raises(RuntimeError, match="traced without this gradient"):
        frozen(logits).sum().backward()
