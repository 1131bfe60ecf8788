"""One case, ready to be refined with any settings."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Literal

import numpy as np
import torch

from densefield.crf.kernel import Kernel, build_kernels, one_each
from densefield.crf.postprocessing import PostprocessingCRF
from densefield.engine.threads import avoid_lost_threads
from densefield.filtering.backends import Backend
from densefield.filtering.gaussian import GaussianFilter
from densefield.images.guards import require_memory
from densefield.images.image import RGB
from densefield.images.lazy import Window
from densefield.images.memory import memory_limit
from densefield.options.crf import Reference
from densefield.preprocessing.intensities import PerImage
from densefield.preprocessing.resampling import most_likely
from densefield.refinement.defaults import Defaults, WholeImage, choose_defaults, typical_voxel
from densefield.refinement.options import RefineSettings
from densefield.refinement.unary import Unary, check_real

MOST_CHANNELS = 64
# While a lattice is built and used, its keys and sums take about as much again as its tables.
_LATTICE_COPIES = 2


class Refiner:
    """`image` is (channels, *S). `spacing` is one size for each axis, in millimetres if `in_millimetres`.

    A tile of a larger image is given its `origin` there, and that image's `statistics`: each channel's mean and
    deviation.

    Attributes:
        image: With each channel standardised.
        scales: The standard deviation of each channel, in the image's own values.
    """

    def __init__(
        self,
        unary: Unary,
        image: np.ndarray | None,
        spacing: Sequence[float] | float | None,
        *,
        in_millimetres: bool,
        device: torch.device,
        backend: Backend | None = None,
        origin: Sequence[int] = (),
        statistics: Sequence[Sequence[float]] = (),
    ) -> None:
        avoid_lost_threads()
        self.unary, self.shape = unary, unary.logits.shape[1:]
        self.spacing = np.array(one_each("spacing", 1.0 if spacing is None else spacing, len(self.shape), "axis"))
        self.in_millimetres = in_millimetres and spacing is not None
        self.image: np.ndarray | None = None
        self.scales: np.ndarray = np.empty(0)
        if image is not None:
            self.image, self.scales = _standardised(image, statistics)
        self._device, self._backend, self._origin = device, backend, origin
        self._tried: dict[RefineSettings, np.ndarray] = {}

    @property
    def bytes_a_voxel(self) -> int:
        """Of one refinement, apart from its lattice."""
        return _bytes_a_voxel(len(self.unary.logits), len(self.scales))

    def part(self, window: tuple[slice, ...]) -> "Refiner":
        """A part of the case, which keeps the whole one's intensity scale."""
        unary = replace(self.unary, logits=self.unary.logits[:, *window].copy())
        part = Refiner(unary, None, self.spacing.tolist(), in_millimetres=self.in_millimetres, device=self._device)
        part.image, part.scales = None if self.image is None else self.image[:, *window].copy(), self.scales
        return part

    def turn_to_colour(self) -> None:
        """Among colour photos, a grey one is a colour photo too. Call it before any refinement."""
        assert self.image is not None
        self.image, self.scales = self.image.repeat(len(RGB), axis=0), self.scales.repeat(len(RGB))

    def suit_colour_settings(self, settings: RefineSettings) -> None:
        """For a grey photo, under settings that may have been tuned on colour ones."""
        if len(settings.feature_sigma or ()) == len(RGB):
            self.turn_to_colour()

    def checksum(self) -> int:
        arrays = (self.unary.logits, self.spacing, np.empty(0) if self.image is None else self.image)
        return reduce(lambda total, array: zlib.crc32(array.data, total), arrays, 0)

    def reference(self, settings: RefineSettings) -> Literal["image", "posterior", "none"]:
        reference = settings.reference
        if reference == "auto":
            reference = "posterior" if self.image is None and not settings.feature_unit else "image"
        if reference == "image" and self.image is None:
            raise ValueError(
                "These settings compare the image's intensities, but there is no image. Give it, or set reference to "
                "posterior, to compare the probabilities with a width of their own."
            )
        return reference

    def complete(self, settings: RefineSettings, whole: WholeImage | None = None) -> RefineSettings:
        """The settings with nothing left to choose for the kernels that act. The case may be a sample of a `whole`."""
        reference = self.reference(settings)
        if settings.position_unit == "mm" and not self.in_millimetres:
            raise ValueError("The settings' sigmas are in mm, but the voxels have no size in mm. Give the spacing.")
        needed = [settings.smoothness_weight, settings.smoothness_weight and settings.smoothness_sigma]
        if reference != "none" and settings.appearance_weight != 0:
            needed += [settings.appearance_weight, settings.position_sigma, settings.feature_sigma]
        if None in needed:
            on_image = reference == "image"
            given = replace(settings, reference=reference)

            def tried(defaults: Defaults) -> np.ndarray:
                # The last trial is kept, as it is usually the one chosen.
                candidate, self._tried = self._with_defaults(given, defaults), {}
                return self._tried.setdefault(candidate, self.logits(candidate))

            chosen = choose_defaults(self.unary.logits, len(self.scales) * on_image, tried, whole)
            return self._with_defaults(given, chosen)
        return replace(settings, reference=reference)

    def kernels(self, settings: RefineSettings) -> list[Kernel]:
        """From complete settings, those that have any weight, or none if the CRF is off or has nothing to decide.

        Sigmas are in voxels and standard deviations.
        """
        voxel = np.ones(len(self.shape)) if settings.position_unit == "voxels" else self.spacing
        # The sigmas of a kernel that does not act may be unset, and are not looked at.
        reference: Reference | None = None
        position_sigma = feature_sigma = smoothness_sigma = [1.0]
        if settings.appearance_weight and settings.reference != "none":
            assert settings.reference != "auto"
            reference = settings.reference
            feature_sigma = self._feature_sigma(settings)
            position_sigma = _in_voxels("position_sigma", settings.position_sigma, voxel)
        if settings.smoothness_weight:
            smoothness_sigma = _in_voxels("smoothness_sigma", settings.smoothness_sigma, voxel)
        if not settings.use_crf or settings.iterations == 0 or len(self.unary.logits) == 1:
            return []
        kernels = build_kernels(
            reference=reference,
            appearance_weight=settings.appearance_weight or 0.0,
            position_sigma=position_sigma,
            feature_sigma=feature_sigma,
            smoothness_weight=settings.smoothness_weight or 0.0,
            smoothness_sigma=smoothness_sigma,
        )
        return [kernel for kernel in kernels if kernel.weight]

    def _feature_sigma(self, settings: RefineSettings) -> list[float]:
        """In probability or, on the image, in standard deviations of each channel."""
        assert settings.feature_sigma is not None
        if settings.reference != "image":
            return list(settings.feature_sigma)
        widths = one_each("feature_sigma", settings.feature_sigma, len(self.scales), "channel of the image")
        if settings.feature_unit == "sd":
            return list(widths)
        return np.divide(widths, self.scales).tolist()

    def logits(self, settings: RefineSettings, filters: dict[Kernel, GaussianFilter] | None = None) -> np.ndarray:
        """The refined logits, (C, *S), for complete settings. `filters` keeps the lattice for the next call."""
        if settings in self._tried:
            return self._tried.pop(settings)
        kernels, filters = self.kernels(settings), {} if filters is None else filters
        if not kernels:
            return self.unary.logits
        used = []
        for kernel in kernels:
            weightless = replace(kernel, weight=1.0)
            if kernel.reference and weightless not in filters:
                filters.clear()
                self._check_memory(kernel)
                filters[weightless] = self._crf.filter(kernel, settings.normalize)
            used.append(filters.get(weightless) or self._crf.filter(kernel, settings.normalize))
        weights = [float(np.mean(kernel.weight)) for kernel in kernels]
        return self._crf.solve(used, weights, settings.iterations).cpu().numpy()

    def outcome(
        self, settings: RefineSettings, kept: Window = (), *, probabilities: bool
    ) -> tuple[np.ndarray, np.ndarray | None, int]:
        """Of the part `kept`: the classes, their probabilities if wanted, and how many voxels the CRF has changed."""
        logits = self.logits(settings)[:, *kept]
        classes = most_likely(logits)
        changed = int(np.count_nonzero(classes != most_likely(self.unary.logits[:, *kept])))
        return classes, torch.from_numpy(logits).softmax(0).numpy() if probabilities else None, changed

    def measured_bytes(self, kernels: Sequence[Kernel]) -> int:
        """For each voxel of one refinement, by the lattice of a small part."""
        lattices = sum(self._crf.lattice_bytes(kernel) for kernel in kernels if kernel.reference)
        return self.bytes_a_voxel + round(_LATTICE_COPIES * lattices)

    def worst_bytes(self, reference: str) -> int:
        """Of one refinement, if no two voxels shared a vertex of the lattice."""
        corners = len(self.shape) + self._features(reference) + 1
        return math.prod(self.shape) * (self.bytes_a_voxel + _LATTICE_COPIES * 8 * corners * (corners + 1))

    @cached_property
    def _crf(self) -> PostprocessingCRF:
        image = None if self.image is None else torch.from_numpy(self.image).to(self._device)
        return PostprocessingCRF(
            torch.from_numpy(self.unary.logits).to(self._device), image, self._backend, self._origin
        )

    def _with_defaults(self, settings: RefineSettings, defaults: Defaults) -> RefineSettings:
        voxel = np.array([typical_voxel(self.shape, self.spacing)])
        if settings.position_unit == "voxels":
            voxel = voxel / self.spacing
        chosen: dict = {
            "appearance_weight": defaults.appearance_weight,
            "smoothness_weight": defaults.smoothness_weight,
            "position_sigma": tuple((defaults.position_sigma * voxel).tolist()),
            "smoothness_sigma": tuple((defaults.smoothness_sigma * voxel).tolist()),
        }
        if settings.feature_sigma is None:
            settings = replace(
                settings,
                feature_sigma=(defaults.feature_sigma,),
                feature_unit="sd" if settings.reference == "image" else None,
            )
        return replace(settings, **{name: value for name, value in chosen.items() if getattr(settings, name) is None})

    def _features(self, reference: str | None) -> int:
        return {"image": len(self.scales), "posterior": len(self.unary.logits)}.get(str(reference), 0)

    def _check_memory(self, kernel: Kernel) -> None:
        features = self._features(kernel.reference)
        if self.worst_bytes(str(kernel.reference)) > memory_limit():
            require_memory(
                [self.shape],
                self.measured_bytes([kernel]),
                f"Comparing {features} channel(s) of the {kernel.reference} over {math.prod(self.shape):,} voxels",
                "Use wider sigmas, fewer channels or a smaller image, or set reference to none.",
            )


def usual_bytes(shape: tuple[int, ...], classes: int, channels: int) -> int:
    """Of one refinement, before any voxel is read: as if the lattice had few vertices."""
    corners = len(shape) + (channels or classes) + 1
    return math.prod(shape) * (_bytes_a_voxel(classes, channels) + _LATTICE_COPIES * 8 * corners)


def check_channel_count(channels: int) -> None:
    if channels > MOST_CHANNELS:
        raise ValueError(
            f"The image has {channels} channels; the limit is {MOST_CHANNELS}. Keep the telling ones, or a few "
            "principal components."
        )


def _bytes_a_voxel(classes: int, channels: int) -> int:
    return 28 * classes + 12 * channels + 16


def _in_voxels(name: str, sigmas: tuple[float, ...] | None, voxel: np.ndarray) -> list[float]:
    assert sigmas is not None
    return (np.array(one_each(name, sigmas, len(voxel), "axis")) / voxel).tolist()


def _standardised(image: np.ndarray, statistics: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Each channel as `train` scales it for each image, and what it was divided by."""
    check_real("The image", image)
    check_channel_count(len(image))
    standardised, scales = np.empty(image.shape, np.float32), np.empty(len(image))
    for index, channel in enumerate(image):
        # Wide types keep their precision until the mean is gone.
        values = channel.astype(np.result_type(channel, np.float32), copy=False)
        mean, scales[index] = statistics[index] if statistics else PerImage.statistics(values)
        standardised[index] = (values - mean) / float(scales[index])
    return standardised, scales
