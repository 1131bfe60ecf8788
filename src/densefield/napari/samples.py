"""Generated micrographs to try the plugin on: cells with a nucleus each, in noise."""

import numpy as np
from scipy import ndimage

from densefield.images.image import Image
from densefield.napari.layers import LayerData, image_layer_data

_INTENSITIES = np.array([0.2, 0.5, 0.9], np.float32)  # of the background, the cytoplasm and the nucleus
_NOISE = 0.15
_PITCH = 48  # from one cell's place to the next, in voxels
_RADII = (11, 18)
_NUCLEUS_SIZE = 0.45


def cells() -> list[LayerData]:
    return _sample("cells", (240, 288), seed=0)


def other_cells() -> list[LayerData]:
    return _sample("other cells", (240, 288), seed=1)


def cells_3d() -> list[LayerData]:
    return _sample("cells in 3D", (48, 144, 144), seed=2)


def draw_cells(shape: tuple[int, ...], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an image and its labels: 0 for the background, 1 for the cytoplasm and 2 for the nuclei."""
    random = np.random.default_rng(seed)
    labels = np.zeros(shape, np.uint8)
    offsets = np.moveaxis(np.indices((_PITCH,) * len(shape)), 0, -1) - _PITCH / 2
    for place in np.ndindex(*(length // _PITCH for length in shape)):
        radii = random.uniform(*_RADII, len(shape))
        centre = random.uniform(-1, 1, len(shape)) * (_PITCH / 2 - radii - 2)
        distance = np.linalg.norm((offsets - centre) / radii, axis=-1)
        window = tuple(slice(index * _PITCH, (index + 1) * _PITCH) for index in place)
        labels[window] = np.digitize(distance, [1, _NUCLEUS_SIZE], right=True)
    image = ndimage.gaussian_filter(_INTENSITIES[labels], 1) + _NOISE * random.standard_normal(shape, np.float32)
    return image, labels


def _sample(name: str, shape: tuple[int, ...], seed: int) -> list[LayerData]:
    image, _ = draw_cells(shape, seed)
    return [image_layer_data(Image.from_array(image[None]), name)]
