"""How long train, predict and refine take on generated scans, from Python and as commands.

python benchmarks/jobs.py [JOB ...] [--against OTHER_CHECKOUT] [--rounds N]

Each job runs in a new process. With --against, processes of the two checkouts take turns.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from printing import print_header, print_row

import densefield

SHAPES = {"small": (32, 48, 48), "large": (96, 192, 192)}
TRAINING = {"steps": 20, "filters": 8, "device": "cpu", "progress": False}
FILE_OPTIONS = {"device": "cpu", "overwrite": True, "progress": False}
# A job is repeated until it has taken this long.
SECONDS_A_JOB = 3


def make_inputs(folder: Path) -> None:
    from densefield.datasets import write_phantom_dataset

    write_phantom_dataset(folder / "data", training=6, test=1)
    densefield.train(folder / "data", folder / "run", **TRAINING | {"steps": 100})
    for size, shape in SHAPES.items():
        write_phantom_dataset(folder / size, training=1, test=1, shape=shape)
        (scan,) = (folder / size / "imagesTs").iterdir()
        shutil.copy(scan, folder / f"{size}.nii.gz")
        prediction = densefield.load(folder / "run").predict(scan, probabilities=True, crf=False)
        densefield.write_image(folder / f"{size}-probabilities.nii", prediction.probabilities)


def prepare(job: str, folder: Path) -> Callable[[], object]:
    """The call to time, with whatever it needs already in memory."""
    call, _, size = job.partition(" ")
    scan = folder / f"{size}.nii.gz"
    probabilities = folder / f"{size}-probabilities.nii"
    out = folder / "out.nii"
    if call == "train":
        return lambda: densefield.train(folder / "data", folder / "other-run", overwrite=True, **TRAINING)
    if call == "Model.predict":
        model = densefield.load(folder / "run")
        image = densefield.read_image(scan)
        return lambda: model.predict(image)
    if call == "predict":
        return lambda: densefield.predict(folder / "run", scan, out=out, **FILE_OPTIONS)
    if call == "tiled-predict":
        return lambda: densefield.predict(folder / "run", scan, out=out, tile=96, **FILE_OPTIONS)
    if call == "refine":
        arrays = [np.array(densefield.read_image(path).data) for path in (probabilities, scan)]
        return lambda: densefield.refine(*arrays, device="cpu")
    if call == "refine_files":
        return lambda: densefield.refine_files(probabilities, scan, out=out, **FILE_OPTIONS)
    if call == "tiled-refine_files":
        return lambda: densefield.refine_files(probabilities, scan, out=out, tile=96, **FILE_OPTIONS)
    arguments = {
        "predict-command": ["predict", folder / "run", scan],
        "refine-command": ["refine", probabilities, "--image", scan],
    }[call]
    command = [sys.executable, "-m", "densefield", *arguments, "--out", out, "--device", "cpu", "--overwrite"]
    return lambda: subprocess.run(command, check=True, capture_output=True)


JOBS = [
    "train",
    "Model.predict small",
    "Model.predict large",
    "predict small",
    "predict large",
    "tiled-predict large",
    "predict-command small",
    "refine small",
    "refine large",
    "refine_files small",
    "refine_files large",
    "tiled-refine_files large",
    "refine-command small",
]


def measure_here(job: str, folder: Path) -> None:
    """Print the median seconds, leaving out a first call that may compile, and the peak memory in MB."""
    run = prepare(job, folder)
    run()
    times: list[float] = []
    while sum(times) < SECONDS_A_JOB:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps([statistics.median(times), peak / 1000]))


def run_script(checkout: Path, *arguments: object) -> bytes:
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--against", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--make-in", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make_in:
        make_inputs(options.make_in)
        return
    if options.measure_in:
        measure_here(options.jobs[0], options.measure_in)
        return

    checkouts = {"this checkout": Path(__file__).resolve().parent.parent}
    if options.against:
        checkouts["the other"] = options.against.resolve()
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory starts from its parent's.
        run_script(checkouts["this checkout"], "--make-in", folder)
        print_header("job", *checkouts)
        for job in options.jobs:
            results: dict[str, list] = {name: [] for name in checkouts}
            for _ in range(options.rounds):
                for name, checkout in checkouts.items():
                    results[name].append(json.loads(run_script(checkout, job, "--measure-in", folder)))
            cells = []
            for rounds in results.values():
                seconds, megabytes = np.median(rounds, axis=0)
                cells.append(f"{seconds:.3f} s, {megabytes:,.0f} MB")
            print_row(job, *cells)


if __name__ == "__main__":
    main()
