"""`DenseCRF`, the layer that goes after a network's logits."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from densefield.crf.inputs import MeanFieldInputs, flat_mask, per_axis
from densefield.crf.kernel import Kernel, Numbers, build_kernels, one_each
from densefield.crf.operation import solve
from densefield.crf.sigmas import clamp_log_factor, current_sigmas, sigma_names, zero_log_factors
from densefield.filtering.checks import check_field, restore_dtype, working_dtype
from densefield.filtering.gaussian import check_normalization
from densefield.options.base import check_choice
from densefield.options.crf import Backend, Compatibility, Normalization, Reference, Weights, check_backend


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
        full_posterior: Compare a posterior of over 8 classes in a dimension for each, and not in six. Time and
            memory then grow far faster than the number of classes.
        backend: "numba", "triton", "torch" or "exact". None picks the fastest for the device.

    >>> crf = DenseCRF(3)
    >>> crf(torch.randn(2, 3, 8, 16, 16), spacing=(3.0, 1.0, 1.0)).shape
    torch.Size([2, 3, 8, 16, 16])
    """

    full_posterior = True  # in a layer that 0.2.0 pickled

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
        full_posterior: bool = False,
        backend: Backend | None = None,
    ) -> None:
        super().__init__()
        _check_count("num_classes", num_classes, least=1)
        _check_count("iterations", iterations, least=0)
        check_normalization(normalize)
        check_choice("compatibility", compatibility, get_args(Compatibility))
        check_choice("weights", weights, get_args(Weights))
        check_backend(backend)
        kernel_options: dict[str, Any] = {
            "reference": reference,
            "appearance_weight": appearance_weight,
            "position_sigma": position_sigma,
            "feature_sigma": feature_sigma,
            "smoothness_weight": smoothness_weight,
            "smoothness_sigma": smoothness_sigma,
        }
        if kernels is None:
            kernels = build_kernels(**kernel_options)
        else:
            kernels = list(kernels)
            _refuse_beside_kernels(**kernel_options)
        if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
            raise ValueError(f"kernels is {kernels!r}; expected a list of at least one densefield.Kernel.")

        self.num_classes = int(num_classes)
        self.kernels = tuple(kernels)
        self.iterations = int(iterations)
        self.normalize: Normalization = normalize
        self.backend: Backend | None = backend
        self.reference_gradient = reference_gradient
        self.full_posterior = full_posterior

        classes = max(num_classes, 2)  # a sigmoid's one channel stands for two classes
        starting_weights = torch.tensor(
            [one_each("A weight", kernel.weight, classes, "class", positive=False) for kernel in kernels]
        )
        if weights == "full":
            starting_weights = starting_weights.diag_embed()
        self.weights = nn.Parameter(starting_weights)
        self.compatibility: Tensor
        if compatibility == "potts":
            self.register_buffer("compatibility", torch.eye(classes))
        else:
            self.compatibility = nn.Parameter(torch.eye(classes))
        self.log_sigma_factors = nn.ParameterDict()
        if learn_sigmas:
            self.log_sigma_factors = zero_log_factors(kernels)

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
        self._check_logits(logits)
        axes = logits.ndim - 2
        unary = logits.to(working_dtype(logits)).contiguous()
        if self.num_classes == 1:
            unary = torch.cat([torch.zeros_like(unary), unary], dim=1)
        image = self._flat_reference("image", image, logits)
        features = self._flat_reference("features", features, logits)
        sigmas, log_factors = self._starting_sigmas(axes, {"posterior": unary, "image": image, "features": features})
        mixing = self._mixing(unary.dtype)

        # Which of the things that the filters are built from need a gradient.
        sources = {"log_factors": log_factors, "image": image, "features": features}
        tracked_sources = [name for name, source in sources.items() if _is_tracked(source)]
        needs_backward = _is_tracked(unary) or _is_tracked(mixing) or len(tracked_sources) > 0
        # An export must also serve later logits, which may need a gradient where these do not.
        tracks_logits = _is_tracked(unary) or (needs_backward and torch.compiler.is_exporting())
        if tracks_logits and self.reference_gradient and self._uses("posterior"):
            tracked_sources.append("posterior")
        # The backward pass then reads the maps, which the caller may have changed in the meantime.
        if tracked_sources and image is not None:
            image = image.clone()
        if tracked_sources and features is not None:
            features = features.clone()

        if mask is not None:
            mask = flat_mask(mask, logits)
        inputs = MeanFieldInputs(
            unary=unary,
            link=None,
            mixing=mixing,
            log_factors=log_factors,
            image=image,
            features=features,
            mask=mask,
            spacing=per_axis("spacing", spacing, axes, default=1.0, positive=True),
            origin=per_axis("origin", origin, axes, default=0.0, positive=False),
            references=" ".join(kernel.reference or "none" for kernel in self.kernels),
            sigmas=sigmas,
            iterations=self.iterations,
            normalize=self.normalize,
            backend=self.backend,
            full_posterior=self.full_posterior or self.backend == "exact",
            keep=needs_backward,
            sources=" ".join(tracked_sources),
        )
        if self.iterations == 0:
            if not torch.compiler.is_compiling():
                inputs.check()
            return logits
        refined = solve(inputs)
        if self.num_classes == 1:
            refined = refined[:, 1:] - refined[:, :1]
        return restore_dtype(refined, logits.dtype)

    def sigmas(self) -> list[dict[str, Tensor]]:
        """Each kernel's current "position_sigma" and, if it has a reference, "feature_sigma".

        They are detached 1-D tensors on the CPU, with as many values as the kernel was given.

        >>> DenseCRF(2, reference=None, smoothness_sigma=(1, 2)).sigmas()
        [{'position_sigma': tensor([1., 2.])}]
        """
        dtype = working_dtype(self.weights)
        by_kernel = []
        for index, kernel in enumerate(self.kernels):
            by_name = {}
            for name in sigma_names(kernel):
                sigmas = current_sigmas(getattr(kernel, name), self._log_factor(index, name))
                by_name[name] = torch.from_numpy(sigmas).to(dtype)
            by_kernel.append(by_name)
        return by_kernel

    def extra_repr(self) -> str:
        return f"{self.num_classes}, kernels={list(self.kernels)}, iterations={self.iterations}"

    def _check_logits(self, logits: Tensor) -> None:
        check_field("logits", logits)
        if logits.shape[1] != self.num_classes:
            raise ValueError(
                f"logits has shape {tuple(logits.shape)}; this CRF expects (batch, {self.num_classes}, *space). "
                "num_classes is the network's channel count, which is 1 for a sigmoid network."
            )
        if logits.device != self.weights.device:
            raise ValueError(f"logits is on {logits.device} but the CRF on {self.weights.device}: move one.")

    def _uses(self, reference: Reference) -> bool:
        return any(kernel.reference == reference for kernel in self.kernels)

    def _flat_reference(self, name: Reference, reference: Tensor | None, logits: Tensor) -> Tensor | None:
        """The map as (B, channels, N) floats, if a kernel needs it."""
        if not self._uses(name):
            return None
        if reference is None:
            raise ValueError(f"This CRF has reference={name!r}: call it as crf(logits, {name}=...).")
        check_field(name, reference, like=logits)
        if not self.reference_gradient:
            reference = reference.detach()
        return reference.flatten(2).to(working_dtype(reference, logits))

    def _mixing(self, dtype: torch.dtype) -> Tensor:
        """The compatibility times each kernel's weights, (kernels, C, C)."""
        compatibility = self.compatibility.to(dtype)
        weights = self.weights.to(dtype)
        if weights.ndim == 2:
            return compatibility * weights.unsqueeze(1)
        # Not a matrix product, which autocast would round to half precision, forward or backward.
        return (compatibility.unsqueeze(2) * weights.unsqueeze(1)).sum(2)

    def _log_factor(self, index: int, name: str) -> Tensor | None:
        key = f"{name}_{index}"
        if key not in self.log_sigma_factors:
            return None
        return clamp_log_factor(self.log_sigma_factors[key])

    def _starting_sigmas(self, axes: int, references: dict[str, Tensor | None]) -> tuple[list[float], Tensor | None]:
        """Every kernel's sigmas, one an axis and one a channel, and the log factors that training has put on them."""
        sigmas: list[float] = []
        log_factors = []
        for index, kernel in enumerate(self.kernels):
            counts = [("position_sigma", axes, "axis")]
            reference = references.get(kernel.reference or "none")
            if reference is not None:
                counts.append(("feature_sigma", int(reference.shape[1]), f"channel of the {kernel.reference}"))
            for name, count, each in counts:
                sigmas += one_each(name, getattr(kernel, name), count, each)
                log_factor = self._log_factor(index, name)
                if log_factor is not None:
                    log_factors.append(log_factor.expand(count))
        if not log_factors:
            return sigmas, None
        return sigmas, torch.cat(log_factors)


def _check_count(name: str, count: int, least: int) -> None:
    if not isinstance(count, Integral) or count < least:
        raise ValueError(f"{name} is {count!r}; expected a whole number of at least {least}.")


def _refuse_beside_kernels(**options: Any) -> None:
    """Refuse an option that `kernels` replaces, unless it has its default."""
    defaults = DenseCRF.__init__.__kwdefaults__ or {}
    if any(np.asarray(value).tolist() != defaults[name] for name, value in options.items()):
        raise ValueError("kernels replaces reference, the weights and the sigmas: set those in each Kernel.")


def _is_tracked(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
