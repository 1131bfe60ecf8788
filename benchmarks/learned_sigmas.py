"""Measure learned sigmas against the exact Gaussian, on small crops of real images.

    DENSEFIELD_DATA=FOLDER python benchmarks/learned_sigmas.py [gradients] [recovery] [cost]

Each crop is from the first case of its data set, around the label boundary nearest the foreground's centre.
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from printing import print_header, print_row
from real_data import data_folder, read_scan, z_scores
from scipy.ndimage import binary_erosion, gaussian_filter
from torch.nn.functional import cross_entropy

from densefield import DenseCRF

SYMBOLS = {"position_sigma": "θα", "feature_sigma": "θβ", "smoothness_sigma": "θγ"}
REFERENCES = ("image", "posterior")
STEPS = 60


@dataclass(frozen=True)
class Crop:
    name: str
    logits: torch.Tensor  # (1, C, *S)
    image: torch.Tensor  # (1, channels, *S)
    labels: torch.Tensor  # (1, *S)
    feature_sigma: float  # for the image

    def sigmas(self, reference: str) -> dict[str, float]:
        """The layer's defaults, in voxels, with θβ on the image's own scale."""
        feature_sigma = self.feature_sigma if reference == "image" else 0.3
        return {"position_sigma": 3.0, "feature_sigma": feature_sigma, "smoothness_sigma": 1.0}


def load_crops(data: Path) -> list[Crop]:
    t1, hippocampus = read_scan(
        data / "hippocampus", "labelsTr/hippocampus_001.nii.gz", "imagesTr/hippocampus_001.nii.gz"
    )
    mri, lesions = read_scan(data / "lesions/101228", "lesion.nii.gz", "FLAIR.nii.gz", "T1.nii.gz")
    ct, arteries = read_scan(data / "arteries", "labels.nii.gz", "ct.nii.gz")
    photo = np.asarray(Image.open(data / "pets/images/Abyssinian_1.jpg").convert("RGB")).transpose(2, 0, 1)
    trimap = np.asarray(Image.open(data / "pets/annotations/trimaps/Abyssinian_1.png"))
    return [
        _crop("hippocampus", z_scores(t1), hippocampus, (14, 16, 16), 0.5),
        _crop("lesions", z_scores(mri), lesions, (6, 24, 24), 0.5),
        _crop("arteries", ct, arteries, (14, 16, 16), 30.0),
        _crop("pets", photo, np.array([0, 1, 0, 2])[trimap], (56, 56), 13.0),
    ]


def _crop(name: str, image: np.ndarray, labels: np.ndarray, size: tuple[int, ...], feature_sigma: float) -> Crop:
    foreground = labels > 0
    boundary = np.argwhere(foreground & ~binary_erosion(foreground))
    centre = boundary[np.linalg.norm(boundary - np.argwhere(foreground).mean(0), axis=1).argmin()]
    first = np.clip(centre - np.array(size) // 2, 0, np.subtract(labels.shape, size))
    window = tuple(map(slice, first, first + size))
    # Blurred labels plus smooth noise stand for a network that gets the boundaries wrong.
    generator, logits = np.random.default_rng(0), []
    for label in range(labels.max() + 1):
        noise = gaussian_filter(generator.standard_normal(size), 1)
        logits.append(3 * gaussian_filter((labels == label).astype(float), 1)[window] + noise / noise.std())
    fields = (torch.tensor(np.array(field), dtype=torch.float32)[None] for field in (logits, image[:, *window]))
    return Crop(name, *fields, torch.tensor(labels[window].astype(np.int64))[None], feature_sigma)


def sigma_gradients(crop: Crop, reference: str, backend: str | None, **options: Any) -> dict[str, torch.Tensor]:
    """The cross-entropy's gradient in the logarithm of each sigma, for each axis and channel."""
    axes, channels = crop.logits.ndim - 2, (crop.image if reference == "image" else crop.logits).shape[1]
    counts = zip(crop.sigmas(reference).items(), (axes, channels, axes), strict=True)
    sigmas = {name: [sigma] * count for (name, sigma), count in counts}
    crf = DenseCRF(crop.logits.shape[1], reference=reference, learn_sigmas=True, backend=backend, **sigmas | options)
    cross_entropy(crf(crop.logits, crop.image), crop.labels).backward()
    return {name: factor.grad for name, factor in _log_factors(crf).items()}


def recover(crop: Crop, reference: str, target: torch.Tensor, names: tuple[str, ...], start: float) -> list[float]:
    """Train the sigmas in `names` from `start` times the planted ones. Returns each as learned over planted."""
    sigmas = {name: sigma * (start if name in names else 1) for name, sigma in crop.sigmas(reference).items()}
    crf = DenseCRF(crop.logits.shape[1], reference=reference, learn_sigmas=True, **sigmas).requires_grad_(False)
    factors = [_log_factors(crf)[name].requires_grad_() for name in names]
    optimiser = torch.optim.Adam(factors, lr=0.1, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        cross_entropy(crf(crop.logits, crop.image), target).backward()
        optimiser.step()
        schedule.step()
    return [start * factor.exp().item() for factor in factors]


def teach(crop: Crop, reference: str) -> torch.Tensor:
    teacher = DenseCRF(crop.logits.shape[1], reference=reference, backend="exact", **crop.sigmas(reference))
    return teacher(crop.logits, crop.image).detach().softmax(1)


def _log_factors(crf: DenseCRF) -> dict[str, torch.Tensor]:
    keys = ("position_sigma_0", "feature_sigma_0", "position_sigma_1")
    return {name: crf.log_sigma_factors[key] for name, key in zip(SYMBOLS, keys, strict=True)}


def print_gradients(crops: list[Crop]) -> None:
    print("The lattice's gradient over the exact one: shared (each axis or channel). A miss shows the exact one.")
    print_header("crop", "reference", *SYMBOLS.values())
    for crop in crops:
        for reference in REFERENCES:
            found, exact = (sigma_gradients(crop, reference, backend) for backend in (None, "exact"))
            cells = []
            for name in SYMBOLS:
                each = ", ".join(map(_ratio, found[name], exact[name]))
                shared = _ratio(found[name].sum(), exact[name].sum())
                cells.append(f"{shared} ({each})" if len(exact[name]) > 1 else shared)
            print_row(crop.name, reference, *cells)


def _ratio(found: torch.Tensor, exact: torch.Tensor) -> str:
    return f"{found / exact:.2f}" if abs(found / exact - 1) <= 0.25 else f"**{found / exact:.2f}** of {exact:.0e}"


def print_recovery(crops: list[Crop]) -> None:
    print("The learned sigma over the planted one, from 3 times too large / too small.")
    learned = (f"{symbol} {how}" for how in ("alone", "together") for symbol in SYMBOLS.values())
    print_header("crop", "reference", *learned)
    for crop in crops:
        for reference in REFERENCES:
            target, cells = teach(crop, reference), []
            for names in (*zip(SYMBOLS), tuple(SYMBOLS)):
                for ends in zip(*(recover(crop, reference, target, names, start) for start in (3, 1 / 3)), strict=True):
                    cells.append(" / ".join(f"{end:.2f}" if abs(end - 1) <= 0.2 else f"**{end:.2f}**" for end in ends))
            print_row(crop.name, reference, *cells)


def print_cost(crops: list[Crop]) -> None:
    print("A forward and backward pass over a crop tiled to a larger size, the median of three.")
    print_header("crop", "voxels", "reference", "fixed sigmas", "learned sigmas", "ratio")
    for crop, repeats in product((crops[0], crops[-1]), (1, 3, 6)):
        tiles = [repeats] * (crop.logits.ndim - 2)
        logits, image, labels = (field.tile(tiles) for field in (crop.logits, crop.image, crop.labels))
        for reference in REFERENCES:
            seconds = {False: [], True: []}
            for learn in [False, True] * 4:
                crf = DenseCRF(logits.shape[1], reference=reference, learn_sigmas=learn, **crop.sigmas(reference))
                start = time.perf_counter()
                cross_entropy(crf(logits.detach().requires_grad_(), image), labels).backward()
                seconds[learn].append(time.perf_counter() - start)
            fixed, learned = (1000 * statistics.median(times[1:]) for times in seconds.values())
            cells = f"{fixed:.0f} ms", f"{learned:.0f} ms", f"{learned / fixed:.1f}×"
            print_row(crop.name, f"{labels.numel():,}", reference, *cells)


def main() -> None:
    tables = {"gradients": print_gradients, "recovery": print_recovery, "cost": print_cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    names = parser.parse_args().tables or list(tables)
    if not set(names) <= set(tables):
        parser.error(f"choose from {', '.join(tables)}")
    crops = load_crops(data_folder("hippocampus/, lesions/, arteries/ and pets/"))
    for name in names:
        tables[name](crops)
        print()


if __name__ == "__main__":
    main()
