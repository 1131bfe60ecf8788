"""pydensecrf's models, with its names for every argument. A step is Q = softmax(−U − Σ μ·K(Q))."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from densefield.engine.mean_field import ArrayFilter
from densefield.engine.threads import avoid_lost_threads
from densefield.pydensecrf import eigen
from densefield.pydensecrf.arguments import (
    as_batch_of_one,
    as_constant,
    as_count,
    as_float32,
    as_real,
    as_sigmas,
    check_finite,
)
from densefield.pydensecrf.solvers import infer
from densefield.pydensecrf.terms import (
    ConstUnary,
    KernelType,
    LogisticUnary,
    NormalizationType,
    Unary,
    build_filter,
    build_image_filter,
    build_position_filter,
    mixing_matrix,
)

__all__ = [
    "CONST_KERNEL",
    "DIAG_KERNEL",
    "FULL_KERNEL",
    "NORMALIZE_AFTER",
    "NORMALIZE_BEFORE",
    "NORMALIZE_SYMMETRIC",
    "NO_NORMALIZATION",
    "ConstUnary",
    "DenseCRF",
    "DenseCRF2D",
    "KernelType",
    "LogisticUnary",
    "NormalizationType",
    "Unary",
    "eigen",
]

CONST_KERNEL, DIAG_KERNEL, FULL_KERNEL = KernelType
NO_NORMALIZATION, NORMALIZE_BEFORE, NORMALIZE_AFTER, NORMALIZE_SYMMETRIC = NormalizationType

_LEAST_PROBABILITY = 1e-20
_RESIZE_HINT = "Resize it, or make a CRF of its size."


class DenseCRF:
    """A fully connected CRF on `nvar` points. Every Q is a (labels, points) float32 array, in C order.

    Wherever an array has an axis of points, it may have the image's axes instead. For a (z, y, x) volume and its
    (labels, z, y, x) probabilities, with sigmas in voxels and in the volume's units:

        crf = DenseCRF(volume.size, len(probabilities))
        crf.setUnaryEnergy(utils.unary_from_softmax(probabilities))
        crf.addPairwiseEnergy(utils.create_pairwise_bilateral((2, 5, 5), 0.1, volume), compat=3)
        labels = crf.inference(5).argmax(0).reshape(volume.shape)
    """

    def __init__(self, nvar: int, nlabels: int) -> None:
        self._points = as_count("nvar", nvar)
        self._labels = as_count("nlabels", nlabels)
        self._unary: np.ndarray | None = None
        self._filters: list[ArrayFilter] = []
        self._matrices: list[np.ndarray] = []

    def setUnary(self, u: Unary) -> None:
        """Take the energy of a `ConstUnary` or a `LogisticUnary`."""
        if not isinstance(u, Unary):
            raise TypeError(f"u is a {type(u).__name__}, not a Unary: give an array to setUnaryEnergy.")
        self._check_shape("The unary energy", u.logits.shape, self._labels)
        u.check()
        self._unary = u.logits.reshape(1, self._labels, self._points)

    def setUnaryEnergy(self, u: ArrayLike, f: ArrayLike | None = None) -> None:
        """`u` is −log p, (labels, points). With features `f`, the energy is `u @ f`."""
        if f is None:
            self.setUnary(ConstUnary(u))
        else:
            self.setUnary(LogisticUnary(u, f))

    def addPairwiseEnergy(
        self,
        features: ArrayLike,
        compat: ArrayLike,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """A Gaussian kernel over (D, points) features that are already divided by their sigmas.

        A number w as `compat` gives μ = −w·I, which rewards equal labels. A vector v gives +diag(v), the opposite sign.
        A (labels, labels) matrix is made symmetric, and is a cost. `kernel` has no effect on inference.
        """
        array = as_float32("features", features)
        self._check_shape("features", array.shape, None)
        check_finite("features", array)
        self._add_term(partial(build_filter, array), compat, kernel, normalization)

    def inference(self, niter: int) -> np.ndarray:
        """Q after `niter` steps from softmax(−U)."""
        return self._iterate(None, as_count("niter", niter, least=0))

    def startInference(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first Q, which is zero without a unary as in pydensecrf, and two arrays for `stepInference` to ignore."""
        if self._unary is None:
            return np.zeros((self._labels, self._points), np.float32), eigen.MatrixXf(), eigen.MatrixXf()
        return self.inference(0), eigen.MatrixXf(), eigen.MatrixXf()

    def stepInference(self, Q: np.ndarray, tmp1: object = None, tmp2: object = None) -> None:
        """One step, in place. `Q` need not sum to one."""
        if not isinstance(Q, np.ndarray) or Q.dtype.kind != "f" or not Q.flags.writeable:
            raise ValueError(
                "Q is changed in place, so it must be a writable array of floats, as startInference gives."
            )
        Q[...] = self._iterate(self._as_posterior(Q), 1).reshape(Q.shape)

    def klDivergence(self, Q: ArrayLike) -> float:
        """Σ Q·(log Q + U + Σ μ·K(Q)). As in pydensecrf, it lacks log Z and counts each pair twice."""
        avoid_lost_threads()
        posterior = self._as_posterior(Q)
        energy = np.log(np.maximum(posterior, _LEAST_PROBABILITY)).astype(np.float64)
        energy -= self._logits()
        with np.errstate(all="ignore"):
            for matrix, blur in zip(self._matrices, self._filters, strict=True):
                energy -= matrix.astype(np.float64) @ blur(posterior).astype(np.float64)
            # A label that is ruled out costs nothing while it has no probability.
            energy[posterior == 0] = 0
            energy *= posterior
            return float(energy.sum())

    def _add_term(
        self, build: Callable[[NormalizationType], ArrayFilter], compat: ArrayLike, kernel: int, normalization: int
    ) -> None:
        as_constant("kernel", kernel, KernelType)
        matrix = mixing_matrix(compat, self._labels)
        kind = as_constant("normalization", normalization, NormalizationType)
        avoid_lost_threads()
        self._filters.append(build(kind))
        self._matrices.append(matrix)

    def _logits(self) -> np.ndarray:
        if self._unary is None:
            return np.zeros((1, self._labels, self._points), np.float32)
        return self._unary

    def _as_posterior(self, Q: ArrayLike) -> np.ndarray:
        array = as_float32("Q", Q)
        self._check_shape("Q", array.shape, self._labels)
        check_finite("Q", array)
        return as_batch_of_one(array)

    def _iterate(self, start: np.ndarray | None, steps: int) -> np.ndarray:
        avoid_lost_threads()
        with np.errstate(over="ignore", invalid="ignore"):  # an overflow is refused below
            result = infer(self._logits(), self._filters, self._matrices, steps, start)
        if not np.isfinite(result[0]).all():  # a softmax spreads NaN to every label
            raise ValueError("The energies overflowed float32: use a smaller compat, or a normalised kernel.")
        return result

    def _check_shape(self, name: str, shape: tuple[int, ...], rows: int | None) -> None:
        """Require (rows, points), with any number of rows for None."""

        def fits(candidate: tuple[int, ...]) -> bool:
            return len(candidate) > 1 and rows in (None, candidate[0]) and math.prod(candidate[1:]) == self._points

        if fits(shape):
            return
        hint = ""
        if fits(shape[::-1]):
            hint = " Its last axis should come first: use np.moveaxis(array, -1, 0)."
        raise ValueError(f"{name} has shape {shape}; expected ({rows or 'D'}, {self._points}), points last.{hint}")


class DenseCRF2D(DenseCRF):
    """A CRF on an image `w` wide and `h` high, which as an array has shape (h, w).

    For a (60, 80, 3) image and its (labels, 60, 80) probabilities:

        crf = DenseCRF2D(80, 60, len(probabilities))
        crf.setUnaryEnergy(utils.unary_from_softmax(probabilities))
        crf.addPairwiseGaussian(sxy=3, compat=3)
        crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=image, compat=10)
        labels = crf.inference(5).argmax(0).reshape(60, 80)

    A swapped width and height are refused where an array has the image's axes. A flat one cannot show them.
    """

    def __init__(self, w: int, h: int, nlabels: int) -> None:
        self._grid = as_count("h", h), as_count("w", w)
        super().__init__(math.prod(self._grid), nlabels)

    def addPairwiseGaussian(
        self, sxy: ArrayLike, compat: ArrayLike, kernel: int = DIAG_KERNEL, normalization: int = NORMALIZE_SYMMETRIC
    ) -> None:
        """A kernel over position. `sxy` is in pixels: one sigma, or (x, y). `compat` is as in `addPairwiseEnergy`."""
        sigmas = as_sigmas("sxy", sxy, 2, forgive="too many")
        self._add_term(partial(build_position_filter, self._grid, sigmas), compat, kernel, normalization)

    def addPairwiseBilateral(
        self,
        sxy: ArrayLike,
        srgb: ArrayLike,
        rgbim: ArrayLike,
        compat: ArrayLike,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """A kernel over position, as in `addPairwiseGaussian`, and an (h, w) or (h, w, channels) image.

        `srgb` is in the image's own units: one sigma, or one for each channel. Each channel is one feature, so a grey
        image is not counted three times.
        """
        image = as_real("rgbim", rgbim)
        if image.ndim not in (2, 3) or image.shape[:2] != self._grid:
            self._refuse_image(image.shape)
        check_finite("rgbim", image)
        channels = np.atleast_3d(image).transpose(2, 0, 1)
        position_sigmas = as_sigmas("sxy", sxy, 2, forgive="too many")
        channel_sigmas = as_sigmas("srgb", srgb, len(channels), forgive="too many")
        sigmas = np.concatenate([position_sigmas, channel_sigmas])
        self._add_term(partial(build_image_filter, self._grid, list(channels), sigmas), compat, kernel, normalization)

    def _check_shape(self, name: str, shape: tuple[int, ...], rows: int | None) -> None:
        super()._check_shape(name, shape, rows)
        grid = tuple(length for length in shape[1:] if length > 1)
        if len(grid) > 1 and grid != self._grid:
            hint = _RESIZE_HINT
            if grid == self._grid[::-1]:
                hint = self._swap_hint()
            raise ValueError(f"{name} has shape {shape}; expected {(shape[0], *self._grid)}. {hint}")

    def _refuse_image(self, shape: tuple[int, ...]) -> None:
        hint = _RESIZE_HINT
        if shape[-2:] == self._grid:
            hint = "Its channels should come last: use np.moveaxis(image, 0, -1)."
        elif self._grid[::-1] in (shape[:2], shape[-2:]):
            hint = self._swap_hint()
        height, width = self._grid
        raise ValueError(f"rgbim has shape {shape}; expected {self._grid} or ({height}, {width}, channels). {hint}")

    def _swap_hint(self) -> str:
        height, width = self._grid
        return (
            "Width and height are swapped: DenseCRF2D takes the width first, "
            f"so use DenseCRF2D({height}, {width}, {self._labels})."
        )
