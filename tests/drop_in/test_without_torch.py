"""The drop-in in a program that imports torch late, or never."""

import os
import subprocess
import sys

import pytest

from densefield.engine import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and a process's set of cores")

PRELUDE = """
import multiprocessing, os, sys, numpy as np
from densefield.engine import threads
from densefield.pydensecrf import densecrf, utils

def refine(_=None):
    probabilities = np.random.default_rng(0).dirichlet([1, 1], (200, 240)).transpose(2, 0, 1)
    crf = densecrf.DenseCRF2D(240, 200, 2)
    crf.setUnaryEnergy(utils.unary_from_softmax(probabilities))
    crf.addPairwiseGaussian(3, 3)
    return crf.inference(2), threads.thread_count()

def in_a_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(refine).get(240)
"""


def run(program):
    subprocess.run([sys.executable, "-c", PRELUDE + program], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})


def test_it_loads_no_torch_and_follows_one_that_is_imported_later():
    run("""
alone, count = refine()
assert count == min(2, len(os.sched_getaffinity(0)))
forked, forked_count = in_a_fork()
assert forked_count == 1
np.testing.assert_allclose(forked, alone, atol=1e-5)
assert "torch" not in sys.modules

import torch
torch.set_num_threads(count)
np.testing.assert_array_equal(refine()[0], alone)
assert threads.openmp_launcher() != 0
torch.set_num_threads(3)
assert refine()[1] == 3
np.testing.assert_array_equal(in_a_fork()[0], forked)
""")


def test_it_still_works_while_python_exits():
    run("""
import atexit

def check_at_exit():
    try:
        np.testing.assert_array_equal(refine()[0], expected)
        assert (densecrf.DenseCRF(2**20 + 1, 2).inference(0) == 0.5).all()  # large enough for two threads
    except Exception:
        os._exit(1)

expected, _ = refine()
atexit.register(check_at_exit)
""")


@pytest.mark.parametrize(
    ("variable", "expected"), [("", 4), ("2", 2), (" 3,1", 3), ("64", 4), ("0", 4), ("-1", 4), ("many", 4)]
)
def test_without_torch_it_takes_the_allowed_cores_up_to_omp_num_threads(variable, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(threads, "_forked", False)
    monkeypatch.setattr(threads, "_default_thread_count", threads._default_thread_count.__wrapped__)  # uncached
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1, 4, 5})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads.thread_count() == expected
