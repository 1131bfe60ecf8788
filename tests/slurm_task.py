"""One of two tasks, as srun would start them. Starting is slow, so each trains several times and notes what it saw.

python slurm_task.py DATASET FOLDER
"""

import errno
import json
import os
import shutil
import sys
import time
import weakref
import zlib
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import torch
from safetensors.torch import save_file
from spies import listening, spying

import densefield
from densefield.outputs.locks import locked
from densefield.training import cache, crf_history, loop, records
from densefield.training.distributed import rendezvous
from densefield.training.distributed.group import Ranks
from densefield.training.distributed.placement import outside_placement
from densefield.training.objective import Objective
from densefield.training.volumes import Preparation

OPTIONS = {"filters": 4, "levels": 2, "patch_size": (8, 16, 16), "norm": "batch", "batch_size": 3, "device": "cpu"}
STEPS = 24


def main(data, folder, rank):
    seen = {"batches": [], "dropout": [], "prepared": [], "written": [], "scores": []}
    models = []

    def train(name, **options):
        return densefield.train(data, folder / name, **OPTIONS | {"progress": False} | options)

    def failure(name, **options):
        try:
            train(name, **options)
        except (ValueError, OSError) as error:
            return [type(error).__name__, str(error)]

    def on_forward(_, objective, batch, dropout_seed, **__):
        models.append(objective.model)
        seen["batches"].append(zlib.crc32(batch.images.numpy().tobytes()))
        seen["dropout"].append(dropout_seed)

    def on_checkpoint(_, run_folder, run, __):
        seen["written"].append(run.progress.step)
        if run.progress.step == 20:
            shutil.copytree(run_folder, folder / "stopped")

    def on_validation(scores, model, batches, loss, precision, ranks, _):
        seen["scores"].append([scores, alone(model, batches, loss, precision, Ranks())])
        seen["scores"].append([alone(model, [batches[0]], loss, precision, group) for group in (ranks, Ranks())])
        seen["validation batches"] = len(batches)

    alone = partial(loop.validate, on_first=lambda *_: None)
    with (
        patch.object(records, "plot_curves"),
        patch.object(crf_history, "plot_crf_curves"),
        spying(Objective, "forward", on_forward),
        spying(records, "write_checkpoint", on_checkpoint),
        spying(loop, "validate", on_validation),
        spying(Preparation, "prepare", lambda _, __, case: seen["prepared"].append(case.name)),
    ):
        train("whole", steps=STEPS, warm_up=0.8, validation_share=0.34, progress=True)
    save_file(models[-1].state_dict(), folder / f"{rank}.safetensors")
    seen["listening"] = listening(psutil.Process())

    train("tested", steps=1, test_share=0.2)
    seen["existing"] = failure("whole", steps=1)
    with locked(folder / "busy") if rank == 0 else nullcontext():
        seen["in use"] = failure("busy", steps=1)
    seen["other count"] = failure("other", steps=1, devices=3)
    seen["other folders"] = failure(f"own{rank}", steps=1)
    fault = OSError(errno.ENOSPC, "No space left") if rank == 1 else None
    with patch.object(cache, "write_volume", side_effect=fault, wraps=cache.write_volume):
        seen["full disk"] = failure("full", steps=1)
    overflow = (lambda *_: (torch.tensor(torch.inf), None, [])) if rank == 1 else densefield.Network.outputs
    with patch.object(densefield.Network, "outputs", overflow):
        seen["diverged"] = failure("diverged", steps=1)

    # The first rank's clock gains ten seconds whenever it is read, and the second's stands still.
    ticks, trainers, start = iter(range(0, 10**6, 10)), [], time.monotonic()
    clock = SimpleNamespace(monotonic=lambda: start + next(ticks) * (rank == 0))
    with (
        patch.object(loop, "time", clock),
        patch.object(records.RunRecorder, "write_records"),
        spying(loop.Trainer, "fit", lambda _, trainer, *__, **___: trainers.append(trainer)),
    ):
        train("timed", minutes=1.5)
    seen["timed"] = {name: getattr(trainers[0].run.progress, name) for name in ("step", "crf_steps", "history")}
    group = weakref.ref(rendezvous._control_group(outside_placement()))
    rendezvous._leave()
    seen["group ended"] = group() is None
    (folder / f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(os.environ["SLURM_PROCID"]))
