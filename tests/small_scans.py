"""Tiny scans whose classes differ in brightness, so that a few steps learn them."""

import nibabel
import numpy as np
import PIL.Image

BRIEFLY = {"filters": 4, "levels": 2, "crf": "none", "device": "cpu", "progress": False}


def scan(seed, shape=(24, 32)):
    """A uint8 image and its classes: a background, and two blocks."""
    generator = np.random.default_rng(seed)
    classes = np.zeros(shape, np.uint8)
    top = int(generator.integers(1, 5))
    classes[..., top : top + 8, 2:12], classes[..., 14:22, top + 12 : top + 24] = 1, 2
    return (40 + 80 * classes + generator.integers(0, 20, shape)).astype(np.uint8), classes


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name.lower():
        nibabel.Nifti1Image(array.T, np.eye(4) if affine is None else affine, dtype=array.dtype).to_filename(path)
    else:
        (array if isinstance(array, PIL.Image.Image) else PIL.Image.fromarray(array)).save(path)
    return path


def pictures(folder, paint=lambda classes: classes, *, count=4, suffix=".png"):
    """images/ and masks/, each mask as `paint` makes it from the classes."""
    for seed in range(count):
        image, classes = scan(seed)
        save(folder / f"images/{seed}{suffix}", image)
        save(folder / f"masks/{seed}{suffix}", paint(classes))
    return folder


def with_palette(indices, colours):
    picture = PIL.Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(colours).tolist())
    return picture
