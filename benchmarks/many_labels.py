"""The default layer with many classes: its time, its error, and a training with 100 labels.

DENSEFIELD_DATA=FOLDER python benchmarks/many_labels.py [time | error | train] [--threads N] [--repeats N]
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from printing import print_header, print_row
from published_settings import Setting
from scipy.spatial import KDTree
from timing import median_seconds, ms, parse_options
from torch.nn.functional import interpolate

import densefield
from densefield.training.costs import step_bytes
from densefield.training.settings import TrainingSettings
from densefield.training.sizing import batch_size

CLASSES = (8, 21, 48, 100, 150)
LABELS = 100
SHAPE = (48, 64, 64)
MINUTES = 3


def random_logits(classes: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Logits that vary over about eight voxels, with every class everywhere, which makes a large lattice."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(1, classes, *(length // 8 + 2 for length in shape), generator=generator)
    return 6 * interpolate(coarse, shape, mode="bilinear" if len(shape) == 2 else "trilinear")


def print_times(repeats: int) -> None:
    """With a compatibility that has left the identity, as after training, which mixes every pair of classes."""

    def forward_and_backward(crf: densefield.DenseCRF, logits: torch.Tensor) -> None:
        crf(logits).logsumexp(1).sum().backward()

    print_header("input", "pass", *(f"{classes} classes" for classes in CLASSES), "48 over 8")
    for shape in ((32, 32), (256, 256), (32, 48, 48)):
        forward = []
        both = []
        for classes in CLASSES:
            crf = densefield.DenseCRF(classes)
            crf.compatibility.data += 0.01 * torch.randn(classes, classes)
            logits = random_logits(classes, shape).requires_grad_()
            forward.append(torch.no_grad()(partial(crf, logits)))
            both.append(partial(forward_and_backward, crf, logits))
        for name, runs in (("forward", forward), ("and backward", both)):
            times = median_seconds(*runs, repeats=repeats)
            print_row("×".join(map(str, shape)), name, *map(ms, times), f"{times[2] / times[0]:.1f}×")


def print_errors(repeats: int) -> None:
    """The relative L2 error of the appearance kernel's first message, and in brackets that with `full_posterior`."""

    def message(logits: torch.Tensor, **options: object) -> torch.Tensor:
        return densefield.DenseCRF(logits.shape[1], smoothness_weight=0, iterations=1, **options)(logits) - logits

    def of_photo(confidence: str, classes: int) -> torch.Tensor:
        _, probabilities = Setting(96, 64, classes, confidence).inputs()
        return torch.from_numpy(probabilities).log()[None]

    inputs = {
        "a photo's regions, sure": partial(of_photo, "sure"),
        "a photo's regions, unsure": partial(of_photo, "unsure"),
        "specks of every class": partial(random_logits, shape=(64, 96)),
    }
    print_header("logits", *(f"{classes} classes" for classes in CLASSES))
    for name, make_logits in inputs.items():
        cells = []
        for logits in map(make_logits, CLASSES):
            exact = message(logits, backend="exact")
            default, full = (
                (message(logits, full_posterior=full) - exact).norm() / exact.norm() for full in (False, True)
            )
            cells.append(f"{default:.1%} ({full:.1%})")
        print_row(name, *cells)


def write_parcels(folder: Path) -> None:
    """Scans of a ball that is cut into parcels, each of its own brightness, as an atlas of the brain is."""
    generator = np.random.default_rng(0)
    places = np.indices(SHAPE).reshape(3, -1).T / SHAPE - 0.5
    is_inside = np.linalg.norm(places, axis=1) < 0.45
    centres = generator.choice(places[is_inside], LABELS, replace=False)
    brightness = np.append(0, generator.uniform(50, 200, LABELS))
    for case in range(12):
        _, nearest = KDTree(centres + generator.normal(0, 0.015, centres.shape)).query(places)
        labels = ((nearest + 1) * is_inside).reshape(1, *SHAPE).astype(np.uint8)
        scan = (brightness[labels] + generator.normal(0, 10, labels.shape)).astype(np.float32)
        for name, voxels in (("images", scan), ("labels", labels)):
            (folder / name).mkdir(exist_ok=True)
            densefield.write_image(
                folder / name / f"{case}.nii.gz", densefield.Image.from_array(voxels, spacing=(1, 1, 1))
            )


def peak_bytes(*arguments: object) -> int:
    """Run the command, and return its peak resident memory. Linux only."""
    with subprocess.Popen([sys.executable, "-m", "densefield", *map(str, arguments)], stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The command failed.")
    return 1024 * usage.ru_maxrss


def print_training(repeats: int) -> None:
    """What a step and a whole validation scan were planned to take, beside the peaks of this run and of a tiny one."""
    with tempfile.TemporaryDirectory() as temporary:
        data = Path(temporary) / "data"
        run = Path(temporary) / "run"
        data.mkdir()
        write_parcels(data)
        smallest = "--crf", "none", "--steps", 1, "--patch-size", 8, 8, 8, "--no-postprocess"
        without_steps = peak_bytes("train", data, "--out", Path(temporary) / "smallest", *smallest)
        peak = peak_bytes("train", data, "--out", run, "--minutes", MINUTES)
        config = densefield.load(run).description
        planned = step_bytes(config.patch_size, config.network, batch_size(TrainingSettings(), axes=3))
        to_segment = config.bytes_to_segment * math.prod(SHAPE)
        record = json.loads((run / "training.json").read_bytes())
    print_header(
        "labels", "steps", "validation Dice", "planned for a step", "for a whole scan", "peak", "a tiny run's peak"
    )
    sizes = (f"{size / 1e9:.2f} GB" for size in (planned, to_segment, peak, without_steps))
    print_row(LABELS, record["step"], f"{record['best_dice']:.3f}", *sizes)


def main() -> None:
    parts = {"time": print_times, "error": print_errors, "train": print_training}
    options = parse_options(__doc__, repeats=5, parts=parts)
    for name in [options.part] if options.part else parts:
        parts[name](options.repeats)


if __name__ == "__main__":
    main()
