"""How ranks are found, started and stopped."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import idle_ranks
import psutil
import pytest

from densefield.training.distributed.launcher import launch
from densefield.training.distributed.placement import outside_placement

UNGUARDED_SCRIPT = """
import functools, pathlib, signal, sys, idle_ranks
from densefield.training.distributed.launcher import launch
signal.signal(signal.SIGINT, signal.default_int_handler)
print("the script began", file=sys.stderr)
try:
    launch(functools.partial(idle_ranks.wait, pathlib.Path(__file__).parent), 2, 2)
except (OSError, KeyboardInterrupt) as error:
    sys.exit(repr(error))
"""
TASK = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
WORKER = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}


def test_ranks_share_the_threads_and_only_the_first_warns():
    with pytest.warns(UserWarning, match="threads") as caught:
        launch(idle_ranks.tell_threads, 2, threads=7)
    assert [str(warning.message) for warning in caught] == ["rank 0 has 3 threads"]


def test_the_cause_is_raised_and_not_its_symptom():
    with pytest.raises(PermissionError, match="the real cause"):
        launch(idle_ranks.fail_second, 2, threads=2)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("victim", "said"), [("launcher", []), ("rank", ["ChildProcessError('Rank 1 of 2"]), ("all", ["KeyboardInterrupt"])]
)
def test_a_kill_or_ctrl_c_ends_every_rank_with_at_most_one_message(tmp_path, victim, said):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    notes = [tmp_path / f"{rank}.pid" for rank in range(2)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], env=environment, stderr=subprocess.PIPE, text=True, process_group=0
    ) as script:
        try:
            while script.poll() is None and not all(note.exists() and note.read_text() for note in notes):
                time.sleep(0.02)
            pid, private = notes[1].read_text().strip().split(" ", 1)
            if victim == "all":
                os.killpg(script.pid, signal.SIGINT)
            else:
                psutil.Process(script.pid if victim == "launcher" else int(pid)).kill()
            # The ranks hold this pipe too, so it ends only when they all have.
            began, *lines = script.communicate(timeout=120)[1].splitlines()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(script.pid, signal.SIGKILL)
    assert began == "the script began"
    assert [line[: len(said[0])] for line in lines] == said
    assert (tmp_path / "0.tidied").exists()
    assert not Path(private).exists()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TASK, ("srun", 3, 4, False)),
        (TASK | WORKER, ("torchrun", 1, 2, True)),
        (TASK | WORKER | {"WORLD_SIZE": "1"}, None),
        (TASK | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (TASK | {"SLURM_PTY_PORT": "1"}, None),
    ],
)
def test_only_one_of_several_processes_is_a_rank(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "isatty", lambda _: True)
    found = outside_placement()
    assert (found and (found.launcher, found.rank, found.count, found.on_one_machine)) == expected
