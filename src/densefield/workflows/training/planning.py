"""From the cases' fingerprints to a description of the model to train."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from densefield.datasets.cases import Dataset
from densefield.datasets.checks.images import is_colour
from densefield.datasets.fingerprint import Fingerprint
from densefield.datasets.loading import naming_case
from densefield.datasets.preprocessing import Preprocessing
from densefield.images.axes import checked_axes
from densefield.images.image import RGB
from densefield.images.label_codes import as_label
from densefield.saved.description import ModelConfig
from densefield.workflows.training.crf_planning import plan_crf
from densefield.workflows.training.normalization import plan_normalization
from densefield.workflows.training.presets import is_chens
from densefield.workflows.training.settings import TrainingSettings
from densefield.workflows.training.sizing import size_network
from densefield.workflows.training.tuned import carries_feature_sigma, feature_sigmas, position_sigmas

_RARE_FOREGROUND = 0.1


def plan(
    cases: Sequence[Fingerprint],
    label_values: tuple[int, ...],
    dataset: Dataset,
    settings: TrainingSettings,
    device: torch.device,
) -> ModelConfig:
    """`cases` are the training cases alone, so that validation says something about unseen scans."""
    axes = 2 if settings.slices else len(cases[0].shape)
    _check_sizes(settings, axes)
    colour = is_colour(cases)
    unnamed = RGB if colour else tuple(f"channel {index}" for index in range(len(cases[0].minima)))
    # A file that is named for one channel may hold several, as a photo does.
    channel_names = dataset.channel_names if len(dataset.channel_names) == len(unnamed) else unnamed
    palette = {value: colour for case in cases for value, colour in case.palette.items()}
    foreground = [[case.structures[value] for case in cases if value in case.structures] for value in label_values[1:]]
    stated = [case.spacing[-axes:] for case in cases if case.spacing]
    preprocessing = Preprocessing(
        spacing=settings.spacing or (tuple(np.median(stated, axis=0).tolist()) if stated else None),
        unit=next((case.unit for case in cases if case.unit), None),
        normalization=plan_normalization(cases, foreground, channel_names, colour, settings),
        colour=colour,
        slices=axes < len(cases[0].shape),
        masked=cases[0].has_mask,
        crop=settings.crop,
        resize=settings.resize,
    )
    if settings.spacing and not stated:
        raise ValueError("spacing was given, but no image states its own, so none can be resampled. Use resize.")
    shape = np.median(resampled_shapes(cases, preprocessing), axis=0)[-axes:]
    spacing = np.array(preprocessing.spacing or (1.0,) * axes)
    if settings.norm is None and _foreground_share(cases, label_values[0]) > _RARE_FOREGROUND:
        # Instance normalisation hides a patch's mean, and in a material that is what tells its phases apart.
        settings = replace(settings, norm="batch")
    if axes == 2 and settings.patch_size is None:
        settings = replace(settings, patch_size=settings.resize)
    patch_size, network = size_network(shape, spacing, len(channel_names), len(label_values), settings, device)
    # A kernel much wider than the thinnest structure would vote it away.
    thinnest = min(float(np.median([structure.radius for structure in label])) for label in foreground)
    if settings.resize:
        thinnest *= float(np.median([np.min(shape / case.shape[-axes:]) for case in cases]))
    if settings.tuned and settings.crf == "intensity":
        settings.tuned.check_channel_order(channel_names)
    crf = None
    if settings.crf != "none":
        settings = _with_tuned_sigmas(settings, cases, preprocessing, axes)
        crf = plan_crf(thinnest, len(label_values), preprocessing, spacing, settings)
    return ModelConfig(
        channel_names=channel_names,
        label_values=label_values,
        label_names=tuple(dataset.label_names.get(value, str(as_label(value))) for value in label_values),
        preprocessing=preprocessing,
        patch_size=patch_size,
        network=network,
        crf=crf,
        palette=tuple(palette.get(value, (0, 0, 0)) for value in label_values) if palette else None,
        channel_files=dataset.channel_files,
        file_names=dataset.channel_names if dataset.channel_files == "named" else (),
        axes=checked_axes(settings.axes),
    )


def _check_sizes(settings: TrainingSettings, axes: int) -> None:
    for name in ("patch_size", "spacing", "resize"):
        if (given := getattr(settings, name)) is not None and len(given) != axes:
            what = "the slices" if settings.slices else "the images"
            advice = f"give {axes} numbers" + ", or work slice by slice (--slices)" * (len(given) == 2)
            preset = f" The preset {settings.preset} may not suit these data." if settings.preset else ""
            raise ValueError(f"{name} is {given}, but {what} are {axes}D: {advice}.{preset}")


def _foreground_share(cases: Sequence[Fingerprint], background: int) -> float:
    structures = [(value, found.voxels) for case in cases for value, found in case.structures.items()]
    return sum(voxels for value, voxels in structures if value != background) / sum(n for _, n in structures)


def resampled_shapes(cases: Sequence[Fingerprint], preprocessing: Preprocessing) -> list[tuple[int, ...]]:
    shapes = []
    for case in cases:
        with naming_case(case.name):
            shapes.append(preprocessing.shape_for(case.shape, case.spacing))
    return shapes


def _with_tuned_sigmas(
    settings: TrainingSettings, cases: Sequence[Fingerprint], preprocessing: Preprocessing, axes: int
) -> TrainingSettings:
    if settings.tuned is None:
        return settings
    if preprocessing.spacing:
        voxel = np.median([case.spacing[-axes:] for case in cases if case.spacing], axis=0)
    else:
        unresized = np.median(resampled_shapes(cases, replace(preprocessing, resize=None)), axis=0)[-axes:]
        voxel = np.divide(preprocessing.resize or unresized, unresized)
    sigmas, to_image = position_sigmas(settings.tuned, preprocessing, voxel), settings.crf == "intensity"
    if settings.crf != "spatial" and carries_feature_sigma(
        settings.tuned, to_image=to_image, as_in_paper=is_chens(settings.preset)
    ):
        sigmas["feature_sigma"] = feature_sigmas(settings.tuned, preprocessing, to_image=to_image)
    return replace(settings, **{name: value for name, value in sigmas.items() if getattr(settings, name) is None})
