"""A real scheduler and worker processes, started as a user starts them, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import dask
import numpy as np
import psutil
import pytest
from spies import listening
from untrained import blobs, saved, untrained

import densefield
from densefield import read_image
from densefield.tiling import cluster as engines

SHAPE, TILE, TILES = (160, 200), 20, 80


@contextmanager
def started(log, *arguments):
    with log.open("w") as output:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=output, stderr=output, env=environment
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finished_tiles(out):
    return list(out.glob(".*.unfinished/*/tile-[0-9]*.json"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A model, a scan, and the probabilities and labels that tiles on this machine give."""
    folder = tmp_path_factory.mktemp("job")
    run, scan = untrained(folder / "run", (16, 16)), saved(folder / "in/a.ome.zarr", blobs(SHAPE)[None])
    densefield.predict(run, scan, out=folder / "local", tile=TILE, probabilities=True, progress=False)
    return run, scan, results(folder / "local")


def results(out):
    return np.concatenate([read_image(folder / "a.ome.zarr").data for folder in (out, out / "probabilities")])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    file = folder / "scheduler.json"
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file)
    with ExitStack() as stack:
        stack.enter_context(started(folder / "scheduler.log", "-m", "dask", "scheduler", "--port", 0, *local))
        options = ("-m", "dask", "worker", "--nthreads", 1, "--no-nanny", "--local-directory", folder, *local)
        logs = [folder / f"worker{index}.log" for index in range(2)]
        workers = [stack.enter_context(started(log, *options)) for log in logs]
        wait_for(lambda: all("Registered to" in log.read_text() for log in logs))
        yield json.loads(file.read_text())["address"], workers, logs


def test_a_cluster_gives_the_local_result_also_when_a_worker_is_killed(job, cluster, tmp_path):
    (run, scan, expected), (address, workers, logs) = job, cluster
    options = {"tile": TILE, "probabilities": True, "scheduler": address, "progress": False}
    densefield.predict(run, scan, out=tmp_path / "both", **options)
    np.testing.assert_allclose(results(tmp_path / "both"), expected, atol=1e-5)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(densefield.predict, run, scan, out=tmp_path / "killed", **options)
        wait_for(lambda: running.done() or len(finished_tiles(tmp_path / "killed")) >= 8)
        workers[0].kill()
        assert 8 <= len(finished_tiles(tmp_path / "killed")) < TILES
        assert set(listening(psutil.Process())) <= {"127.0.0.1"}
        running.result()
    np.testing.assert_array_equal(results(tmp_path / "killed"), results(tmp_path / "both"))
    assert [log.read_text().count("Loaded the model") for log in logs] == [1, 1]


def test_a_cluster_refines_as_this_machine_does(cluster, tmp_path, monkeypatch):
    noise = np.random.default_rng(0).normal(0, 0.1, SHAPE)
    for name in ("p.tif", "i.h5"):
        saved(tmp_path / name, (blobs(SHAPE) + noise).clip(0, 1).astype(np.float32)[None])
    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    here, there = (
        densefield.refine_files("p.tif", "i.h5", out=f"{index}.tif", tile=64, scheduler=address, progress=False)[0]
        for index, address in enumerate([None, cluster[0]])
    )
    assert (there.settings, there.changed) == (here.settings, here.changed)
    np.testing.assert_array_equal(read_image(there.path).data, read_image(here.path).data)


def test_what_a_worker_finds_wrong_reaches_the_user(job, cluster, tmp_path):
    scan = saved(tmp_path / "in/a.h5", np.full((1, 40, 40), np.nan, np.float32))
    with pytest.raises(ValueError, match=r"case a: .*a\.h5 has NaN"):
        densefield.predict(job[0], scan, out=tmp_path / "out", scheduler=cluster[0], progress=False)


def test_a_lost_scheduler_ends_the_batch(job, cluster, tmp_path, monkeypatch):
    for name in "abc":
        saved(tmp_path / f"in/{name}.h5", blobs((20, 20))[None])
    connect = engines.Cluster.__init__
    monkeypatch.setattr(engines.Cluster, "__init__", lambda self, address: connect(self, address) or self.close())
    with pytest.raises(ValueError, match=r"^1 of 3 .* not tried\.\nThe scheduler at .* has gone[^\n]*$"):
        densefield.predict(job[0], tmp_path / "in", out=tmp_path / "out", scheduler=cluster[0], progress=False)


def test_an_address_where_nothing_answers_is_named(job, tmp_path):
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(ValueError, match=f"No Dask scheduler answers at '{address}'"):
            densefield.predict(*job[:2], out=tmp_path / "out", scheduler=address, progress=False)
    assert not (tmp_path / "out").exists()


def test_a_killed_command_opens_no_port_and_resumes_to_the_same_result(job, tmp_path, capsys):
    (run, scan, expected), out = job, tmp_path / "out"
    words = ("predict", run, scan, "--out", out, "--tile", TILE, "--probabilities")
    with started(tmp_path / "log", "-c", "from densefield.cli import main; main()", *words) as process:
        wait_for(lambda: process.poll() is not None or len(finished_tiles(out)) >= 8)
        process.send_signal(signal.SIGSTOP)
        assert not listening(psutil.Process(process.pid))
    done = len(finished_tiles(out))
    assert 8 <= done < TILES
    assert not list(out.glob("**/a.ome.zarr"))
    densefield.predict(run, scan, out=out, tile=TILE, probabilities=True)
    assert f"Tiles: resuming after {done} of {TILES}" in capsys.readouterr().err
    np.testing.assert_allclose(results(out), expected, atol=1e-5)
