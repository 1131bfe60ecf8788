"""The usual ways from strokes to a mask: a random walker, a random forest on filter responses, the nearest stroke."""

import warnings

import numpy as np
from scipy.ndimage import distance_transform_edt
from skimage.feature import multiscale_basic_features
from skimage.segmentation import random_walker
from sklearn.ensemble import RandomForestClassifier
from stroke_cases import UNLABELLED, StrokeCase


def walker(case: StrokeCase, beta: float = 130) -> np.ndarray:
    """The image is scaled to 0…1 first, as the walker's `beta` depends on its scale."""
    values = np.setdiff1d(case.strokes, [UNLABELLED])
    if len(values) == 1:
        return np.full_like(case.strokes, values[0])
    image = np.moveaxis(case.image, 0, -1).astype(np.float64)
    image = (image - image.min()) / np.ptp(image)
    seeds = np.where(case.strokes == UNLABELLED, 0, np.searchsorted(values, case.strokes) + 1)
    spacing = None
    if case.spacing is not None:
        spacing = np.divide(case.spacing, min(case.spacing))
    with warnings.catch_warnings(action="ignore"):  # of its solver's tolerance
        labels = random_walker(image, seeds, beta=beta, spacing=spacing, channel_axis=-1)
    return values[labels - 1]


def walker_by_slice(case: StrokeCase, beta: float) -> np.ndarray:
    """This suits thick slices that nearly all have strokes. The others are left as background."""
    labels = np.zeros_like(case.strokes)
    for index, strokes in enumerate(case.strokes):
        if (strokes != UNLABELLED).any():
            labels[index] = walker(StrokeCase(case.image[:, index], strokes, case.truth[index]), beta)
    return labels


def forest(case: StrokeCase, widest_sigma: float = 8) -> np.ndarray:
    """A volume with thick slices is filtered slice by slice, since the filters take no spacing."""
    image = np.moveaxis(case.image, 0, -1).astype(np.float32)
    image = (image - image.min()) / np.ptp(image)
    options = {"sigma_min": 1, "sigma_max": widest_sigma, "channel_axis": -1}
    if case.spacing is not None and case.spacing[0] > 2 * case.spacing[-1]:
        features = np.stack([multiscale_basic_features(plane, **options) for plane in image])
    else:
        features = multiscale_basic_features(image, **options)
    is_drawn = case.strokes != UNLABELLED
    classifier = RandomForestClassifier(50, n_jobs=-1, random_state=0).fit(features[is_drawn], case.strokes[is_drawn])
    labels = classifier.predict(features.reshape(-1, features.shape[-1])).reshape(case.strokes.shape)
    return np.where(is_drawn, case.strokes, labels)


def nearest(case: StrokeCase) -> np.ndarray:
    is_open = case.strokes == UNLABELLED
    indices = distance_transform_edt(is_open, case.spacing, return_distances=False, return_indices=True)
    return case.strokes[*indices]
