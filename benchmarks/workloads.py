"""The four benchmark workloads, made from real images. Positions are in voxels."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from real_data import data_folder, read_scan, z_scores
from scipy.ndimage import gaussian_filter
from scipy.special import softmax

APPEARANCE_WEIGHT = 3.0
SMOOTHNESS_WEIGHT = 1.0
ITERATIONS = 5


@dataclass(frozen=True)
class Workload:
    name: str
    logits: np.ndarray  # (C, *S)
    image: np.ndarray | None  # (channels, *S); None makes the posterior the reference
    position_sigma: float
    feature_sigma: float
    smoothness_sigma: float

    def reference(self) -> np.ndarray:
        return softmax(self.logits, axis=0) if self.image is None else self.image

    def positions(self) -> np.ndarray:
        """(axes, N) voxel indices."""
        return np.indices(self.logits.shape[1:], np.float32).reshape(self.logits.ndim - 1, -1)

    def features(self) -> np.ndarray:
        """(D, N): the appearance kernel's positions and reference, over their sigmas."""
        reference = self.reference().reshape(-1, self.logits[0].size)
        return np.concatenate([self.positions() / self.position_sigma, reference / self.feature_sigma])


def load_workloads() -> list[Workload]:
    data = data_folder("lesions/, arteries/ and photos/")
    mri, lesions = read_scan(data / "lesions" / "101228", "lesion.nii.gz", "FLAIR.nii.gz", "T1.nii.gz")
    ct, arteries = read_scan(data / "arteries", "labels.nii.gz", "ct.nii.gz")
    photo = Image.open(data / "photos" / "Abyssinian_106.jpg").resize((500, 375))
    trimap = Image.open(data / "photos" / "Abyssinian_106_trimap.png").resize((500, 375), Image.NEAREST)
    colours = np.ascontiguousarray(np.asarray(photo, np.float32).transpose(2, 0, 1))
    return [
        Workload("lesions, posterior", _logits(lesions, 2), None, 4.46, 0.3, 1.0),
        Workload("lesions, FLAIR and T1", _logits(lesions, 2), z_scores(mri), 4.46, 0.5, 1.0),
        Workload("arteries CT", _logits(arteries, 3), ct, 4.09, 30.0, 1.0),
        Workload("photo", _logits(np.asarray(trimap), 21), colours, 80.0, 13.0, 3.0),
    ]


def with_posterior_reference(photo: Workload) -> list[Workload]:
    """The photo's 21 classes as their own reference: with its sigmas in position, and with the layer's defaults."""
    wide = replace(photo, name="photo, posterior", image=None, feature_sigma=0.3)
    return [wide, replace(wide, name="photo, posterior, default sigmas", position_sigma=3.0, smoothness_sigma=1.0)]


def _logits(labels: np.ndarray, classes: int) -> np.ndarray:
    """Blurred labels plus smooth noise, as a network would give."""
    generator = np.random.default_rng(0)
    logits = np.empty((classes, *labels.shape), np.float32)
    for label in range(classes):
        noise = gaussian_filter(generator.standard_normal(labels.shape), 2)
        logits[label] = 5 * gaussian_filter((labels == label).astype(float), 1) + noise / noise.std()
    return logits
