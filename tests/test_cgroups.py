"""A container's limits are kept."""

import pytest
import torch

from densefield import cgroups, devices
from densefield.engine import threads
from densefield.images.memory import memory_limit

VERSION_2 = {
    "self": "0::/pod/job",
    "pod/job/cpu.max": "max 100000",
    "pod/cpu.max": "250000 100000",
    "cpu.max": "800000 100000",
    "pod/job/memory.max": "max",
    "pod/memory.max": "5000",
}
VERSION_1 = {
    "self": "5:cpuset:/job\n4:cpu,cpuacct:/job\n3:memory:/absent",
    "cpu/job/cpu.cfs_quota_us": "150000",
    "cpu/job/cpu.cfs_period_us": "50000",
    "cpu/cpu.cfs_quota_us": "-1",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "5000",
}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def mount(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    return mount


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_the_tightest_limit_of_the_group_and_its_parents_counts(mount, files):
    mount(files)
    assert cgroups.cpu_quota.__wrapped__() == 3
    assert memory_limit.__wrapped__() == 5000


@pytest.mark.parametrize("files", [{}, {"self": "0::/", "cpu.max": "max 100000"}], ids=["not Linux", "no limit"])
def test_there_may_be_no_limit(mount, files):
    mount(files)
    assert (cgroups.cpu_quota.__wrapped__(), cgroups.memory_quota()) == (None, None)


@pytest.mark.parametrize(("before", "quota", "after"), [(4, 2, 2), (1, 2, 1), (4, None, 4)])
def test_a_job_takes_no_more_threads_than_its_quota(thread_count, monkeypatch, before, quota, after):
    thread_count(before)
    monkeypatch.setattr(devices, "cpu_quota", lambda: quota)
    devices.choose_device("cpu")
    assert torch.get_num_threads() == after


def test_nor_does_the_drop_in(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 2)
    assert threads._default_thread_count.__wrapped__() == 2
