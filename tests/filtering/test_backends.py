"""Which back end a device gets. The GPU here is a mock."""

from types import SimpleNamespace

import pytest
import torch

from densefield.filtering import backends
from densefield.filtering.backends import choose_backend

CUDA = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    triton, gpu = pytest.importorskip("triton"), SimpleNamespace(capability=(9, 0), get_current_target=lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpu.capability)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=gpu))
    gpu.is_right = True
    monkeypatch.setattr(backends, "passes_self_test", lambda *_: gpu.is_right)
    backends._triton_works.cache_clear()
    yield gpu
    backends._triton_works.cache_clear()


def test_each_device_has_its_default(gpu):
    devices = torch.device("cpu"), CUDA, torch.device("mps")
    assert [choose_backend(None, device) for device in devices] == ["numba", "triton", "torch"]


def test_kernels_that_fail_their_self_test_are_not_used(gpu):
    gpu.is_right = False
    assert choose_backend(None, CUDA) == "torch"


def test_a_card_too_old_for_triton_gets_the_torch_back_end(gpu):
    gpu.capability = (7, 5)
    assert choose_backend(None, CUDA) == "torch"


def test_a_machine_with_no_compiler_gets_the_torch_back_end_and_one_warning(gpu):
    def fail():
        raise RuntimeError("Failed to find C compiler")

    gpu.get_current_target = fail
    with pytest.warns(UserWarning, match="torch back end: Failed to find C compiler"):
        assert choose_backend(None, CUDA) == "torch"
    assert choose_backend(None, CUDA) == "torch"
