"""The CPU back end among threads, forks and installations."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba.core.caching
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import densefield
from densefield import DenseCRF
from densefield.engine import threads
from densefield.engine.kernels import runtime

# Large enough for every kernel to have several jobs.
LOGITS = 2 * torch.randn(2, 3, 12, 60, 50, generator=torch.Generator().manual_seed(0))


def output_and_gradients(_=None):
    crf, logits = DenseCRF(3, iterations=2), LOGITS.clone().requires_grad_()
    output = crf(logits)
    return [output.detach(), *torch.autograd.grad(output, [logits, *crf.parameters()], LOGITS.flip(2))]


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def note_the_thread(job, thread, visits, taken_by):
    for _ in range(20_000):  # long enough for other threads to arrive
        visits[job, thread] = visits[job, thread] * 0.5 + 0.5
    visits[job, -1] += 1
    taken_by[job] = thread


@pytest.fixture(scope="module")
def uncached_kernel():
    """Made with no folder to cache in, as in a read-only container."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
        return runtime.kernel(note_the_thread)


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_each_job_runs_once_on_no_more_threads_than_torch_has(
    uncached_kernel, count, openmp, thread_count, monkeypatch
):
    if not openmp:
        monkeypatch.setattr(threads, "openmp_launcher", lambda: 0)
    thread_count(count)
    visits, taken_by = np.zeros((1001, 65)), np.full(1001, -1)
    uncached_kernel(len(taken_by), visits, taken_by)
    assert (visits[:, -1] == 1).all()
    assert set(taken_by) <= set(range(count))
    assert len(set(taken_by)) >= min(count, 2)
    assert torch.get_num_threads() == count


def count_a_visit(job, thread, visits):
    for _ in range(200):  # long enough that a helper is often still at work when the caller has finished
        visits[job, 1] = visits[job, 1] * 0.5 + 0.5
    visits[job, 0] += 1


def test_helpers_have_finished_when_a_short_kernel_returns(thread_count, monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    monkeypatch.setattr(threads, "openmp_launcher", lambda: 0)
    thread_count(3)
    kernel, visits = runtime.kernel(count_a_visit), np.zeros((5, 16))
    for launches in range(1, 5001):
        kernel(len(visits), visits)
        assert (visits[:, 0] == launches).all()


def test_no_more_threads_take_jobs_than_have_scratch_memory(uncached_kernel, thread_count):
    thread_count(3)
    visits, taken_by = np.zeros((1001, 65)), np.full(1001, -1)
    uncached_kernel(len(taken_by), visits, taken_by, max_threads=2)
    assert (visits[:, -1] == 1).all()
    assert set(taken_by) <= {0, 1}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may have another runtime")
def test_torchs_own_threads_are_found():
    assert threads.openmp_launcher() != 0


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_thread_count_gives_the_same_bits_on_every_run_and_either_kind_of_thread(count, thread_count, monkeypatch):
    expected = output_and_gradients()
    thread_count(count)
    first = output_and_gradients()
    for found, usual in zip(first, expected, strict=True):
        torch.testing.assert_close(found, usual, rtol=0, atol=1e-5 * usual.abs().max().item())
    assert_same_bits(output_and_gradients(), first)
    monkeypatch.setattr(threads, "openmp_launcher", lambda: 0)
    assert_same_bits(output_and_gradients(), first)


@pytest.mark.parametrize("openmp", [True, False])
def test_several_threads_at_once_get_the_same_bits(openmp, thread_count, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "openmp_launcher", lambda: 0)
    thread_count(2)
    expected = output_and_gradients()
    with ThreadPoolExecutor(3) as pool:
        assert_same_bits(list(pool.map(output_and_gradients, range(6))), [expected] * 6)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_forked_loader_workers_can_use_it_after_their_parent_has(thread_count):
    thread_count(1)  # as a worker has
    expected = output_and_gradients()
    thread_count(2)
    output_and_gradients()
    loader = DataLoader(
        range(4), num_workers=2, collate_fn=output_and_gradients, multiprocessing_context="fork", timeout=120
    )
    assert_same_bits(list(loader), [expected] * 4)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's cache folder")
def test_a_read_only_install_compiles_once_and_caches_in_the_users_folder(tmp_path):
    program = """
import sys, torch, numba.core.event, densefield
assert densefield.__file__.startswith(sys.argv[1])
with numba.core.event.install_recorder("numba:compile") as compilations:
    result = densefield.DenseCRF(2, reference=None, iterations=1)(torch.zeros(1, 2, 4, 4))
print(round(result.mean().item(), 4), len(compilations.buffer) > 0, "torch._dynamo" in sys.modules)
"""
    install, cache = tmp_path / "install", tmp_path / "cache"
    shutil.copytree(Path(densefield.__file__).parent, install / "densefield", ignore=lambda *_: ["__pycache__"])
    # Root may write anywhere, but not even root can make a folder where there is a file.
    for package in list(install.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    environment = os.environ | {"PYTHONPATH": str(install), "XDG_CACHE_HOME": str(cache), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-c", program, install]
    runs = [subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True) for _ in range(2)]
    assert [run.stdout for run in runs] == ["0.5 True False\n", "0.5 False False\n"], [run.stderr for run in runs]
    assert list(cache.rglob("*.nbc"))


ON_A_FULL_DISK = """
import resource, sys, numpy as np
from densefield.engine.kernels.compiling import compile_cached

def fill(values):
    values[0] = 7

resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
values = np.zeros(1)
compile_cached(fill)(values)
print(values[0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("limit", [0, 3000], ids=["no room", "room for the index alone"])
def test_a_full_disk_only_keeps_a_kernel_from_being_cached(tmp_path, limit):
    (tmp_path / "program.py").write_text(ON_A_FULL_DISK)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, tmp_path / "program.py", str(limit)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("7.0\n", "")
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_fork_that_is_the_first_to_use_it_does_not_wait_for_its_parents_threads():
    program = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(10**6).exp()
if os.fork() == 0:
    signal.alarm(100)
    import densefield
    print(densefield.gaussian_filter(torch.ones(1, 1, 10_000), torch.zeros(1, 1, 10_000)).mean().round(decimals=2))
else:
    os.wait()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "tensor(1.)\n"
