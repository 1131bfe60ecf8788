"""Small scale: train on simulated rock, with and without the CRF, and segment real sandstone, as Avaylon et al. do.

    python experiments/sandstone.py DATA --out sandstone

It draws sandstone.png, and predictions.png, which leaves the scans out. The slices' grey levels are stretched so that
grain is white, as it is in the simulation.

Paper scale: 812 slices of 512×512 from two rocks, and a U-Net of 64 to 1,024 filters on patches of 256×256, for 156
minutes on eight GPUs. For about that, replace SMALL_SCALE with {"steps": 20000}.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

import densefield
from densefield.images.image import Image

SMALL_SCALE = {"filters": 8, "patch_size": (64, 64), "batch_size": 8, "steps": 600}
ARMS = {"U-Net": "none", "U-Net + CRF": "intensity"}
DETAIL = np.s_[400:600, 400:600]


def stretched(path: Path) -> Image:
    """Most of the sample is grain, and all that lies outside it is black."""
    image = densefield.read_image(path)
    grain = np.median(image.data[image.data > 0])
    return replace(image, data=np.clip(image.data * (255 / grain), 0, 255).round().astype(np.uint8))


def draw(path: Path, columns: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(3.2 * len(columns), 6.6), layout="constrained")
    for (whole, detail), (title, picture) in zip(figure.subplots(2, len(columns)).T, columns.items(), strict=True):
        whole.set_title(title)
        for panel, shown in ((whole, picture), (detail, picture[DETAIL])):
            panel.imshow(shown, cmap="gray", vmin=0, vmax=255)
            panel.set_axis_off()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds rocks/ and sandstone/")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()
    rocks, out = arguments.data / "rocks", arguments.out

    densefield.simulate([rocks / "berea_400.tif", rocks / "ketton_256.tif"], out / "rocks")
    slices = [stretched(path) for path in sorted((arguments.data / "sandstone" / "images").iterdir())]
    predicted = {}
    for title, crf in ARMS.items():
        model = densefield.train(out / "rocks", out / crf, preset="micro-ct", crf=crf, patience=100, **SMALL_SCALE)
        predicted[title] = [model.predict(image).labels.data[0] for image in slices]

    for title, maps in predicted.items():
        regions = sum(ndimage.label(side)[1] for labels in maps for side in (labels > 0, labels == 0))
        print(f"{title}: {np.mean(np.array(maps) > 0):.2%} solid, {regions:,} connected regions in {len(maps)} slices")
    print(f"They differ in {np.mean(np.not_equal(*predicted.values())):.2%} of the pixels.")
    first = {title: maps[0] for title, maps in predicted.items()}
    first["Where they differ"] = 255 * np.not_equal(*first.values())
    draw(out / "predictions.png", first)
    draw(out / "sandstone.png", {"Scan": slices[0].data[0], **first})


if __name__ == "__main__":
    main()
