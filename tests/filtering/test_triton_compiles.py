"""Compiles the Triton kernels for real GPUs, without one.

Every launch goes through Triton's own dispatch, with its true arguments, and stops short of running.
"""

import gc
from types import SimpleNamespace

import pytest
import torch

from densefield import DenseCRF, gaussian_filter

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("Triton's interpreter is on, so nothing compiles", allow_module_level=True)


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """The binaries that launches have asked for, by hash."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    binaries, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        assert f".target sm_{request.param}" in binary.asm["ptx"]
        binaries[binary.hash] = binary

    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr("densefield.filtering.triton.runtime.check_device", lambda device: None)
    return binaries


def train_a_step(batch, classes, *shape):
    logits = torch.linspace(-3, 3, batch * classes * torch.Size(shape).numel()).view(batch, classes, *shape)
    crf = DenseCRF(classes, reference="image", iterations=1, reference_gradient=True, backend="triton")
    crf(logits, logits[:, :1].clone().requires_grad_()).sum().backward()


def test_every_kernel_compiles(compiled):
    train_a_step(2, 2, 4, 5, 6)
    # Thirty features this far apart have keys of several words, and a gradient in float64.
    features = torch.linspace(-300, 300, 60).view(1, 2, 30).mT.contiguous().requires_grad_()
    gaussian_filter(torch.ones(1, 1, 2), features, normalize="none", backend="triton").sum().backward()

    kernels = {
        value.__name__
        for value in gc.get_objects()
        if type(value) is triton.JITFunction and value.__module__.startswith("densefield")
        if value.signature.return_annotation is None  # the others are called from kernels
    }
    assert {binary.name for binary in compiled.values()} == kernels
    assert all(binary.asm["cubin"].startswith(b"\x7fELF") for binary in compiled.values())


def test_other_sizes_need_no_new_binary(compiled):
    train_a_step(2, 2, 4, 5, 6)
    first = set(compiled)
    train_a_step(1, 16, 1, 16, 32)
    train_a_step(3, 21, 1, 1, 1)
    assert len(first) > 0
    assert set(compiled) == first


def test_a_cpu_tensor_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="runs on CUDA devices, but the input is on cpu: leave backend as None"):
        gaussian_filter(torch.ones(1, 1, 2), torch.ones(1, 1, 2), backend="triton")
