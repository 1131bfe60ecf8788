"""The calls that public programs make to pydensecrf, on a real photo with a generated network's output.

This imports no torch, as many of those programs' workers do not.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
from PIL import Image
from real_data import data_folder

ITERATIONS = 10
STRIDE = 8  # of the network's grid
MOST_PRESENT_CLASSES = 8
# How far a pixel's own class leads, in logits, and the deviation of every class's noise.
CONFIDENCES = {"sure": (12.0, 1.5), "unsure": (3.0, 1.0)}


@dataclass(frozen=True)
class Kernels:
    gaussian_sxy: float
    gaussian_weight: float
    bilateral_sxy: float
    srgb: float
    bilateral_weight: float


DEEPLAB = Kernels(1, 3, 67, 3, 4)  # which STEGO uses too
CUTLER = Kernels(3, 7, 50, 5, 10)


@dataclass(frozen=True)
class Setting:
    width: int
    height: int
    classes: int
    confidence: str

    @property
    def kernels(self) -> Kernels:
        return CUTLER if self.classes == 2 else DEEPLAB

    def inputs(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The (height, width, 3) photo, and (classes, height, width) probabilities."""
        photo = _photo(self.width, self.height, seed)
        return np.array(photo), _network_output(photo, self.classes, self.confidence, np.random.default_rng(seed))


def refine(library: ModuleType, kernels: Kernels, image: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Every call, from the probabilities to Q. `library` has the modules `densecrf` and `utils`."""
    classes, height, width = probabilities.shape
    crf = library.densecrf.DenseCRF2D(width, height, classes)
    crf.setUnaryEnergy(library.utils.unary_from_softmax(probabilities))
    crf.addPairwiseGaussian(sxy=kernels.gaussian_sxy, compat=kernels.gaussian_weight)
    crf.addPairwiseBilateral(sxy=kernels.bilateral_sxy, srgb=kernels.srgb, rgbim=image, compat=kernels.bilateral_weight)
    return np.asarray(crf.inference(ITERATIONS)).reshape(probabilities.shape)


def _photo(width: int, height: int, seed: int) -> Image.Image:
    """A part of the photo. It is mirrored where it is too small, since enlarging it would smooth its colours."""
    whole = np.asarray(Image.open(data_folder("photos/") / "photos" / "Abyssinian_106.jpg").convert("RGB"))
    whole = np.pad(
        whole, [(0, max(0, height - whole.shape[0])), (0, max(0, width - whole.shape[1])), (0, 0)], "reflect"
    )
    # Photos of a data set are scaled down, and a small size is a crop of such a photo.
    zoom = max(1, min(whole.shape[0] // height, whole.shape[1] // width, 2))
    generator = np.random.default_rng(seed)
    top = int(generator.integers(whole.shape[0] - zoom * height + 1))
    left = int(generator.integers(whole.shape[1] - zoom * width + 1))
    return Image.fromarray(whole[top : top + zoom * height, left : left + zoom * width]).resize((width, height))


def _network_output(photo: Image.Image, classes: int, confidence: str, generator: np.random.Generator) -> np.ndarray:
    """Regions of like colour and place on a coarse grid, plus noise, with the logits then upsampled."""
    width, height = photo.size
    colours = np.asarray(photo.resize((width // STRIDE, height // STRIDE)), np.float32)
    grid = colours.shape[:2]
    places = np.indices(grid).transpose(1, 2, 0) / grid
    cells = np.concatenate([colours / 100, places], axis=2).reshape(-1, 5)
    present = generator.choice(classes, min(classes, MOST_PRESENT_CLASSES), replace=False)
    centres = cells[generator.choice(len(cells), len(present), replace=False)]
    regions = present[np.square(cells[:, None] - centres).sum(2).argmin(1)].reshape(grid)

    lead, noise = CONFIDENCES[confidence]
    logits = np.empty((classes, height, width), np.float32)
    for label in range(classes):
        coarse = lead * (regions == label) + noise * generator.standard_normal(grid)
        logits[label] = Image.fromarray(coarse.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
    logits -= logits.max(0)
    probabilities = np.exp(logits, out=logits)
    probabilities /= probabilities.sum(0)
    return probabilities
