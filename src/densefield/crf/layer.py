"""`DenseCRF`, the layer that goes after a network's logits."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from densefield.crf.inputs import MeanFieldInputs, flat_mask, per_axis, spacings_by_item
from densefield.crf.kernel import Kernel, Numbers, build_kernels, one_each
from densefield.crf.masks import gains_of
from densefield.crf.operation import solve
from densefield.crf.sigmas import clamp_log_factor, current_sigmas, sigma_names, zero_log_factors
from densefield.filtering.checks import check_field, restore_dtype, working_dtype
from densefield.filtering.gaussian import check_normalization
from densefield.options.base import check_choice
from densefield.options.crf import Backend, Compatibility, Normalization, Reference, Weights, check_backend

_LINEAR_MODES = ("linear", "bilinear", "trilinear")
_RULED_OUT_MARGIN = 5.0


class _Maps(NamedTuple):
    """What a call gives beside the logits, each as (B, channels, N)."""

    image: Tensor | None
    features: Tensor | None
    mask: Tensor | None

    def item(self, index: int) -> "_Maps":
        return _Maps(*[None if field is None else field[index : index + 1] for field in self])

    def repeated(self, times: int) -> "_Maps":
        return _Maps(*[None if field is None else field.repeat_interleave(times, 0) for field in self])


class DenseCRF(nn.Module):
    """A fully connected CRF from logits to logits. From z = u it repeats

        Q = softmax(z)
        z = u + compatibility · Σₖ weights[k] · Kₖ(Q)

    where Kₖ is a normalised Gaussian filter.

    Args:
        num_classes: The logits' channels. 1 is a sigmoid network's single channel.
        reference: What the appearance kernel compares: the network's "posterior", the "image", other
            "features", or None for no appearance kernel.
        appearance_weight, smoothness_weight: ω1 and ω2, in logits: one number, or one for each class.
        position_sigma, smoothness_sigma: θα and θγ, in the unit of the call's `spacing` or else in voxels: one
            number, or one for each axis.
        feature_sigma: θβ, in the reference's own units: one number, or one for each channel.
        kernels: Any kernels, in place of the six options above.
        iterations: How often the mean field is updated.
        normalize: "mean", "symmetric" or "none", as in `gaussian_filter`.
        compatibility: "learned" trains the (C, C) matrix from the identity; "potts" keeps it there.
        weights: "diagonal" trains a weight for each kernel and class, (kernels, C); "full" a matrix for
            each kernel, (kernels, C, C), as CRF-RNN does.
        reference_gradient: Let the gradient flow into the reference maps, which are otherwise detached.
        learn_sigmas: Train every sigma too, as a positive factor on its starting value.
        full_posterior: Compare a posterior of over 8 classes in a dimension for each, and not in six. Time and
            memory then grow far faster than the number of classes.
        upsample: Take logits that are coarser than the image, and interpolate them linearly to its size first.
        multilabel: Treat each channel as a sigmoid's mask of its own, as a layer of one class would. The masks
            share their lattice, unless the reference is the posterior, and their two weights, which are those of
            outside and inside. With one class, the logits may have any number of channels.
        backend: "numba", "triton", "torch" or "exact". None picks the fastest for the device.

    >>> crf = DenseCRF(3)
    >>> crf(torch.randn(2, 3, 8, 16, 16), spacing=(3.0, 1.0, 1.0)).shape
    torch.Size([2, 3, 8, 16, 16])
    """

    # In a layer that 0.2.0 pickled.
    full_posterior = True
    upsample = False
    multilabel = False

    _lacks_values = False
    _seen_by_transformers = False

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
        upsample: bool = False,
        multilabel: bool = False,
        backend: Backend | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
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
        self.upsample = upsample
        self.multilabel = multilabel

        classes = 2 if multilabel else max(num_classes, 2)  # a sigmoid's one channel stands for two classes
        weight_shape = [len(kernels), classes]
        if weights == "full":
            weight_shape.append(classes)
        self.weights = nn.Parameter(torch.empty(weight_shape))
        self.compatibility: Tensor
        if compatibility == "potts":
            self.register_buffer("compatibility", torch.empty(classes, classes))
        else:
            self.compatibility = nn.Parameter(torch.empty(classes, classes))
        self.log_sigma_factors = nn.ParameterDict()
        if learn_sigmas:
            self.log_sigma_factors = zero_log_factors(kernels)
        self.to(device=device, dtype=dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give the weights, the compatibility and any learned sigmas their starting values."""
        classes = self.weights.shape[1]
        rows = [one_each("A weight", kernel.weight, classes, "class", positive=False) for kernel in self.kernels]
        weights = self.weights.new_tensor(rows)
        if self.weights.ndim == 3:
            weights = weights.diag_embed()
        # While transformers loads a model, `nn.init` skips the tensors that came from the checkpoint. So `nn.init`
        # marks the weights with NaN, and they get their starting values only if it did.
        nn.init.constant_(self.weights, math.nan)
        self.weights.copy_(weights.where(self.weights.isnan(), self.weights))
        nn.init.eye_(self.compatibility)
        for log_factor in self.log_sigma_factors.values():
            nn.init.zeros_(log_factor)
        self._lacks_values = self.weights.is_meta

    @property
    def _is_hf_initialized(self) -> bool:
        return self._seen_by_transformers

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, is_initialized: bool) -> None:
        """`from_pretrained` builds on the meta device, and initialises only the kinds of layer that it knows.

        It sets this flag on every layer that it has visited, and on every tensor that it has loaded.
        """
        self._seen_by_transformers = is_initialized
        tensors = self.state_dict(keep_vars=True).values()
        was_loaded = all(getattr(tensor, "_is_hf_initialized", False) for tensor in tensors)
        if self._lacks_values and not was_loaded:
            self.reset_parameters()

    def forward(
        self,
        logits: Tensor,
        image: Tensor | None = None,
        *,
        features: Tensor | None = None,
        spacing: Numbers | Sequence[Numbers] | Tensor | None = None,
        origin: Sequence[float] | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Refine `logits` (B, C, *S) into logits of the same shape and dtype or, with `upsample`, of the image's size.

        A logit of −inf rules its class out. NaN and infinity pass through to the voxels that they are in.

        Args:
            image, features: (B, channels, *S) reference maps, needed when a kernel names them.
            spacing: A voxel's size along each axis of S, or a row of those for each item, such as MONAI's `pixdim`.
                Without it, sigmas are in voxels. A `DataLoader` collates tuples into a list with a tensor for each
                axis, which `torch.stack(spacing, 1)` turns into rows.
            origin: The index of the first voxel in a larger volume that this is a tile of.
            mask: (B, *S) or (B, 1, *S), True where valid. Other voxels take no part and keep their logits.
        """
        self._check_logits(logits)
        dtype = logits.dtype
        logits = logits.to(working_dtype(logits))
        if self.upsample:
            logits = _upsampled(logits, features if image is None else image, self.multilabel)
        image = self._flat_reference("image", image, logits)
        features = self._flat_reference("features", features, logits)
        if mask is not None:
            mask = flat_mask(mask, logits)
        if logits.numel() == 0 or logits.is_meta:  # the sum keeps the parameters in the graph, which DDP needs
            return (logits + 0 * sum(parameter.sum() for parameter in self.parameters())).to(dtype)

        maps = _Maps(image, features, mask)
        spacings = spacings_by_item(spacing, logits.shape[0], logits.ndim - 2)
        if len(spacings) == 1:
            return restore_dtype(self._refine(logits, maps, spacings[0], origin), dtype)
        items = []
        for index, own_spacing in enumerate(spacings):
            own_maps = maps.item(index)
            items.append(self._refine(logits[index : index + 1], own_maps, own_spacing, origin))
        return restore_dtype(torch.cat(items), dtype)

    def _refine(self, logits: Tensor, maps: _Maps, spacing: Any, origin: Sequence[float] | None) -> Tensor:
        """Refine items that have one spacing."""
        image, features, mask = maps
        masks = logits.shape[1] if self.multilabel else 1
        has_sources = any(_is_tracked(source) for source in (image, features, *self.log_sigma_factors.values()))
        if masks > 1 and (has_sources or self._uses("posterior")):
            # Each mask needs a lattice of its own, or its gradient, and so becomes an item of the batch.
            items = logits.reshape(-1, 1, *logits.shape[2:])
            return self._refine(items, maps.repeated(masks), spacing, origin).view(logits.shape)

        axes = logits.ndim - 2
        unary = logits.contiguous()
        mixing = self._mixing(unary.dtype)
        is_sigmoid = logits.shape[1] == 1
        if is_sigmoid:
            unary = torch.cat([torch.zeros_like(unary), unary], dim=1)
        elif masks > 1:
            mixing = gains_of(mixing)
        sigmas, log_factors = self._starting_sigmas(axes, {"posterior": unary, "image": image, "features": features})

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
            multilabel=masks > 1,
        )
        if self.iterations == 0:
            if not torch.compiler.is_compiling():
                inputs.check()
            return logits
        refined = solve(inputs)
        if is_sigmoid:
            return refined[:, 1:] - refined[:, :1]
        return refined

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
        switches = "".join(f", {name}=True" for name in ("upsample", "multilabel") if getattr(self, name))
        return f"{self.num_classes}, kernels={list(self.kernels)}, iterations={self.iterations}{switches}"

    def _check_logits(self, logits: Tensor) -> None:
        takes_any_number = self.multilabel and self.num_classes == 1
        has_no_masks = takes_any_number and isinstance(logits, Tensor) and logits.shape[1:2] == (0,)
        if not has_no_masks:
            check_field("logits", logits)
        if logits.shape[1] != self.num_classes and not takes_any_number:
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
        if isinstance(reference, Tensor) and _is_smaller(logits, reference):
            raise ValueError(
                f"{name} has shape {tuple(reference.shape)}, and logits only {tuple(logits.shape)}. If they cover the "
                "same space, build the CRF with upsample=True."
            )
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


def _is_smaller(logits: Tensor, reference: Tensor) -> bool:
    sizes = list(zip(logits.shape[2:], reference.shape[2:], strict=False))
    is_larger_nowhere = logits.ndim == reference.ndim and all(own <= other for own, other in sizes)
    return is_larger_nowhere and logits.shape[2:] != reference.shape[2:]


def _upsampled(logits: Tensor, reference: Tensor | None, multilabel: bool) -> Tensor:
    if reference is None:
        raise ValueError(
            "This CRF has upsample=True, and takes its size from the image: call it as crf(logits, image)."
        )
    if not isinstance(reference, Tensor):
        raise TypeError(f"image is a {type(reference).__name__}, not a tensor: convert it with torch.as_tensor.")
    shape = reference.shape[2:]
    if logits.shape[2:] == shape:
        return logits
    if not _is_smaller(logits, reference) or len(shape) > len(_LINEAR_MODES):
        raise ValueError(
            f"logits has shape {tuple(logits.shape)} and the image {tuple(reference.shape)}; expected (batch, "
            "channels, *space) for both, with up to three axes of space, and no logits finer than the image."
        )
    if logits.numel() == 0:
        return logits.reshape(*logits.shape[:2], *shape)
    # Interpolating would turn −inf into NaN. So a class is ruled out where it is in the nearest coarse voxel, and
    # is merely the least likely for the voxels around.
    is_ruled_out = logits == -math.inf
    lowest = logits.detach().masked_fill(is_ruled_out, 0).clamp(max=0) - _RULED_OUT_MARGIN
    if not multilabel:
        lowest = lowest.amin(1, keepdim=True)
    upsampled = interpolate(lowest.where(is_ruled_out, logits), shape, mode=_LINEAR_MODES[len(shape) - 1])
    return upsampled + interpolate(logits.detach().where(is_ruled_out, 0), shape, mode="nearest-exact")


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
