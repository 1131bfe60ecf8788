"""From the cases' fingerprints to a description of the model to train."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from densefield.checking.fingerprint import Fingerprint, Structure
from densefield.checking.images import is_colour
from densefield.crf.kernel import build_kernels, one_each
from densefield.datasets.cases import Dataset
from densefield.datasets.loading import naming_case
from densefield.images.axes import checked_axes
from densefield.images.image import RGB
from densefield.images.label_codes import as_label
from densefield.model.config import CRFConfig, ImageUnit, ModelConfig
from densefield.networks.timm_encoder import published_config
from densefield.options.crf import Reference
from densefield.preprocessing.intensities import Clipped, EightBit, NonZero, Normalization, PerImage, Raw
from densefield.preprocessing.pipeline import Preprocessing
from densefield.training.presets import is_chens
from densefield.training.settings import TrainingSettings
from densefield.training.sizing import size_network
from densefield.training.tuned import carries_feature_sigma, feature_sigmas, position_sigmas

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


_REFERENCES: dict[str, Reference | None] = {"posterior": "posterior", "intensity": "image", "spatial": None}
_FEATURE_SIGMAS = {"probability": 0.3, "normalised intensity": 0.5, "grey levels": 30.0, "raw intensity": 30.0}
_IMAGE_UNITS: dict[str, ImageUnit] = {"8-bit": "grey levels", "raw": "raw intensity"}


def plan_crf(
    thinnest: float, labels: int, preprocessing: Preprocessing, spacing: np.ndarray, settings: TrainingSettings
) -> CRFConfig:
    """`thinnest` is the radius of the thinnest label, in the unit of `spacing`."""
    image_unit = _IMAGE_UNITS.get(preprocessing.normalization[0].kind, "normalised intensity")
    finest = float(spacing.min())
    reach = min(max(thinnest, 2 * finest), 8 * finest)
    reference = _REFERENCES.get(settings.crf, "features")
    feature_unit = image_unit if reference == "image" else "probability"
    kernels = build_kernels(
        reference=reference,
        appearance_weight=settings.appearance_weight,
        position_sigma=settings.position_sigma or reach,
        feature_sigma=settings.feature_sigma or _FEATURE_SIGMAS[feature_unit],
        smoothness_weight=settings.smoothness_weight,
        smoothness_sigma=settings.smoothness_sigma or reach / 4,
    )
    # The layer would only say so when the warm-up is over.
    for kernel in settings.kernels or kernels:
        name = "position_sigma" if kernel.reference or settings.kernels else "smoothness_sigma"
        one_each(name, kernel.position_sigma, len(spacing), "axis")
        if kernel.reference == "image":
            one_each("feature_sigma", kernel.feature_sigma, len(preprocessing.normalization), "channel")
        elif kernel.reference:
            one_each("feature_sigma", kernel.feature_sigma, labels, "label")
    return CRFConfig(
        kernels=settings.kernels or tuple(kernels),
        iterations=settings.iterations,
        compatibility=settings.compatibility,
        weights=settings.kernel_weights,
        learn_sigmas=settings.learn_sigmas,
        reference_gradient=settings.reference_gradient,
        position_unit="voxels" if preprocessing.spacing is None else preprocessing.unit or "header units",
        image_unit=image_unit,
    )


_CT_NAME = re.compile(r"(?<![a-z])(ct|cta|ncct|cect|hu)(?![a-z])", re.IGNORECASE)
_MRI_NAME = re.compile(r"(?<![a-z])(mr|t1|t2|flair|dwi|adc)", re.IGNORECASE)
# Air, and the lower values that scanners put outside their field of view.
_CT_MINIMUM = (-3100, -900)
_NARROWEST_CT_WINDOW = 100.0
# ImageNet's, averaged over its colours.
_PHOTO = EightBit(mean=115.0, deviation=58.0)
_CHOSEN: dict[str, Normalization] = {
    "per-image": PerImage(),
    "non-zero": NonZero(),
    "8-bit": EightBit(mean=0.0, deviation=255.0),
    "raw": Raw(),
}


def plan_normalization(
    cases: Sequence[Fingerprint],
    foreground: list[list[Structure]],
    channel_names: Sequence[str],
    colour: bool,
    settings: TrainingSettings,
) -> tuple[Normalization, ...]:
    are_photos = colour and all(case.is_eight_bit for case in cases)
    if are_photos and settings.timm_name and settings.starting_weights and settings.intensities in (None, "8-bit"):
        config = published_config(settings.timm_name)
        return tuple(EightBit(255 * mean, 255 * std) for mean, std in zip(config.mean, config.std, strict=True))
    if settings.intensities:
        return (_CHOSEN[settings.intensities],) * len(channel_names)
    if colour:
        return (_PHOTO if are_photos else PerImage(),) * len(channel_names)
    per_image = NonZero() if cases[0].has_mask else PerImage()
    return tuple(
        _ct_window(foreground, channel) if _is_ct(name, channel, cases) else per_image
        for channel, name in enumerate(channel_names)
    )


def _is_ct(name: str, channel: int, cases: Sequence[Fingerprint]) -> bool:
    if _CT_NAME.search(name):
        return True
    minimum = np.median([case.minima[channel] for case in cases])
    return not _MRI_NAME.search(name) and _CT_MINIMUM[0] <= minimum <= _CT_MINIMUM[1]


def _ct_window(foreground: list[list[Structure]], channel: int) -> Clipped:
    """A window that holds 99% of each label's intensities, however rare the label."""
    samples = [np.concatenate([structure.intensities[channel] for structure in label]) for label in foreground]
    ends = np.array([np.percentile(sample, (0.5, 99.5)) for sample in samples])
    # A structure of even intensity would otherwise get a window that hides its own edge.
    widening = max(0.0, _NARROWEST_CT_WINDOW - float(np.ptp(ends))) / 2
    low, high = float(ends.min()) - widening, float(ends.max()) + widening
    inside = np.concatenate(samples).clip(low, high)
    return Clipped(low, high, float(inside.mean()), max(float(inside.std()), (high - low) / 10))


def aligned(lines: Mapping[str, str]) -> str:
    return "\n".join(f"  {heading:<10}{line}" for heading, line in lines.items())


def plan_lines(description: ModelConfig) -> dict[str, str]:
    def by(sizes: Sequence[float] | float) -> str:
        return "×".join(f"{size:.3g}" if isinstance(size, float) else str(size) for size in np.ravel(sizes).tolist())

    preprocessing, network, crf = description.preprocessing, description.network, description.crf
    channels = zip(description.channel_names, preprocessing.normalization, strict=True)
    labels = zip(map(as_label, description.label_values), description.label_names, strict=True)
    names = {None: "smoothness", "features": f"level {network.feature_level}"}
    kernels = [
        f"{names.get(kernel.reference, kernel.reference)} over {by(kernel.position_sigma)}"
        for kernel in (crf.kernels if crf else ())
    ]
    voxel = f" of {by(preprocessing.spacing)} {preprocessing.unit or ''}" if preprocessing.spacing else ""
    filters = f" of {', '.join(map(str, network.filters))} filters" if network.filters else ""
    return {
        "channels": ", ".join(f"{name} ({normalization.kind})" for name, normalization in channels),
        "labels": ", ".join(name if name == str(value) else f"{value} {name}" for value, name in labels),
        "patch": f"{by(description.patch_size)} voxels{voxel.rstrip()}{', slice by slice' * preprocessing.slices}",
        "network": f"{network.encoder} encoder{filters}, {network.decoder} decoder",
        "CRF": f"{', '.join(kernels)} {crf.position_unit}" if crf else "none",
    }
