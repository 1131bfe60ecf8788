"""`DenseCRF`, the layer that goes after a network's logits."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from densefield.crf.features import scale_posterior, scale_reference, stack_features
from densefield.crf.kernel import Kernel, Numbers, Reference, as_numbers, one_each
from densefield.crf.mean_field import mean_field, update
from densefield.crf.sigmas import current_sigmas, sigma_names, zero_log_factors
from densefield.filtering import Backend, GaussianFilter, Normalization, choose_backend
from densefield.filtering.backends import check_backend
from densefield.filtering.checks import check_choice, check_field, restore_dtype, working_dtype
from densefield.filtering.gaussian import check_normalization
from densefield.filtering.sigma_gradient import SigmaLearningFilter

Compatibility = Literal["learned", "potts"]
Weights = Literal["diagonal", "full"]


class DenseCRF(nn.Module):
    """A fully connected CRF from logits to logits. From z = u it repeats

        Q = softmax(z)
        z = u + compatibility · Σₖ weights[k] · Kₖ(Q)

    where Kₖ is a normalised Gaussian filter.

    Args:
        num_classes: The logits' channels. 1 is a sigmoid network's single channel.
        reference: What the appearance kernel compares: the network's "posterior", the "image", other
            "features", or None for no appearance kernel.
        appearance_weight, position_sigma, feature_sigma: ω1, θα and θβ of the appearance kernel.
        smoothness_weight, smoothness_sigma: ω2 and θγ of the smoothness kernel.
        kernels: Any kernels, in place of the six options above.
        normalize: "mean", "symmetric" or "none", as in `gaussian_filter`.
        compatibility: "learned" trains the (C, C) matrix from the identity; "potts" keeps it there.
        weights: "diagonal" trains a weight for each kernel and class, (kernels, C); "full" a matrix for
            each kernel, (kernels, C, C), as CRF-RNN does.
        reference_gradient: Let the gradient flow into the reference maps, which are otherwise detached.
        learn_sigmas: Train every sigma too, as a positive factor on its starting value.
        backend: "numba", "torch" or "exact". None picks the fastest for the device.

    >>> crf = DenseCRF(3)
    >>> crf(torch.randn(2, 3, 8, 16, 16), spacing=(3.0, 1.0, 1.0)).shape
    torch.Size([2, 3, 8, 16, 16])
    """

    def __init__(
        self,
        num_classes: int,
        *,
        reference: Reference | None = "posterior",
        appearance_weight: Numbers = 1.0,
        position_sigma: Numbers = 3.0,
        feature_sigma: Numbers = 0.3,
        smoothness_weight: Numbers = 1.0,
        smoothness_sigma: Numbers = 1.0,
        kernels: Sequence[Kernel] | None = None,
        iterations: int = 5,
        normalize: Normalization = "mean",
        compatibility: Compatibility = "learned",
        weights: Weights = "diagonal",
        reference_gradient: bool = False,
        learn_sigmas: bool = False,
        backend: Backend | None = None,
    ) -> None:
        super().__init__()
        for name, count, least in (("num_classes", num_classes, 1), ("iterations", iterations, 0)):
            if not isinstance(count, Integral) or count < least:
                raise ValueError(f"{name} is {count!r}; expected a whole number of at least {least}.")
        check_normalization(normalize)
        check_choice("compatibility", compatibility, get_args(Compatibility))
        check_choice("weights", weights, get_args(Weights))
        check_backend(backend)
        if kernels is None:
            appearance = Kernel(
                reference=reference,
                weight=as_numbers("appearance_weight", appearance_weight, positive=False),
                position_sigma=position_sigma,
                feature_sigma=feature_sigma,
            )
            smoothness = Kernel(
                weight=as_numbers("smoothness_weight", smoothness_weight, positive=False),
                position_sigma=as_numbers("smoothness_sigma", smoothness_sigma, positive=True),
            )
            kernels = [smoothness] if reference is None else [appearance, smoothness]
        else:
            kernels = list(kernels)
            six = (reference, appearance_weight, position_sigma, feature_sigma, smoothness_weight, smoothness_sigma)
            defaults = DenseCRF.__init__.__kwdefaults__ or {}
            if not all(
                np.asarray(given).tolist() == usual for given, usual in zip(six, defaults.values(), strict=False)
            ):
                raise ValueError("kernels replaces reference, the weights and the sigmas: set those in each Kernel.")
        if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
            raise ValueError(f"kernels is {kernels!r}; expected a list of at least one densefield.Kernel.")

        self.num_classes, self.kernels, self.iterations = num_classes, tuple(kernels), iterations
        self.normalize: Normalization = normalize
        self.backend: Backend | None = backend
        self.reference_gradient = reference_gradient
        classes = max(num_classes, 2)
        diagonals = torch.tensor(
            [one_each("A weight", kernel.weight, classes, "class", positive=False) for kernel in kernels]
        )
        self.weights = nn.Parameter(diagonals.diag_embed() if weights == "full" else diagonals)
        self.compatibility: Tensor
        if compatibility == "potts":
            self.register_buffer("compatibility", torch.eye(classes))
        else:
            self.compatibility = nn.Parameter(torch.eye(classes))
        self.log_sigma_factors = zero_log_factors(kernels if learn_sigmas else ())

    def forward(
        self,
        logits: Tensor,
        image: Tensor | None = None,
        *,
        features: Tensor | None = None,
        spacing: Numbers | None = None,
        origin: Sequence[float] | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Refine `logits` (B, C, *S) into logits of the same shape and dtype.

        Args:
            image, features: (B, channels, *S) reference maps, needed when a kernel names them.
            spacing: A voxel's size along each axis of S. Without it, sigmas are in voxels.
            origin: The index of the first voxel in a larger volume that this is a tile of.
            mask: (B, *S) or (B, 1, *S), True where valid. Other voxels take no part and keep their logits.
        """
        references = {"image": image, "features": features}
        self._check(logits, references)
        shape = tuple(logits.shape[2:])
        voxel = one_each("spacing", 1.0 if spacing is None else spacing, len(shape), "axis")
        start = one_each("origin", 0.0 if origin is None else origin, len(shape), "axis", positive=False)
        valid = None if mask is None else _flat_mask(mask, logits)
        backend = choose_backend(self.backend, logits.device)
        if self.iterations == 0:
            return logits

        with torch.autocast(logits.device.type, enabled=False):
            unary = logits.to(working_dtype(logits)).contiguous().flatten(2)
            if self.num_classes == 1:
                unary = torch.cat([torch.zeros_like(unary), unary], dim=1)
            mixing = self._mixing(unary.dtype)
            references["posterior"] = posterior = update(unary, mixing[:0], [], backend, softmax=True)

            filters = [
                self._filter(index, references, unary, shape, voxel, start, valid, backend)
                for index in range(len(self.kernels))
            ]
            refined = mean_field(unary, posterior, filters, mixing, self.iterations, backend)
            if self.num_classes == 1:
                refined = refined[:, 1:] - refined[:, :1]
            return restore_dtype(refined, logits.dtype).reshape(logits.shape)

    def sigmas(self) -> list[dict[str, Tensor]]:
        """Each kernel's current "position_sigma" and, if it has a reference, "feature_sigma".

        They are detached 1-D tensors on the CPU, with as many values as the kernel was given.

        >>> DenseCRF(2, reference=None, smoothness_sigma=(1, 2)).sigmas()
        [{'position_sigma': tensor([1., 2.])}]
        """
        dtype = working_dtype(self.weights)
        return [
            {name: self._current_sigmas(index, name).detach().to(dtype) for name in sigma_names(kernel)}
            for index, kernel in enumerate(self.kernels)
        ]

    def extra_repr(self) -> str:
        return f"{self.num_classes}, kernels={list(self.kernels)}, iterations={self.iterations}"

    def _check(self, logits: Tensor, references: dict[str, Tensor | None]) -> None:
        check_field("logits", logits)
        if logits.shape[1] != self.num_classes:
            raise ValueError(
                f"logits has shape {tuple(logits.shape)}; this CRF expects (batch, {self.num_classes}, *space). "
                "num_classes is the network's channel count, which is 1 for a sigmoid network."
            )
        if logits.device != self.weights.device:
            raise ValueError(f"logits is on {logits.device} but the CRF on {self.weights.device}: move one.")
        for name, reference in references.items():
            if any(kernel.reference == name for kernel in self.kernels):
                if reference is None:
                    raise ValueError(f"This CRF has reference={name!r}: call it as crf(logits, {name}=...).")
                check_field(name, reference, like=logits)

    def _mixing(self, dtype: torch.dtype) -> Tensor:
        """(kernels, C, C): the compatibility times each kernel's weights."""
        compatibility, weights = self.compatibility.to(dtype), self.weights.to(dtype)
        mixing = compatibility @ weights if weights.ndim == 3 else compatibility * weights.unsqueeze(1)
        if not mixing.isfinite().all():
            raise ValueError("The CRF's weights hold NaN or infinite values: training has diverged.")
        return mixing

    def _current_sigmas(self, index: int, name: str) -> Tensor:
        return current_sigmas(getattr(self.kernels[index], name), self.log_sigma_factors.get(f"{name}_{index}"))

    def _sigmas(self, index: int, name: str, count: int, each: str) -> Tensor:
        one_each(name, getattr(self.kernels[index], name), count, each)  # for its error, which names the count
        return self._current_sigmas(index, name).expand(count)

    def _filter(
        self,
        index: int,
        references: dict[str, Tensor | None],
        unary: Tensor,
        shape: tuple[int, ...],
        voxel: tuple[float, ...],
        origin: tuple[float, ...],
        mask: Tensor | None,
        backend: Backend,
    ) -> Callable[[Tensor], Tensor]:
        """One kernel's filter, at its current sigmas."""
        kind, options = self.kernels[index].reference, (unary, mask, self.normalize, backend)
        position_sigmas = self._sigmas(index, "position_sigma", len(shape), "axis")
        steps = position_sigmas.new_tensor(voxel) / position_sigmas
        if kind is None:
            return GaussianFilter.over_grid(shape, steps, *options)

        reference = references[kind]
        assert reference is not None  # `_check` has seen to it
        if not self.reference_gradient:
            reference = reference.detach()
        reference = reference.flatten(2).to(working_dtype(reference, unary))
        feature_sigmas = self._sigmas(index, "feature_sigma", reference.shape[1], f"channel of the {kind}")
        log_sigmas = torch.cat([position_sigmas, feature_sigmas]).log()
        sampled = log_sigmas.requires_grad and backend != "exact"
        if sampled:
            steps, feature_sigmas = steps.detach(), feature_sigmas.detach()

        scale = scale_posterior if kind == "posterior" else scale_reference
        points = stack_features(shape, origin, steps, scale(reference, feature_sigmas))
        blur = GaussianFilter.over_features(points, *options, fixed=0 if steps.requires_grad else len(shape))
        if not sampled:
            return blur
        scaled = scale_reference(reference.detach(), feature_sigmas)
        return SigmaLearningFilter(blur, log_sigmas, shape, steps, scaled, unary, self.iterations)


def _flat_mask(mask: Tensor, logits: Tensor) -> Tensor:
    batch, _, *shape = logits.shape
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}, not a tensor: convert it with torch.as_tensor.")
    if mask.shape not in ((batch, *shape), (batch, 1, *shape)):
        raise ValueError(f"mask has shape {tuple(mask.shape)}; expected {(batch, *shape)} or {(batch, 1, *shape)}.")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask holds values other than 0 and 1; pass a boolean tensor, True where valid.")
    return mask.to(logits.device, torch.bool).reshape(batch, 1, -1)
