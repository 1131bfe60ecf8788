"""What `refine`'s defaults do to real networks' outputs, and to speckled copies of the same cases' labels.

python benchmarks/refine_defaults.py WORK/validation|WORK/test    (cnn_outputs.py writes WORK)
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from printing import print_header, print_row

import densefield
from densefield.images.labels import read_labels

FIXED = {"appearance_weight": 1, "smoothness_weight": 1, "position_sigma": 3, "smoothness_sigma": 1}
WRONG, CONFIDENCE = 0.1, 0.6


def scores(predicted: Path, folder: Path) -> np.ndarray:
    means = densefield.evaluate(predicted, folder / "labels").summary["mean"]
    return np.array([means["dice"], means["lesion_recall"]])


def change(folder: Path, source: Path, images: Path | None, **options: object) -> str:
    with tempfile.TemporaryDirectory() as out:
        densefield.refine_files(source, images, out=out, progress=False, **options)
        return "{:+.4f}, {:+.3f}".format(*scores(Path(out), folder) - scores(folder, folder))


def errors_removed(folder: Path, with_image: bool) -> str:
    generator, shares = np.random.default_rng(0), []
    for path in sorted((folder / "labels").iterdir()):
        truth, image = read_labels(path).data[0], densefield.read_image(folder / "images" / path.name)
        classes = int(truth.max()) + 1
        shift = generator.integers(1, classes, truth.shape) * (generator.random(truth.shape) < WRONG)
        speckled, guide = (truth + shift) % classes, image.data if with_image else None
        refined = densefield.refine(speckled, guide, kind="labels", confidence=CONFIDENCE, spacing=image.spacing)
        shares.append(1 - np.count_nonzero(refined.argmax(0) != truth) / np.count_nonzero(shift))
    return f"{np.mean(shares):.1%} (least {min(shares):.1%})"


def main() -> None:
    folders = sorted(Path(sys.argv[1]).iterdir())
    print("Dice and lesion recall, and their changes")
    print_header("network", "cases", "no CRF", "with the image", "without", "from label maps", "weights fixed at 1")
    for folder in folders:
        probabilities, images = folder / "probabilities", folder / "images"
        print_row(
            folder.name,
            len(list(images.iterdir())),
            "{:.3f}, {:.3f}".format(*scores(folder, folder)),
            change(folder, probabilities, images),
            change(folder, probabilities, None),
            change(folder, folder, images, kind="labels"),
            change(folder, probabilities, images, **FIXED),
        )
    print(f"\nErrors removed, when {WRONG:.0%} of the labels are wrong and each has a probability of {CONFIDENCE}")
    print_header("labels", "with the image", "without")
    for name, folder in {folder.name.partition("-")[0]: folder for folder in folders}.items():
        print_row(name, errors_removed(folder, True), errors_removed(folder, False))


if __name__ == "__main__":
    main()
