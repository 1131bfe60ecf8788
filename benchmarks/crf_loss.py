"""What the CRF loss adds to a training step, on the batches and the network that `train` plans for strokes.

DENSEFIELD_DATA=FOLDER python benchmarks/crf_loss.py DATASET...

Steps with and without the loss take turns on the same batches. DATASET is a path, or one within the folder.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch
from printing import print_header, print_row
from real_data import data_folder

from densefield.checking.findings import FROM_FILES
from densefield.cli.allocator import keep_freed_memory
from densefield.outputs.progress import TrainingDisplay
from densefield.training.cases import checked_cases, open_for, with_ignore_label
from densefield.training.checkpoint import TrainingState
from densefield.training.distributed.group import Ranks
from densefield.training.fit import plan_run
from densefield.training.loop import Recorder, StepProgress, Trainer
from densefield.training.schedule import Progress
from densefield.training.settings import parse_settings
from densefield.training.volumes import Preparation, Volumes

MINUTES = 20  # that the network is sized for
STEPS = 8
ROUNDS = 3
CPU = torch.device("cpu")
SILENT = TrainingDisplay(show=False)


def step_seconds(run: TrainingState, volumes: Volumes, crf_loss: float | None) -> list[float]:
    settings = replace(run.settings, minutes=None, steps=STEPS, crf_loss=crf_loss)
    trainer = Trainer(replace(run, settings=settings, progress=Progress()), Ranks(), CPU, SILENT, time.monotonic())
    ends = []

    def note_end(progress: StepProgress) -> None:
        ends.append(progress.seconds)

    trainer.fit(volumes, Recorder(), note_end)
    return [ends[step] - ends[step - 1] for step in range(1, STEPS - 1)]  # the last step validates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("datasets", nargs="+")
    keep_freed_memory()
    print_header("data", "batch", "step without", "step with", "added")
    for name in parser.parse_args().datasets:
        settings = parse_settings({"minutes": MINUTES, "crf": "none"})
        data = open_for(data_folder("the real data sets") / name, [settings])
        settings = with_ignore_label(settings, data)
        findings = checked_cases(data, data.cases[:16], settings, Ranks(), progress=False)
        run = plan_run(findings, data, settings, CPU, None, (), ())
        volumes = Preparation(run, data.cases[:16], findings.cases, FROM_FILES, SILENT).in_memory()
        volumes = replace(volumes, validation=volumes.validation[:1])
        without = []
        with_loss = []
        for _ in range(ROUNDS):
            without += step_seconds(run, volumes, 0.0)
            with_loss += step_seconds(run, volumes, None)
        before = statistics.median(without)
        after = statistics.median(with_loss)
        batch = "×".join(map(str, (run.settings.batch_size, *run.description.patch_size)))
        print_row(name, batch, f"{1000 * before:.0f} ms", f"{1000 * after:.0f} ms", f"{after / before - 1:.1%}")


if __name__ == "__main__":
    main()
