"""Run the CRF on one window of a case that is held in memory, with any settings."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from densefield.crf.fixed_logits import FixedLogitsCRF
from densefield.crf.kernel import Kernel, Numbers, WideKernel, build_kernels, one_each
from densefield.engine.normalization import NormalizedFilter
from densefield.engine.softmax import softmax
from densefield.engine.threads import avoid_lost_threads
from densefield.images.guards import require_memory
from densefield.images.image import RGB
from densefield.images.lazy import Window
from densefield.images.memory import memory_limit
from densefield.images.orientation import THICK_SLICE_RATIO
from densefield.options.crf import Backend, Normalization, Reference
from densefield.preprocessing.resampling import most_likely
from densefield.refinement.defaults import Defaults, WholeImage, choose_defaults, typical_voxel
from densefield.refinement.options import USUAL_ITERATIONS, RefineSettings
from densefield.refinement.unary import UnaryLogits

# While a lattice is built and used, its keys and sums take about as much again as its tables.
_LATTICE_COPIES = 2

FilterCache = dict[Kernel, NormalizedFilter]
"""Keeps the latest lattice, for refinements that differ only in their weights or iterations."""


class RefinedWindow(NamedTuple):
    classes: np.ndarray  # (*S)
    probabilities: np.ndarray | None  # (C, *S), if they were asked for
    changed: int  # how many voxels the CRF gave another class


class Refiner:
    """A prediction and its image, ready to be refined. `RefinementPlan.refiner` makes one.

    Args:
        image: (channels, *S) of float32, with each channel standardised.
        scales: The standard deviation of each channel, in the image's own values.
        spacing: A voxel's size, in millimetres if `in_millimetres`.
        origin: Where a tile starts in its image.
        stride: That by which the prediction was upsampled to its image.
    """

    def __init__(
        self,
        unary: UnaryLogits,
        image: np.ndarray | None,
        scales: np.ndarray,
        spacing: Numbers | None,
        *,
        in_millimetres: bool,
        device: str,
        backend: Backend | None = None,
        origin: Sequence[int] = (),
        stride: float = 1.0,
    ) -> None:
        avoid_lost_threads()
        if spacing is None:
            spacing = 1.0
            in_millimetres = False
        self.unary = unary
        self.image = image
        self.scales = scales
        self.shape = unary.logits.shape[1:]
        self.spacing = np.array(one_each("spacing", spacing, len(self.shape), "axis"))
        self.in_millimetres = in_millimetres
        self.stride = stride
        self._device = device
        self._backend = backend
        self._origin = origin
        self._last_trial: dict[RefineSettings, np.ndarray] = {}

    def part(self, window: Window) -> "Refiner":
        """A part of the case, which keeps the whole one's intensity scale."""
        unary = replace(self.unary, logits=self.unary.logits[:, *window].copy())
        image = None
        if self.image is not None:
            image = self.image[:, *window].copy()
        return self._of(unary, image)

    def turn_to_colour(self) -> None:
        """Treat a grey photo as a colour photo, as it is among others. Call it before any refinement."""
        assert self.image is not None
        if len(self.image) == 1:
            self.image = self.image.repeat(len(RGB), axis=0)
            self.scales = self.scales.repeat(len(RGB))

    def suit_colour_settings(self, settings: RefineSettings) -> None:
        """Turn a grey photo to colour if the settings were tuned on colour ones."""
        if len(settings.feature_sigma or ()) == len(RGB):
            self.turn_to_colour()

    def checksum(self) -> int:
        checksum = zlib.crc32(self.unary.logits.data)
        checksum = zlib.crc32(self.spacing.data, checksum)
        if self.image is not None:
            checksum = zlib.crc32(self.image.data, checksum)
        return checksum

    def reference(self, settings: RefineSettings) -> Literal["image", "posterior", "none"]:
        """What the appearance kernel compares, with "auto" resolved."""
        if settings.reference == "posterior" or settings.reference == "none":
            return settings.reference
        if self.image is not None:
            return "image"
        if settings.reference == "auto" and not settings.feature_unit:
            return "posterior"
        raise ValueError(
            "These settings compare the image's intensities, but there is no image. Give it, or set reference to "
            "posterior, to compare the probabilities with a width of their own."
        )

    def complete(self, settings: RefineSettings, whole: WholeImage | None = None) -> RefineSettings:
        """Fill in defaults for all that is unset in the kernels that act. The case may be a sample of a `whole`."""
        settings = replace(settings, reference=self.reference(settings))
        if settings.position_unit == "mm" and not self.in_millimetres:
            raise ValueError("The settings' sigmas are in mm, but the voxels have no size in mm. Give the spacing.")
        if is_complete(settings):
            return with_iterations(settings)

        def try_out(defaults: Defaults) -> np.ndarray:
            candidate = self._with_defaults(settings, defaults)
            self._last_trial.clear()
            logits = self.logits(candidate)
            self._last_trial[candidate] = logits  # it is usually the one that is chosen
            return logits

        image_channels = len(self.scales) if settings.reference == "image" else 0
        is_long = np.greater(self.shape, 1)
        is_fine = is_long & (self.spacing <= THICK_SLICE_RATIO * self.spacing.min(where=is_long, initial=np.inf))
        fine_axes = np.flatnonzero(is_fine).tolist() or [0]
        defaults = choose_defaults(self.unary.logits, image_channels, try_out, whole, fine_axes, self.stride)
        return self._with_defaults(settings, defaults)

    def kernels(self, settings: RefineSettings) -> list[Kernel]:
        """The kernels of complete settings that have any weight, with sigmas in voxels and standard deviations.

        There are none if the CRF is off or has nothing to decide.
        """
        voxel = self.spacing
        if settings.position_unit == "voxels":
            voxel = np.ones(len(self.shape))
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
        if reference is not None and settings.balance and settings.appearance_weight:
            weight = -settings.balance * settings.appearance_weight
            kernels.append(WideKernel(weight=weight, position_sigma=position_sigma))
        return [kernel for kernel in kernels if kernel.weight]

    def logits(self, settings: RefineSettings, cache: FilterCache | None = None) -> np.ndarray:
        """The refined logits, (C, *S), for complete settings."""
        if settings in self._last_trial:
            return self._last_trial.pop(settings)
        kernels = self.kernels(settings)
        if not kernels:
            return self.unary.logits
        if cache is None:
            cache = {}
        filters = [self._filter(kernel, settings.normalize, cache) for kernel in kernels]
        weights = [float(np.mean(kernel.weight)) for kernel in kernels]
        return self._crf.solve(filters, weights, settings.iterations or USUAL_ITERATIONS)

    def mask_logits(self, odds: np.ndarray, settings: Sequence[RefineSettings]) -> np.ndarray:
        """Refine the (M, *S) log-odds of masks on this image, whose complete settings differ only in their weights."""
        kernels = [self.kernels(own) for own in settings]
        if not kernels[0]:
            return odds
        filters = [self._filter(kernel, settings[0].normalize, {}) for kernel in kernels[0]]
        weights = np.array([[kernel.weight for kernel in own] for own in kernels])
        return self._crf.solve_masks(odds, filters, weights, settings[0].iterations or USUAL_ITERATIONS)

    def with_unary(self, unary: UnaryLogits) -> "Refiner":
        """The refiner of another prediction for this image."""
        return self._of(unary, self.image)

    def _of(self, unary: UnaryLogits, image: np.ndarray | None) -> "Refiner":
        return Refiner(
            unary,
            image,
            self.scales,
            self.spacing.tolist(),
            in_millimetres=self.in_millimetres,
            device=self._device,
            backend=self._backend,
            stride=self.stride,
        )

    def refine(self, settings: RefineSettings, core: Window = (), *, probabilities: bool) -> RefinedWindow:
        """Run the CRF with complete settings. The result is that of the `core` alone, for a tile that has a halo."""
        logits = self.logits(settings)[:, *core]
        classes = most_likely(logits)
        changed = int(np.count_nonzero(classes != most_likely(self.unary.logits[:, *core])))
        if not probabilities:
            return RefinedWindow(classes, None, changed)
        return RefinedWindow(classes, softmax(logits), changed)

    @property
    def bytes_a_voxel(self) -> int:
        """The memory that one refinement takes for each voxel, apart from its lattice."""
        return _bytes_a_voxel(len(self.unary.logits), len(self.scales))

    def measured_bytes(self, kernels: Sequence[Kernel]) -> int:
        """The memory that one refinement takes for each voxel, judged by the lattice of a small part."""
        lattice_bytes = sum(self._crf.lattice_bytes(kernel) for kernel in kernels if kernel.reference)
        return self.bytes_a_voxel + round(_LATTICE_COPIES * lattice_bytes)

    def worst_bytes(self, reference: str) -> int:
        """The memory that one refinement would take if no two voxels shared a vertex of the lattice."""
        corners = len(self.shape) + self._feature_count(reference) + 1
        return math.prod(self.shape) * (self.bytes_a_voxel + _LATTICE_COPIES * 8 * corners * (corners + 1))

    @cached_property
    def _crf(self) -> FixedLogitsCRF:
        if self._device == "cpu" and self._backend in (None, "numba"):
            return FixedLogitsCRF(self.unary.logits, self.image, self._origin)
        from densefield.crf.fixed_logits_torch import TorchFixedLogitsCRF  # only now, as it loads torch

        return TorchFixedLogitsCRF(self.unary.logits, self.image, self._origin, self._device, self._backend)

    def _filter(self, kernel: Kernel, normalize: Normalization, cache: FilterCache) -> NormalizedFilter:
        if kernel.reference is None:  # which needs no lattice
            return self._crf.filter(kernel, normalize)
        key = replace(kernel, weight=1.0)
        if key not in cache:
            cache.clear()
            self._check_memory(kernel, kernel.reference)
            cache[key] = self._crf.filter(kernel, normalize)
        return cache[key]

    def _check_memory(self, kernel: Kernel, reference: Reference) -> None:
        if self.worst_bytes(reference) <= memory_limit():
            return
        features = self._feature_count(reference)
        require_memory(
            [self.shape],
            self.measured_bytes([kernel]),
            f"Comparing {features} channel(s) of the {reference} over {math.prod(self.shape):,} voxels",
            "Use wider sigmas, fewer channels or a smaller image, or set reference to none.",
        )

    def _feature_count(self, reference: str) -> int:
        if reference == "image":
            return len(self.scales)
        if reference == "posterior":
            return len(self.unary.logits)
        return 0

    def _feature_sigma(self, settings: RefineSettings) -> list[float]:
        """θβ in probability or, on the image, in standard deviations of each channel."""
        assert settings.feature_sigma is not None
        if settings.reference != "image":
            return list(settings.feature_sigma)
        sigmas = one_each("feature_sigma", settings.feature_sigma, len(self.scales), "channel of the image")
        if settings.feature_unit == "sd":
            return list(sigmas)
        return np.divide(sigmas, self.scales).tolist()

    def _with_defaults(self, settings: RefineSettings, defaults: Defaults) -> RefineSettings:
        """The settings, with the defaults in their units wherever they are unset."""
        voxel = np.array([typical_voxel(self.shape, self.spacing)])
        if settings.position_unit == "voxels":
            voxel = voxel / self.spacing
        values = {
            "iterations": defaults.iterations,
            "appearance_weight": defaults.appearance_weight,
            "smoothness_weight": defaults.smoothness_weight,
            "position_sigma": tuple((defaults.position_sigma * voxel).tolist()),
            "smoothness_sigma": tuple((defaults.smoothness_sigma * voxel).tolist()),
        }
        changes: dict[str, Any] = {name: value for name, value in values.items() if getattr(settings, name) is None}
        # A weight of the user's means what it does in any other CRF.
        if settings.appearance_weight is None and settings.balance is None:
            changes["balance"] = defaults.balance
        if settings.feature_sigma is None:
            changes["feature_sigma"] = (defaults.feature_sigma,)
            changes["feature_unit"] = "sd" if settings.reference == "image" else None
        return replace(settings, **changes)


def standardise(image: np.ndarray, statistics: Sequence[Sequence[float]]) -> np.ndarray:
    """The image as float32, with each channel scaled by its mean and deviation in `statistics`."""
    standardised = np.empty(image.shape, np.float32)
    for index, (mean, deviation) in enumerate(statistics):
        # Wide types keep their precision until the mean is gone.
        values = image[index].astype(np.result_type(image, np.float32), copy=False)
        standardised[index] = (values - mean) / deviation
    return standardised


def usual_bytes(shape: tuple[int, ...], classes: int, channels: int) -> int:
    """The memory of one refinement, estimated before any voxel is read: as if the lattice had few vertices."""
    corners = len(shape) + (channels or classes) + 1
    return math.prod(shape) * (_bytes_a_voxel(classes, channels) + _LATTICE_COPIES * 8 * corners)


def _bytes_a_voxel(classes: int, channels: int) -> int:
    return 28 * classes + 12 * channels + 16


def with_iterations(settings: RefineSettings) -> RefineSettings:
    if settings.iterations is None:
        return replace(settings, iterations=USUAL_ITERATIONS)
    return settings


def is_complete(settings: RefineSettings) -> bool:
    """Whether every kernel has its weight and, unless that is zero, its sigmas."""
    needed: list[object] = []
    if settings.smoothness_weight != 0:
        needed += [settings.smoothness_weight, settings.smoothness_sigma]
    if settings.reference != "none" and settings.appearance_weight != 0:
        needed += [settings.appearance_weight, settings.position_sigma, settings.feature_sigma]
    return None not in needed


def _in_voxels(name: str, sigmas: tuple[float, ...] | None, voxel: np.ndarray) -> list[float]:
    assert sigmas is not None
    return np.divide(one_each(name, sigmas, len(voxel), "axis"), voxel).tolist()
