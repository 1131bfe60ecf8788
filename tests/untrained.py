"""Models with their starting weights, whose outputs vary from voxel to voxel far more than a trained one's."""

import numpy as np
import torch
from scipy import ndimage

from densefield import Kernel
from densefield.images.files import write_image
from densefield.images.image import UnorientedHeader, unoriented_image
from densefield.model.config import CRFConfig, ModelConfig
from densefield.model.model import build_model
from densefield.model.storage import save_model
from densefield.networks.settings import NetworkSettings
from densefield.preprocessing.intensities import PerImage
from densefield.preprocessing.pipeline import Preprocessing


def untrained(folder, patch=(8, 12, 12), *, reference="posterior", labels=(0, 1, 2), seed=0, level=None, **steps):
    """`steps` are those of `Preprocessing`."""
    preprocessing = Preprocessing(**{"spacing": None, "unit": None, "normalization": (PerImage(),)} | steps)
    kernels = (Kernel(reference=reference, weight=2.0, position_sigma=1.2, feature_sigma=0.5), Kernel(position_sigma=1))
    channels = len(preprocessing.normalization)
    description = ModelConfig(
        channel_names=tuple("abc"[:channels]),
        label_values=labels,
        label_names=tuple(map(str, labels)),
        preprocessing=preprocessing,
        patch_size=patch,
        network=NetworkSettings(
            in_channels=channels,
            num_classes=len(labels),
            axes=len(patch),
            filters=(4,),
            levels=2,
            feature_level=level,
            normalize_logits=True,
        ),
        crf=CRFConfig(kernels=kernels, iterations=2, position_unit="voxels"),
    )
    model = build_model(description, seed)
    with torch.no_grad():
        images = torch.from_numpy(np.stack([blobs((channels, *np.minimum(patch, 24)), index) for index in range(4)]))
        for _ in range(30):  # until the running statistics make every class likely somewhere
            model.network.train()((images - images.mean()) / images.std())
        model.network.head[-1].weight *= 3
    folder.mkdir(parents=True)
    save_model(folder, description, model.state_dict())
    return folder


def blobs(shape, seed=0):
    """Smooth noise from 0 to 1 that grows brighter along the last axis, so that no tile has the whole's statistics."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    field = field / field.std() + np.linspace(0, 2, shape[-1])
    return ((field - field.min()) / np.ptp(field)).astype(np.float32)


def saved(path, data, spacing=None):
    """`data` is (C, *S), and `spacing` in millimetres."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_image(
        path, unoriented_image(data, UnorientedHeader(), spacing=spacing, unit=spacing and "mm"), overwrite=True
    )
    return path
