import sys

import torch

from densefield import devices
from densefield.devices import SharedCores, device_of_job
from densefield.engine import threads


def test_jobs_take_the_gpus_in_turn_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name, expected in (("cuda", ["cuda:0", "cuda:1", "cuda:0"]), ("cuda:1", ["cuda:1"] * 3), ("cpu", ["cpu"] * 3)):
        assert [str(device_of_job(torch.device(name), job)) for job in range(3)] == expected


def test_torch_is_asked_for_a_gpu_only_where_there_is_a_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "loaded_torch", lambda: None)
    monkeypatch.setattr(devices, "_GPU_FILES", [tmp_path / "driver"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert devices.choose_device_name(None) == "cpu"
    (tmp_path / "driver").touch()
    assert devices.choose_device_name(None) == "cuda"


def test_jobs_share_the_cores_without_torch_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(threads, "_forked", False)
    monkeypatch.setattr(threads, "_default_thread_count", lambda: 8)
    with SharedCores(3) as pool:
        assert pool.submit(threads.thread_count).result() == 2
    assert threads.thread_count() == 8
