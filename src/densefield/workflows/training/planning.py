"""From the cases' fingerprints to a description of the model to train."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from densefield.crf import Kernel
from densefield.datasets import Dataset
from densefield.datasets.fingerprint import MAX_LABELS, Fingerprint, Structure
from densefield.datasets.preprocessing import Clipped, PerImage, Preprocessing
from densefield.saved.description import CRFSettings, Description
from densefield.workflows.training.settings import TrainingSettings
from densefield.workflows.training.sizing import size_network

_MOST_VALIDATION_CASES = 32
_CT_NAME = re.compile(r"(?<![a-z])(ct|cta|ncct|cect|hu)(?![a-z])", re.IGNORECASE)
_MRI_NAME = re.compile(r"(?<![a-z])(mr|t1|t2|flair|dwi|adc)", re.IGNORECASE)
# Air, and the lower values that scanners put outside their field of view.
_CT_MINIMUM = (-3100, -900)
_NARROWEST_CT_WINDOW = 100.0


def check_cases(cases: Sequence[Fingerprint], dataset: Dataset) -> tuple[int, ...]:
    """Refuse cases that one model cannot be trained on. Returns the label values, the background first."""
    first = cases[0]
    for case in cases:
        if (len(case.shape), len(case.minima)) != (len(first.shape), len(first.minima)):
            raise ValueError(
                f"case {case.name} is {len(case.shape)}D with {len(case.minima)} channel(s), but {first.name} is "
                f"{len(first.shape)}D with {len(first.minima)}. All cases must agree: leave out or convert one."
            )
    if len(dataset.channel_names) not in (0, len(first.minima)):
        raise ValueError(
            f"The data set names {len(dataset.channel_names)} channel(s), {', '.join(dataset.channel_names)}, "
            f"but its images have {len(first.minima)}. Correct dataset.json."
        )
    voxels: Counter[int] = Counter()
    for case in cases:
        voxels.update({value: structure.voxels for value, structure in case.structures.items()})
    values = sorted(voxels)
    if not 2 <= len(values) <= MAX_LABELS:
        raise ValueError(
            f"The label maps hold {len(values)} different value(s), starting at {values[0]}; training needs "
            f"from 2 to {MAX_LABELS}. Check that they are the right files."
        )
    named = [value for value in values if dataset.label_names.get(value, "").strip().lower() == "background"]
    background = named[0] if named else 0 if 0 in voxels else voxels.most_common(1)[0][0]
    return (background, *(value for value in values if value != background))


def choose_validation(cases: Sequence[Fingerprint], settings: TrainingSettings) -> tuple[str, ...]:
    """Draw the validation cases, never taking a label's last case from training."""
    if settings.validation_share == 0:
        return ()
    wanted = min(max(1, round(settings.validation_share * len(cases))), _MOST_VALIDATION_CASES)
    shuffled = [cases[index] for index in np.random.default_rng(settings.seed).permutation(len(cases))]
    cases_left = Counter(value for case in cases for value in case.structures)
    chosen: list[str] = []
    for case in shuffled:
        # The first must hold foreground, since Dice on empty cases alone cannot rank models.
        informative = bool(chosen) or len(case.structures) > 1
        if len(chosen) < wanted and informative and all(cases_left[value] > 1 for value in case.structures):
            chosen.append(case.name)
            cases_left.subtract(case.structures.keys())
    return tuple(sorted(chosen))


def plan(
    cases: Sequence[Fingerprint],
    label_values: tuple[int, ...],
    dataset: Dataset,
    settings: TrainingSettings,
    device: torch.device,
) -> Description:
    """`cases` are the training cases alone, so that validation says something about unseen scans."""
    axes, channels = len(cases[0].shape), len(cases[0].minima)
    for name, given in (("patch_size", settings.patch_size), ("spacing", settings.spacing)):
        if given is not None and len(given) != axes:
            raise ValueError(f"{name} is {given}, but the images are {axes}D: give {axes} numbers.")
    channel_names = dataset.channel_names or tuple(f"channel {index}" for index in range(channels))
    foreground = [[case.structures[value] for case in cases if value in case.structures] for value in label_values[1:]]
    preprocessing = Preprocessing(
        spacing=settings.spacing or tuple(np.median([case.spacing for case in cases], axis=0).tolist()),
        unit=next((case.unit for case in cases if case.unit), None),
        normalization=tuple(
            _ct_window(foreground, channel) if _is_ct(name, channel, cases) else PerImage()
            for channel, name in enumerate(channel_names)
        ),
    )
    shape = np.median(resampled_shapes(cases, preprocessing), axis=0)
    spacing = np.array(preprocessing.spacing)
    patch_size, network = size_network(shape, spacing, channels, len(label_values), settings, device)
    return Description(
        channel_names=channel_names,
        label_values=label_values,
        label_names=tuple(dataset.label_names.get(value, str(value)) for value in label_values),
        preprocessing=preprocessing,
        patch_size=patch_size,
        network=network,
        crf=None if settings.crf == "none" else _plan_crf(foreground, preprocessing, settings),
    )


def resampled_shapes(cases: Sequence[Fingerprint], preprocessing: Preprocessing) -> list[tuple[int, ...]]:
    shapes = []
    for case in cases:
        try:
            shapes.append(preprocessing.shape_for(case.shape, case.spacing))
        except ValueError as error:
            raise ValueError(f"case {case.name}: {error}") from error
    return shapes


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


def _plan_crf(
    foreground: list[list[Structure]], preprocessing: Preprocessing, settings: TrainingSettings
) -> CRFSettings:
    # A kernel much wider than the thinnest structure would vote it away.
    thinnest = min(float(np.median([structure.radius for structure in label])) for label in foreground)
    finest = min(preprocessing.spacing)
    reach = min(max(thinnest, 2 * finest), 8 * finest)
    kernels = [Kernel(weight=settings.smoothness_weight, position_sigma=settings.smoothness_sigma or reach / 4)]
    posterior = settings.crf == "posterior"
    if settings.crf != "spatial":
        appearance = Kernel(
            reference="posterior" if posterior else "image",
            weight=settings.appearance_weight,
            position_sigma=settings.position_sigma or reach,
            feature_sigma=settings.feature_sigma or (0.3 if posterior else 0.5),
        )
        kernels.insert(0, appearance)
    return CRFSettings(
        kernels=tuple(kernels),
        iterations=settings.iterations,
        position_unit=preprocessing.unit or "header units",
        feature_unit=None if len(kernels) == 1 else "probability" if posterior else "normalised intensity",
    )


def summarize_plan(description: Description) -> str:
    def by(sizes: Sequence[float]) -> str:
        return "×".join(f"{size:.3g}" if isinstance(size, float) else str(size) for size in sizes)

    preprocessing, crf = description.preprocessing, description.crf
    channels = zip(description.channel_names, preprocessing.normalization, strict=True)
    labels = zip(description.label_values, description.label_names, strict=True)
    kernels = [
        f"{kernel.reference or 'smoothness'} over {kernel.position_sigma:.3g}"
        for kernel in (crf.kernels if crf else ())
    ]
    return "\n".join([
        f"  channels  {', '.join(f'{name} ({normalization.kind})' for name, normalization in channels)}",
        f"  labels    {', '.join(name if name == str(value) else f'{value} {name}' for value, name in labels)}",
        f"  patch     {by(description.patch_size)} voxels of {by(preprocessing.spacing)} {preprocessing.unit or ''}",
        f"  U-Net     {', '.join(map(str, description.network.filters))} filters",
        f"  CRF       {', '.join(kernels) + ' ' + crf.position_unit if crf else 'none'}",
    ])  # fmt: skip
