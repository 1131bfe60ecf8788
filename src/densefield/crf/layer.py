"""`DenseCRF`, the layer that goes after a network's logits."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor, nn

from densefield.crf.features import scale_posterior, scale_reference, stack_features
from densefield.crf.kernel import Kernel, Numbers, Reference, as_numbers, one_each
from densefield.crf.mean_field import mean_field, update
from densefield.filtering import Backend, GaussianFilter, Normalization, choose_backend
from densefield.filtering.backends import check_backend
from densefield.filtering.checks import check_field, restore_dtype, working_dtype
from densefield.filtering.gaussian import check_normalization

# Anything smaller separates the same voxels, and its reciprocal could overflow float32 features.
_SMALLEST_SIGMA = 1e-20


class DenseCRF(nn.Module):
    """A fully connected CRF from logits to logits. From z = u it repeats

        Q = softmax(z)
        z = u + compatibility · Σₖ weights[k] ⊙ Kₖ(Q)

    where Kₖ is a normalised Gaussian filter. `weights` (kernels, C) and `compatibility` (C, C) are learned.

    Args:
        num_classes: The logits' channels. 1 is a sigmoid network's single channel.
        reference: What the appearance kernel compares: the network's "posterior", the "image", other
            "features", or None for no appearance kernel. No gradient flows into it.
        appearance_weight, position_sigma, feature_sigma: ω1, θα and θβ of the appearance kernel.
        smoothness_weight, smoothness_sigma: ω2 and θγ of the smoothness kernel.
        kernels: Any kernels, in place of the six options above.
        normalize: "mean", "symmetric" or "none", as in `gaussian_filter`.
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
        learn_sigmas: bool = False,
        backend: Backend | None = None,
    ) -> None:
        super().__init__()
        for name, count, least in (("num_classes", num_classes, 1), ("iterations", iterations, 0)):
            if not isinstance(count, Integral) or count < least:
                raise ValueError(f"{name} is {count!r}; expected a whole number of at least {least}.")
        check_normalization(normalize)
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
        classes = max(num_classes, 2)
        weights = [one_each("A weight", kernel.weight, classes, "class", positive=False) for kernel in kernels]
        self.weights = nn.Parameter(torch.tensor(weights))
        self.compatibility = nn.Parameter(torch.eye(classes))
        self.log_sigma_factors = nn.ParameterDict()
        for index, kernel in enumerate(kernels if learn_sigmas else ()):
            for name in ("position_sigma", "feature_sigma") if kernel.reference else ("position_sigma",):
                count = torch.tensor(getattr(kernel, name)).numel()
                self.log_sigma_factors[f"{name}_{index}"] = nn.Parameter(torch.zeros(count))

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
            mixing = self.compatibility.to(unary.dtype) * self.weights.to(unary.dtype).unsqueeze(1)
            if not mixing.isfinite().all():
                raise ValueError("The CRF's weights hold NaN or infinite values: training has diverged.")
            references["posterior"] = posterior = update(unary, mixing[:0], [], backend, softmax=True)

            filters = []
            for index, kernel in enumerate(self.kernels):
                sigmas = self._sigmas(index, "position_sigma", len(shape), "axis")
                steps = sigmas.new_tensor(voxel) / sigmas
                options = (unary, valid, self.normalize, backend)
                if kernel.reference is None:
                    filters.append(GaussianFilter.over_grid(shape, steps, *options))
                else:
                    scaled = self._scaled_reference(index, references[kernel.reference], unary)
                    points = stack_features(shape, start, steps, scaled)
                    filters.append(GaussianFilter.over_features(points, *options))
                    del scaled, points  # the lattice has replaced them, and they are as large

            refined = mean_field(unary, posterior, filters, mixing, self.iterations, backend)
            if self.num_classes == 1:
                refined = refined[:, 1:] - refined[:, :1]
            return restore_dtype(refined, logits.dtype).reshape(logits.shape)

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

    def _sigmas(self, index: int, name: str, count: int, each: str) -> Tensor:
        """One kernel's current sigmas, in float64 on the CPU."""
        starting = one_each(name, getattr(self.kernels[index], name), count, each)
        sigmas = torch.tensor(starting, dtype=torch.float64, device="cpu")
        if self.log_sigma_factors:
            sigmas = sigmas * self.log_sigma_factors[f"{name}_{index}"].cpu().double().exp()
        return sigmas.clamp(min=_SMALLEST_SIGMA)

    def _scaled_reference(self, index: int, reference: Tensor | None, unary: Tensor) -> Tensor:
        assert reference is not None  # `_check` has seen to it
        kind = self.kernels[index].reference
        flat = reference.detach().flatten(2).to(working_dtype(reference, unary))
        sigmas = self._sigmas(index, "feature_sigma", flat.shape[1], f"channel of the {kind}")
        return scale_posterior(flat, sigmas) if kind == "posterior" else scale_reference(flat, sigmas)


def _flat_mask(mask: Tensor, logits: Tensor) -> Tensor:
    batch, _, *shape = logits.shape
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}, not a tensor: convert it with torch.as_tensor.")
    if mask.shape not in ((batch, *shape), (batch, 1, *shape)):
        raise ValueError(f"mask has shape {tuple(mask.shape)}; expected {(batch, *shape)} or {(batch, 1, *shape)}.")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask holds values other than 0 and 1; pass a boolean tensor, True where valid.")
    return mask.to(logits.device, torch.bool).reshape(batch, 1, -1)
