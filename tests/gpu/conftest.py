"""These tests run on CUDA if there is a GPU, and otherwise in Triton's interpreter.

The interpreter is switched on for a whole process, so the main suite leaves this folder out, and
`tests/filtering/test_triton.py` starts it in another.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

ABSENT_FROM_A_BARE_MACHINE = ("numba", "llvmlite", "scipy", "nibabel", "monai", "pydantic", "safetensors", "tifffile")


def runs_alone(config):
    return config.rootpath.resolve() == Path(__file__).parent.resolve()


def pytest_ignore_collect(config):
    return None if runs_alone(config) else True


def pytest_configure(config):
    if runs_alone(config):
        sys.modules.update(dict.fromkeys(ABSENT_FROM_A_BARE_MACHINE))  # importing one now fails
        if not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _seeded_and_audited(monkeypatch):
    triton = pytest.importorskip("triton")
    torch.manual_seed(0)
    if triton.knobs.runtime.interpret and not torch.cuda.is_available():
        from audit import audit_launches

        audit_launches(monkeypatch)
        # This fills new tensors with NaN, which shows up what a kernel fails to write.
        torch.use_deterministic_algorithms(True)
