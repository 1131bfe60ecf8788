import runpy
from pathlib import Path

import torch
from twins import DEVICE


def test_the_benchmark_reports_every_stage(monkeypatch, capsys):
    if DEVICE.type != "cuda":
        for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
            monkeypatch.setattr(torch.cuda, name, lambda: 1)
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))
    benchmark["report"](benchmark["Workload"]("tiny", (3, 4), 2, 0, 3.0, 0.9, iterations=1), DEVICE, repeats=1)
    printed = capsys.readouterr().out
    for row in ("forward", "forward and backward", "lattice build", "splat", "blur", "slice", "grid pass"):
        assert f"| {row} |" in printed
    assert float(printed.split("differ by at most ")[1].split()[0]) < 1e-4
