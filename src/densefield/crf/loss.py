"""The dense CRF as a loss, for a network that has few labels or none to learn from."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densefield.crf.inputs import check_mask_values, flat_mask, per_axis
from densefield.crf.kernel import Kernel, Numbers, as_numbers, one_each
from densefield.crf.sigmas import current_sigmas, scale_reference
from densefield.filtering.backends import choose_backend, feature_operator
from densefield.filtering.checks import as_finite, check_field, working_dtype
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.points import Points
from densefield.filtering.registration import refuse_forward_mode, register, register_gradients, saved_and_inputs
from densefield.options.crf import Backend, check_backend

_SCHEMA = (
    "(Tensor logits, Tensor image, Tensor? mask, Tensor spacing, float[] sigmas, str? backend, bool keep) "
    "-> (Tensor, Tensor[])"
)


class CRFLoss(nn.Module):
    """Penalises different predictions for voxels that are near each other and look alike (Tang et al., 2018).

    With p = softmax(logits), K the Gaussian over (position / position_sigma, image / feature_sigma) and n = K·1:

        loss = mean over the valid voxels of 1 − Σ_c p_c · K(p_c) / n

    It is 0 for a prediction of one class everywhere, so add it to a loss on labels. It has no parameters,
    and no second derivative.

    Args:
        position_sigma: In the units of `spacing`: one number, or one for each axis.
        feature_sigma: In the image's units: one number, or one for each channel.
        backend: "numba", "triton", "torch" or "exact". None picks the fastest for the device.

    >>> image = torch.tensor([[[0.0, 0.0, 9.0, 9.0]]])
    >>> loss = CRFLoss(position_sigma=20, feature_sigma=1)
    >>> at_the_edge, beside_it = torch.tensor([[[[-9.0, -9, 9, 9]]], [[[-9.0, 9, 9, 9]]]])
    >>> round(loss(at_the_edge, image).item(), 2), round(loss(beside_it, image).item(), 2)
    (0.0, 0.25)
    """

    def __init__(self, *, position_sigma: Numbers, feature_sigma: Numbers, backend: Backend | None = None) -> None:
        super().__init__()
        check_backend(backend)
        self.kernel = Kernel(reference="image", position_sigma=position_sigma, feature_sigma=feature_sigma)
        self.backend: Backend | None = backend

    def forward(
        self, logits: Tensor, image: Tensor, spacing: Numbers | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """The loss of `logits` (B, C, *S), as a scalar in float32 or wider. One channel is a sigmoid's.

        Args:
            image: (B, channels, *S). It gets no gradient.
            spacing: A voxel's size along each axis of S. Without it, `position_sigma` is in voxels.
            mask: (B, *S) or (B, 1, *S), True where valid. Other voxels take no part. With none valid, the loss is 0.
        """
        check_field("logits", logits)
        check_field("image", image, like=logits)
        refuse_forward_mode(logits)
        axes = logits.ndim - 2
        logits = logits.to(working_dtype(logits))
        if logits.shape[0] == 0:
            return logits.sum()
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        if mask is not None:
            mask = flat_mask(mask, logits)
        image = image.detach().flatten(2).to(working_dtype(image, logits))
        voxel_size = per_axis("spacing", spacing, axes, default=1.0, positive=True)
        sigmas = [
            *one_each("position_sigma", self.kernel.position_sigma, axes, "axis"),
            *one_each("feature_sigma", self.kernel.feature_sigma, int(image.shape[1]), "channel of the image"),
        ]
        keep = logits.requires_grad and torch.is_grad_enabled()
        loss, _ = torch.ops.densefield.crf_loss(logits, image, mask, voxel_size, sigmas, self.backend, keep)
        return loss

    def extra_repr(self) -> str:
        return f"position_sigma={self.kernel.position_sigma}, feature_sigma={self.kernel.feature_sigma}"


def _forward(
    logits: Tensor,
    image: Tensor,
    mask: Tensor | None,
    spacing: Tensor,
    sigmas: list[float],
    backend: Backend | None,
    keep: bool,
) -> tuple[Tensor, list[Tensor]]:
    """The loss and, if `keep`, its gradient. That is smaller than the lattice, which need then not be kept."""
    as_numbers("spacing", spacing.tolist(), positive=True)
    check_mask_values(mask)
    shape = tuple(logits.shape[2:])
    posterior = logits.contiguous().flatten(2).softmax(1)
    count: Tensor | int = posterior[:, 0].numel()
    valid = None
    if mask is not None:
        mask = mask.bool().contiguous()
        valid = mask.to(posterior.dtype)
        count = mask.count_nonzero()

    finite_image = as_finite(image)
    position_sigmas, feature_sigmas = np.split(current_sigmas(sigmas), [len(shape)])
    steps = tuple(spacing.tolist() / position_sigmas)
    points = Points(scale_reference(finite_image, feature_sigmas), shape, (0.0,) * len(shape), steps)
    operator = feature_operator(points, mask, posterior.dtype, choose_backend(backend, logits.device))
    blur = GaussianFilter.build(operator, "mean", valid, posterior)

    # Both directions of the filter give zero where a voxel is not valid.
    messages = blur(posterior)
    divisor = torch.as_tensor(count, dtype=posterior.dtype, device=posterior.device).clamp(min=1)
    loss = (count - (posterior * messages).sum()) / divisor
    if finite_image is not image:  # NaN in the image reaches the loss, with no check that would wait for a GPU
        loss += (0 * image).sum()
    if not keep:
        return loss, []
    # The gradient of Σ p·blur(p) in p is g = blur(p) + blurᵀ(p), and through the softmax it is p·g − p·Σ p·g.
    gradient = messages.add_(blur(posterior, adjoint=True))
    gradient.mul_(posterior)
    gradient.addcmul_(posterior, gradient.sum(1, keepdim=True), value=-1)
    gradient.div_(-divisor)
    return loss, [gradient.view(logits.shape)]


def _fake_forward(logits: Tensor, *others: Any) -> tuple[Tensor, list[Tensor]]:
    *_, keep = others
    if not keep:
        return logits.new_empty(()), []
    return logits.new_empty(()), [logits.new_empty(logits.shape)]


def _gradients(ctx: Any, cotangent: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    saved, inputs = saved_and_inputs(ctx)
    others = (None,) * (len(inputs) - 1)
    if cotangent is None:
        return None, *others
    if torch.is_grad_enabled():
        raise RuntimeError("CRFLoss has no second derivative: call backward without create_graph.")
    return cotangent * saved[0], *others


def _read_by_backward(*inputs: Any) -> list[bool]:
    """None of the four tensors."""
    return [False] * 4


register("crf_loss", _SCHEMA, _forward, _fake_forward)
register_gradients("crf_loss", _gradients, _read_by_backward)
