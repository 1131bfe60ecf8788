"""A synthetic data set that intensity alone cannot segment: touching vessels, and small lesions."""

import json
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from densefield.images.atomic import atomic_write
from densefield.images.files import write_image
from densefield.images.image import Image

_ARTERY, _VEIN, _LESION = 1, 2, 3
_LABEL_NAMES = ("background", "artery", "vein", "lesion")
_INTENSITIES = np.array([100.0, 200.0, 200.0, 340.0])  # by label
_NOISE = 15.0
_BIAS = 0.12  # in log intensity
_BLUR_IN_VOXELS = 0.6
_LESION_RADII = (1.5, 3.0)
_LESION_MARGIN = 2  # voxels kept free between a lesion and its neighbours
_SMALLEST_SHAPE = (8, 16, 16)


def write_phantom_dataset(
    folder: str | Path,
    *,
    training: int = 16,
    test: int = 4,
    shape: tuple[int, ...] = (32, 48, 48),
    seed: int = 0,
) -> None:
    """Write a Decathlon data set of phantoms, as NIfTI files with voxels of 1 mm.

    A thick artery (label 1) and a thin vein (2) of equal intensity touch along part of their length, among small bright
    lesions (3). In 3D the middle slice, `shape[0] // 2`, shows the contact and a lesion.

    Args:
        folder: Where to write. It must not hold a data set yet.
        training: The number of cases in imagesTr/ and labelsTr/.
        test: The number of cases in imagesTs/ and labelsTs/.
        shape: Each case's `(z, y, x)` or `(y, x)`, in voxels, and at least `(8, 16, 16)` or `(16, 16)`.
        seed: The same seed gives the same voxels.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_phantom_dataset(folder, training=2, test=1, shape=(32, 32))
    ...     sorted(path.name for path in Path(folder, "imagesTr").iterdir())
    ['phantom_000.nii.gz', 'phantom_001.nii.gz']
    """
    folder = Path(folder)
    if len(shape) not in (2, 3) or (np.array(shape) < _SMALLEST_SHAPE[-len(shape) :]).any():
        raise ValueError(
            f"a phantom does not fit in shape {shape}. "
            f"Use at least {_SMALLEST_SHAPE} in 3D or {_SMALLEST_SHAPE[1:]} in 2D."
        )
    if training < 1 or test < 0:
        raise ValueError(f"asked for {training} training and {test} test cases; use at least 1 and 0.")
    for part in ("dataset.json", "imagesTr", "labelsTr", "imagesTs", "labelsTs"):
        if (folder / part).exists():
            raise FileExistsError(f"{folder} already holds {part}. Remove it or choose another folder.")

    names = [f"phantom_{number:03d}.nii.gz" for number in range(training + test)]
    training_names = names[:training]
    test_names = names[training:]
    _write_cases(folder, "Tr", training_names, shape, np.random.default_rng([seed, 0]))
    _write_cases(folder, "Ts", test_names, shape, np.random.default_rng([seed, 1]))
    description = {
        "name": "Phantom",
        "description": "Synthetic vessels of equal intensity, and small lesions",
        "tensorImageSize": f"{len(shape)}D",
        "modality": {"0": "MRI"},
        "labels": dict(enumerate(_LABEL_NAMES)),
        "numTraining": training,
        "numTest": test,
        "training": [{"image": f"./imagesTr/{name}", "label": f"./labelsTr/{name}"} for name in training_names],
        "test": [f"./imagesTs/{name}" for name in test_names],
    }
    with atomic_write(folder / "dataset.json") as temporary:
        temporary.write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


def _write_cases(
    folder: Path, split: str, names: list[str], shape: tuple[int, ...], random: np.random.Generator
) -> None:
    image_folder = folder / f"images{split}"
    label_folder = folder / f"labels{split}"
    image_folder.mkdir(parents=True)
    label_folder.mkdir()
    spacing = (1.0,) * len(shape)
    affine = np.eye(4)[:, [*reversed(range(len(shape))), 3]]
    # A 2D phantom is the middle slice of a volume that is one slice thick.
    volume_shape = shape
    if len(shape) == 2:
        volume_shape = (1, *shape)
    for name in names:
        labels = _draw_vessels(volume_shape, random)
        _add_lesions(labels, random)
        labels = labels.reshape(shape)
        scan = _simulate_scan(labels, random)
        write_image(image_folder / name, Image(scan[None], spacing, "mm", affine))
        write_image(label_folder / name, Image(labels[None], spacing, "mm", affine))


def _draw_vessels(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Draw two tubes along x, which meet in the middle slice."""
    depth, height, width = shape
    artery_radius = max(2.6, 0.095 * height) * random.uniform(0.92, 1.08)
    vein_radius = artery_radius / 2
    x = np.linspace(-2, width + 1, 4 * width)
    from_contact = x / width - random.uniform(0.35, 0.65)  # as a fraction of the width

    frequency = random.uniform(0.6, 1.0)
    phase = random.uniform(0, 7)
    bend = 0.07 * height * np.sin(2 * np.pi * frequency * from_contact + phase)
    parting = np.clip((np.abs(from_contact) - 0.12) / 0.45, 0, 1)
    # Slightly negative along the contact, so that the tubes share a wall and not just a line.
    gap = 0.2 * height * np.sin(np.pi / 2 * parting) ** 2 - 0.8
    side = random.choice([-1, 1])
    wall_y = height * (0.5 + random.uniform(-0.06, 0.06)) + bend

    artery_y = wall_y - side * (artery_radius + gap / 3)
    vein_y = wall_y + side * (vein_radius + 2 * gap / 3)
    artery_z = depth // 2 + (depth - 1) * random.uniform(-0.3, 0.3) * from_contact**2
    vein_z = depth // 2 + (depth - 1) * random.uniform(-0.3, 0.3) * from_contact**2
    depth_in_artery = _depth_in_tube(shape, np.column_stack([artery_z, artery_y, x]), artery_radius)
    depth_in_vein = _depth_in_tube(shape, np.column_stack([vein_z, vein_y, x]), vein_radius)

    is_vessel = np.maximum(depth_in_artery, depth_in_vein) >= 0
    vessel_labels = np.where(depth_in_artery >= depth_in_vein, _ARTERY, _VEIN)
    return np.where(is_vessel, vessel_labels, 0).astype(np.uint8)


def _depth_in_tube(shape: tuple[int, ...], centreline: np.ndarray, radius: float) -> np.ndarray:
    """Return how far each voxel lies beneath the tube's surface; minus infinity outside."""
    voxels = np.moveaxis(np.indices(shape), 0, -1)
    distances, _ = KDTree(centreline).query(voxels, distance_upper_bound=radius)
    return radius - distances


def _add_lesions(labels: np.ndarray, random: np.random.Generator) -> None:
    """Add balls that touch nothing else, the first of them in the middle slice."""
    indices = np.indices(labels.shape)
    # The distance from each voxel to the nearest structure or edge of the volume.
    clearance = ndimage.distance_transform_edt(labels == 0)
    for index, size in zip(indices, labels.shape, strict=True):
        if size > 1:
            to_edge = np.minimum(index, size - 1 - index)
            clearance = np.minimum(clearance, to_edge + _LESION_MARGIN)

    smallest_radius = _LESION_RADII[0]
    for number in range(random.integers(7, 10)):
        room = clearance
        if number == 0:
            room = np.where(indices[0] == len(labels) // 2, clearance, 0)
        largest_radius = room.max() - _LESION_MARGIN
        if number > 0 and largest_radius < smallest_radius:
            break
        radius = min(random.uniform(*_LESION_RADII), largest_radius)
        radius = max(radius, smallest_radius)
        possible_centres = np.argwhere(room - _LESION_MARGIN >= min(radius, largest_radius))
        centre = random.choice(possible_centres)
        distance = np.linalg.norm(indices - centre[:, None, None, None], axis=0)
        labels[distance <= radius] = _LESION
        clearance = np.minimum(clearance, distance - radius)


def _simulate_scan(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Image the labels with partial volumes, a smooth bias field and noise."""
    blurred = ndimage.gaussian_filter(_INTENSITIES[labels], _BLUR_IN_VOXELS)
    knots = random.uniform(-_BIAS, _BIAS, (3,) * labels.ndim)
    bias = np.exp(ndimage.zoom(knots, np.array(labels.shape) / 3, order=2, mode="nearest"))
    noise = random.normal(0, _NOISE, labels.shape)
    return (blurred * bias + noise).astype(np.float32)
