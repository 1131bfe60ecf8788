"""Two ranks on the CPU. One pair of processes serves most tests: see slurm_task.py."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from ipaddress import ip_address
from types import SimpleNamespace

import psutil
import pytest
import slurm_task
import torch
from safetensors.torch import load_file
from spies import listening, spying

import densefield
from densefield.cli import main
from densefield.model.model import build_model
from densefield.training.distributed.rendezvous import first_node
from densefield.training.patches import PatchSampler


@pytest.fixture(scope="module")
def pair(phantom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    tasks = [
        subprocess.Popen(
            [sys.executable, slurm_task.__file__, phantom, folder],
            env=os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = [task.communicate(timeout=600)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0, 0], printed
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in "01")
    return SimpleNamespace(folder=folder, first=first, second=second, printed=printed)


def test_the_first_task_scores_the_test_cases(pair):
    assert "On 1 unseen case(s)" in (pair.folder / "tested" / "report.html").read_text(encoding="utf-8")


def test_two_ranks_end_with_identical_weights_and_a_trained_crf(pair):
    first, second = (load_file(pair.folder / f"{rank}.safetensors") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert any("running_mean" in name for name in first)
    untrained = build_model(densefield.load(pair.folder / "whole").description, seed=0).state_dict()
    for name in ("crf.weights", "crf.compatibility"):
        assert not torch.equal(second[name], untrained[name])


@pytest.mark.parametrize("what", ["batches", "dropout"])
def test_no_two_ranks_or_steps_draw_alike(pair, what):
    assert len({*pair.first[what], *pair.second[what]}) == 2 * slurm_task.STEPS


def test_ranks_share_the_preparation_and_one_writes_and_prints(pair):
    assert (len(pair.first["prepared"]), len({*pair.first["prepared"], *pair.second["prepared"]})) == (3, 6)
    assert (pair.first["written"], pair.second["written"]) == ([1, 20, 24, 24], [])
    assert "2 ranks take 3 patches each" in pair.printed[0]
    assert "arning" not in pair.printed[0]
    assert "step" not in pair.printed[1]


def test_ranks_score_as_one_does_even_with_too_few_batches_to_go_round(pair):
    assert pair.first["validation batches"] > 2
    assert pair.first["scores"] == pair.second["scores"]
    together, alone = zip(*pair.first["scores"], strict=True)
    assert together == alone


def test_the_group_ends_before_python_does_although_a_trainer_is_still_held(pair):
    assert pair.first["group ended"]
    assert pair.second["group ended"]


def test_the_first_ranks_clock_decides_for_all(pair):
    assert pair.first["timed"] == pair.second["timed"]
    assert 0 < pair.first["timed"]["crf_steps"] < pair.first["timed"]["step"]


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("existing", "FileExistsError", "already holds a run"),
        ("in use", "FileExistsError", "Another command is writing"),
        ("other count", "ValueError", "--devices is 3, but srun started 2"),
        ("other folders", "ValueError", "own1"),
        ("full disk", "OSError", "No space left"),
        ("diverged", "ValueError", "diverged at step 0"),
    ],
)
def test_an_error_on_either_rank_ends_both_and_the_first_tells_it(pair, fault, kind, message):
    assert (pair.first[fault][0], pair.second[fault][0]) == (kind, "ReportedElsewhereError")
    assert message in pair.first[fault][1]
    assert {path.name for path in pair.folder.iterdir() if path.is_dir()} == {"whole", "stopped", "tested", "timed"}


def test_tasks_on_one_node_listen_on_loopback_alone(pair):
    assert {ip_address(address).is_loopback for address in pair.first["listening"] + pair.second["listening"]} == {True}


def test_our_own_ranks_resume_to_the_unbroken_model_on_loopback_alone(
    pair, phantom, tmp_path, thread_count, monkeypatch
):
    monkeypatch.setattr("densefield.training.distributed.hardware.allowed_cores", lambda: {0, 1})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "one-that-was-meant-for-a-cluster")
    thread_count(2)
    run, before = shutil.copytree(pair.folder / "stopped", tmp_path / "run"), set(psutil.Process().children())
    addresses, done = {}, threading.Event()

    def watch():
        while not done.wait(0.1):
            for process in set(psutil.Process().children()) - before:
                with suppress(psutil.Error):
                    addresses.setdefault(process.pid, set()).update(listening(process))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        densefield.train(phantom, run, resume=True, device="cpu", devices=2, progress=False)
    finally:
        done.set()
        watcher.join()
    assert (run / "weights.safetensors").read_bytes() == (pair.folder / "whole/weights.safetensors").read_bytes()
    assert [{ip_address(address).is_loopback for address in own} for own in addresses.values()] == [{True}, {True}]
    assert set(psutil.Process().children()) <= before


def test_one_device_resumes_a_run_of_two_without_repeating_its_batches(pair, phantom, tmp_path):
    run, numbers = shutil.copytree(pair.folder / "stopped", tmp_path / "run"), []
    with spying(PatchSampler, "training_batch", lambda *call, **_: numbers.append(call[-1])):
        densefield.train(phantom, run, resume=True, steps=22, device="cpu", progress=False)
    assert numbers == [40, 41]


@pytest.mark.parametrize(("devices", "message"), [(0, "above zero"), (10**6, r"only \d+ CPU core")])
def test_an_impossible_number_of_devices_is_refused(phantom, tmp_path, devices, message):
    with pytest.raises(SystemExit, match=message):
        main(["train", str(phantom), "--out", str(tmp_path), "--device", "cpu", "--devices", str(devices)])


@pytest.mark.parametrize("port", ["0", "70000", "http"])
def test_an_impossible_port_is_refused(phantom, tmp_path, monkeypatch, port):
    task = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    monkeypatch.setattr(os, "environ", {**os.environ, **task, "MASTER_PORT": port})
    with pytest.raises(SystemExit, match=f"MASTER_PORT is {port}"):
        main(["train", str(phantom), "--out", str(tmp_path)])


def test_training_alone_in_a_batch_script_leaves_the_process_as_it_was(phantom, tmp_path, monkeypatch):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        # Torch sets that one when any optimiser is first used.
        variables = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
        return handlers, variables, torch.get_rng_state().tolist(), torch.get_num_threads()

    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    before = state()
    densefield.train(phantom, tmp_path, steps=1, **slurm_task.OPTIONS | {"crf": "none", "progress": False})
    assert state() == before


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("alone", "alone"),
        ("a,b", "a"),
        ("gpu[03-05,9],login1", "gpu03"),
        ("gpu[7,9-12]", "gpu7"),
        ("login1,gpu[3-4]", "login1"),
        ("rack[1-2]-node[08-16].cluster", "rack1-node08.cluster"),
    ],
)
def test_ranks_meet_on_the_first_node_of_slurms_list(nodes, first):
    assert first_node(nodes) == first
