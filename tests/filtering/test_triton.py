import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

GPU_TESTS = Path(__file__).parents[1] / "gpu"


def python(*arguments, **variables):
    return subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_the_gpu_suite_passes():
    """In a process of its own, since without a GPU it switches on Triton's interpreter."""
    result = python("-m", "pytest", "-q", "-p", "no:cacheprovider", GPU_TESTS, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout


def test_the_gpu_command_fails_without_a_gpu():
    result = python(GPU_TESTS / "run.py", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert "needs a CUDA GPU" in result.stderr
