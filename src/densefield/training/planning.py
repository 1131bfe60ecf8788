"""From the cases' fingerprints to the configuration of the model to train."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from densefield.checking.coverage import best_labelled
from densefield.checking.fingerprint import Fingerprint, Structure
from densefield.checking.images import has_colour, is_colour, names_of_channels
from densefield.checking.scales import NORMALIZATIONS, channel_modalities, choose_normalization
from densefield.checking.unusual import channel_range, grid_range
from densefield.crf.kernel import build_kernels, one_each
from densefield.datasets.cases import Dataset
from densefield.datasets.loading import naming_case
from densefield.images.axes import checked_axes
from densefield.images.image import Colour
from densefield.images.label_codes import as_label
from densefield.model.config import CRFConfig, ImageUnit, ModelConfig, Region
from densefield.model.ranges import TrainingRanges
from densefield.networks.timm_encoder import published_config
from densefield.options.base import Precision
from densefield.options.crf import Reference
from densefield.preprocessing.intensities import EightBit, Normalization, PerImage
from densefield.preprocessing.pipeline import Preprocessing
from densefield.training.fine_tuning import source_config, with_photo_scale_of, with_spacing_of
from densefield.training.presets import is_posterior_crf_preset
from densefield.training.settings import TrainingSettings
from densefield.training.sides import axes_without_sides
from densefield.training.sizing import TypicalCase, size_network
from densefield.training.tuned import carries_feature_sigma, feature_sigmas, position_sigmas

# Below this share of the voxels, a 3D network keeps instance normalisation: batch statistics of two patches are erratic
# on small structures. The line is not tuned, and the two are about level near it.
_RARE_FOREGROUND = 0.1

# ImageNet's, averaged over its colours.
_PHOTO = EightBit(mean=115.0, deviation=58.0)

_REFERENCES: dict[str, Reference | None] = {"posterior": "posterior", "intensity": "image", "spatial": None}
_FEATURE_SIGMAS = {"probability": 0.3, "normalised intensity": 0.5, "grey levels": 30.0, "raw intensity": 30.0}

_Foreground = list[list[Structure]]
"""For each label but the background, its structure in every case that has it."""


def plan(
    cases: Sequence[Fingerprint],
    label_values: tuple[int, ...],
    dataset: Dataset,
    settings: TrainingSettings,
    device: torch.device,
    precision: Precision | None = None,
) -> ModelConfig:
    """Choose the preprocessing, the network and the CRF.

    `cases` are the training cases alone, so that validation says something about unseen scans.
    """
    axes = len(cases[0].shape)
    if settings.slices:
        axes = 2
    _check_sizes(settings, axes)
    channel_names = names_of_channels(cases, dataset)
    foreground = [_structures_of(label, best_labelled(cases)) for label in label_values[1:]]
    preprocessing = _plan_preprocessing(cases, label_values[1:], channel_names, axes, settings)
    trained = None
    if settings.init:
        source = source_config(settings, axes)
        trained = source.network
        if not settings.intensities:
            preprocessing = with_photo_scale_of(source, preprocessing)
        if not settings.spacing:
            preprocessing = with_spacing_of(source, preprocessing)

    shape = _median_shape(cases, preprocessing, axes)
    spacing = np.array(preprocessing.spacing or (1.0,) * axes)
    if settings.norm is None and _foreground_share(cases, label_values[0]) > _RARE_FOREGROUND:
        # Instance normalisation hides a patch's mean, and in a material that is what tells its phases apart.
        settings = replace(settings, norm="batch")
    if axes == 2 and settings.patch_size is None:
        settings = replace(settings, patch_size=settings.resize)
    thinnest = _thinnest_radius(foreground)
    if settings.resize:
        zooms = [np.min(shape / case.shape[-axes:]) for case in cases]
        thinnest *= float(np.median(zooms))
    typical = TypicalCase(
        shape=shape, spacing=spacing, channels=len(channel_names), classes=len(label_values), thinnest_radius=thinnest
    )
    patch_size, network = size_network(typical, settings, device, precision, trained)

    crf = None
    if settings.crf != "none":
        if settings.tuned and settings.crf == "intensity":
            settings.tuned.check_channel_order(channel_names)
        settings = _with_tuned_sigmas(settings, cases, preprocessing, axes)
        crf = _plan_crf(thinnest, len(label_values), preprocessing, spacing, settings)

    mirror_axes: tuple[int, ...] = ()
    if settings.mirror:
        mirror_axes = axes_without_sides(cases, label_values[1:], axes)
    names = dataset.label_names
    if dataset.structure and len(label_values) == 2:
        names = {label_values[1]: dataset.structure} | names
    file_names: tuple[str, ...] = ()
    if dataset.channel_files == "named":
        file_names = dataset.channel_names
    return ModelConfig(
        channel_names=channel_names,
        label_values=label_values,
        label_names=tuple(names.get(value, str(as_label(value))) for value in label_values),
        preprocessing=preprocessing,
        patch_size=patch_size,
        network=network,
        crf=crf,
        palette=_palette(cases, label_values),
        channel_files=dataset.channel_files,
        file_names=file_names,
        axes=checked_axes(settings.axes),
        trained_on=_training_ranges(cases, channel_names, preprocessing),
        mirror_axes=mirror_axes,
        regions=tuple(Region(name, code) for code, name in dataset.regions.items()),
    )


def resampled_shapes(cases: Sequence[Fingerprint], preprocessing: Preprocessing) -> list[tuple[int, ...]]:
    shapes = []
    for case in cases:
        with naming_case(case.name):
            preprocessing.check_not_too_fine(case.spacing)
            shapes.append(preprocessing.shape_for(case.shape, case.spacing))
    return shapes


def _check_sizes(settings: TrainingSettings, axes: int) -> None:
    for name in ("patch_size", "cell_size", "spacing", "resize"):
        sizes = getattr(settings, name)
        if sizes is None or len(sizes) == axes:
            continue
        what = "the slices" if settings.slices else "the images"
        message = f"{name} is {sizes}, but {what} are {axes}D: give {axes} numbers"
        if len(sizes) == 2:
            message += ", or work slice by slice (--slices)"
        if settings.preset:
            message += f". The preset {settings.preset} may not suit these data"
        raise ValueError(f"{message}.")


def _palette(cases: Sequence[Fingerprint], label_values: tuple[int, ...]) -> tuple[Colour, ...] | None:
    colours: dict[int, Colour] = {}
    for case in cases:
        colours.update(case.palette)
    if not colours:
        return None
    return tuple(colours.get(value, (0, 0, 0)) for value in label_values)


def _structures_of(label: int, cases: Sequence[Fingerprint]) -> list[Structure]:
    return [case.structures[label] for case in cases if label in case.structures]


def _foreground_share(cases: Sequence[Fingerprint], background: int) -> float:
    labelled = 0
    foreground = 0
    for case in cases:
        for label, structure in case.structures.items():
            labelled += structure.voxels
            if label != background:
                foreground += structure.voxels
    return foreground / labelled


def _median_shape(cases: Sequence[Fingerprint], preprocessing: Preprocessing, axes: int) -> np.ndarray:
    return np.median(resampled_shapes(cases, preprocessing), axis=0)[-axes:]


def _median_spacing(cases: Sequence[Fingerprint], axes: int) -> tuple[float, ...] | None:
    spacings = [case.spacing[-axes:] for case in cases if case.spacing]
    if not spacings:
        return None
    return tuple(np.median(spacings, axis=0).tolist())


def _plan_preprocessing(
    cases: Sequence[Fingerprint],
    foreground: Sequence[int],
    channel_names: Sequence[str],
    axes: int,
    settings: TrainingSettings,
) -> Preprocessing:
    spacing = _median_spacing(cases, axes)
    if settings.spacing and spacing is None:
        raise ValueError("spacing was given, but no image states its own, so none can be resampled. Use resize.")
    units = [case.unit for case in cases if case.unit]
    unit = units[0] if units else None
    return Preprocessing(
        spacing=settings.spacing or spacing,
        unit=unit,
        normalization=_plan_normalization(cases, foreground, channel_names, settings),
        colour=is_colour(cases),
        slices=axes < len(cases[0].shape),
        masked=cases[0].has_mask,
        crop=settings.crop,
        resize=settings.resize,
    )


def _plan_normalization(
    cases: Sequence[Fingerprint], foreground: Sequence[int], channel_names: Sequence[str], settings: TrainingSettings
) -> tuple[Normalization, ...]:
    channels = len(channel_names)
    are_photos = is_colour(cases) and all(case.is_eight_bit for case in cases)
    if are_photos and settings.timm_name and settings.starting_weights and settings.intensities in (None, "8-bit"):
        config = published_config(settings.timm_name)
        return tuple(EightBit(255 * mean, 255 * std) for mean, std in zip(config.mean, config.std, strict=True))
    if settings.intensities:
        return (NORMALIZATIONS[settings.intensities],) * channels
    if are_photos:
        return (_PHOTO,) * channels
    if has_colour(cases):
        return (PerImage(),) * channels
    return tuple(choose_normalization(cases, index, name, foreground, None) for index, name in enumerate(channel_names))


def _training_ranges(
    cases: Sequence[Fingerprint], channel_names: Sequence[str], preprocessing: Preprocessing
) -> TrainingRanges:
    grid = None
    if preprocessing.spacing:
        grid = grid_range(cases, len(preprocessing.spacing)).including(preprocessing.spacing)
    if has_colour(cases):
        return TrainingRanges(grid, ())
    channels = []
    for index, name in enumerate(channel_names):
        # A blank channel says nothing of the scale.
        scans = [case for case in cases if index not in case.blank_channels] or cases
        channels.append(channel_range(scans, index, channel_modalities(scans, index, name)))
    return TrainingRanges(grid, tuple(channels))


def _thinnest_radius(foreground: _Foreground) -> float:
    """The median radius of the thinnest label."""
    medians = []
    for structures in foreground:
        medians.append(float(np.median([structure.radius for structure in structures])))
    return min(medians)


def _with_tuned_sigmas(
    settings: TrainingSettings, cases: Sequence[Fingerprint], preprocessing: Preprocessing, axes: int
) -> TrainingSettings:
    """Fill in the sigmas that the user has not set from `tune`'s, in the model's units."""
    tuned = settings.tuned
    if tuned is None:
        return settings
    if preprocessing.spacing:
        voxel_size = np.array(_median_spacing(cases, axes))
    else:
        unresized = _median_shape(cases, replace(preprocessing, resize=None), axes)
        voxel_size = np.divide(preprocessing.resize or unresized, unresized)
    sigmas = position_sigmas(tuned, preprocessing, voxel_size)
    to_image = settings.crf == "intensity"
    is_carried = carries_feature_sigma(tuned, to_image=to_image, as_in_paper=is_posterior_crf_preset(settings.preset))
    if settings.crf != "spatial" and is_carried:
        sigmas["feature_sigma"] = feature_sigmas(tuned, preprocessing, to_image=to_image)
    unset = {name: value for name, value in sigmas.items() if getattr(settings, name) is None}
    return replace(settings, **unset)


def _plan_crf(
    thinnest: float, labels: int, preprocessing: Preprocessing, spacing: np.ndarray, settings: TrainingSettings
) -> CRFConfig:
    """`thinnest` is the radius of the thinnest label, in the unit of `spacing`."""
    # A kernel much wider than the thinnest structure would vote it away.
    finest = float(spacing.min())
    reach = min(max(thinnest, 2 * finest), 8 * finest)
    reference = _REFERENCES.get(settings.crf, "features")
    image_unit = _image_unit(preprocessing, settings)
    feature_unit = image_unit if reference == "image" else "probability"
    kernels = settings.kernels or build_kernels(
        reference=reference,
        appearance_weight=settings.appearance_weight,
        position_sigma=settings.position_sigma or reach,
        feature_sigma=settings.feature_sigma or _FEATURE_SIGMAS[feature_unit],
        smoothness_weight=settings.smoothness_weight,
        smoothness_sigma=settings.smoothness_sigma or reach / 4,
    )
    # The layer would only refuse a wrong number of sigmas when the warm-up is over.
    for kernel in kernels:
        option = "position_sigma"
        if kernel.reference is None and not settings.kernels:
            option = "smoothness_sigma"
        one_each(option, kernel.position_sigma, len(spacing), "axis")
        if kernel.reference == "image":
            one_each("feature_sigma", kernel.feature_sigma, len(preprocessing.normalization), "channel")
        elif kernel.reference:
            one_each("feature_sigma", kernel.feature_sigma, labels, "label")
    position_unit = "voxels"
    if preprocessing.spacing is not None:
        position_unit = preprocessing.unit or "header units"
    return CRFConfig(
        full_posterior=False,
        kernels=tuple(kernels),
        iterations=settings.iterations,
        compatibility=settings.compatibility,
        weights=settings.kernel_weights,
        learn_sigmas=settings.learn_sigmas,
        reference_gradient=settings.reference_gradient,
        position_unit=position_unit,
        image_unit=image_unit,
    )


def _image_unit(preprocessing: Preprocessing, settings: TrainingSettings) -> ImageUnit:
    if all(isinstance(kind, EightBit) for kind in preprocessing.normalization):
        return "grey levels"
    # A data set that asks for no normalisation has had its own.
    if settings.intensities == "raw":
        return "raw intensity"
    return "normalised intensity"
