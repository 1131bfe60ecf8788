"""How far the drop-in strays from pydensecrf by leaving out unlikely labels, on scenes that are made to be hard for it.

python benchmarks/left_out_labels.py

Each has a sure background, and a small object at which the network spreads its probability over many labels.
"""

import numpy as np
import pydensecrf.densecrf
import pydensecrf.utils
from printing import print_header, print_row
from published_settings import CUTLER, DEEPLAB, Kernels, refine
from scipy.special import softmax

import densefield.pydensecrf

SCENES = 150
KERNELS = {
    "DeepLab's": DEEPLAB,
    "CutLER's": CUTLER,
    "the usual": Kernels(3, 3, 80, 13, 10),
    "weak": Kernels(1, 0.5, 30, 5, 1),
}


def scene(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    labels = generator.choice([30, 81, 150])
    side = generator.integers(4, 20)
    thing = np.s_[40 : 40 + side, 50 : 50 + side]
    image = 60 + generator.normal(0, generator.choice([0, 3]), (72, 96, 3))
    image[thing] += generator.choice([0, 20, 140])
    logits = np.zeros((labels, 72, 96), np.float32)
    logits[0] = generator.choice([8, 12])
    logits[:, *thing] = generator.normal(0, generator.choice([0.1, 0.5, 1]), (labels, 1, 1))
    logits[0, *thing] += generator.choice([0, 0, 2, 4, 6])
    return image.astype(np.uint8), softmax(logits, axis=0)


def main() -> None:
    generator = np.random.default_rng(1)
    print_header("kernels", "scenes", "largest ΔQ at 99.9%", "largest ΔQ", "pixels with another label")
    for name, kernels in KERNELS.items():
        errors = []
        relabelled = 0
        for _ in range(SCENES):
            inputs = kernels, *scene(generator)
            expected, found = (refine(library, *inputs) for library in (pydensecrf, densefield.pydensecrf))
            errors.append(np.abs(found - expected).max(0).ravel())
            relabelled += np.count_nonzero(found.argmax(0) != expected.argmax(0))
        print_row(name, SCENES, f"{np.quantile(errors, 0.999, axis=1).max():.0e}", f"{np.max(errors):.0e}", relabelled)


if __name__ == "__main__":
    main()
