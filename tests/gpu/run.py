"""Run the GPU tests and then the benchmark, from a checkout, with only torch, NumPy, Triton and pytest installed.

python tests/gpu/run.py [options of benchmarks/gpu.py]
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]

if __name__ == "__main__":
    # The tests alone would pass in the interpreter, or skip, which must not be taken for a result on a GPU.
    if not torch.cuda.is_available() or find_spec("triton") is None:
        sys.exit("This needs a CUDA GPU and Triton. Without a GPU, `pytest tests/gpu` uses Triton's interpreter.")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "TRITON_INTERPRET": "0"}
    for arguments in (["-m", "pytest", "-rs", "tests/gpu"], ["benchmarks/gpu.py", *sys.argv[1:]]):
        if status := subprocess.call([sys.executable, *arguments], cwd=ROOT, env=environment):
            sys.exit(status)
