"""Adam, with a learning rate for each part of the model."""

from typing import Any

import torch

from densefield.model.model import Model
from densefield.training.checkpoint import Tensors
from densefield.training.options import Precision
from densefield.training.settings import TrainingSettings

_WEIGHT_DECAY = 0.05
_LARGEST_GRADIENT = 5.0
# At the full rate, a pretrained encoder forgets what it knew.
_PRETRAINED_RATE = 0.1


class Optimizer:
    """AdamW with clipped gradients or, for the option "adam", the papers' plain Adam."""

    def __init__(self, model: Model, settings: TrainingSettings, precision: Precision) -> None:
        self._model = model
        self._is_plain_adam = settings.optimizer == "adam"
        beta2 = 0.999 if self._is_plain_adam else 0.99
        self._adam = torch.optim.AdamW(_parameter_groups(model, settings), betas=(0.9, beta2), fused=True)
        # Small gradients would round to zero in fp16. Otherwise the scaler does nothing.
        self._scaler = torch.amp.GradScaler(model.device.type, enabled=precision == "fp16")

    def backward(self, loss: torch.Tensor) -> None:
        self._adam.zero_grad()
        self._scaler.scale(loss).backward()

    def step(self, rate_factor: float) -> None:
        """Update each parameter at this share of its peak learning rate."""
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * rate_factor
        if not self._is_plain_adam:
            self._scaler.unscale_(self._adam)
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), _LARGEST_GRADIENT)
        self._scaler.step(self._adam)
        self._scaler.update()

    def state(self) -> Tensors:
        """The moments of each parameter, and the state of the gradient scaler."""
        state = {}
        for name, parameter in self._model.named_parameters():
            state[f"optimizer.{name}"] = self._adam.state.get(parameter, {})
        state["scaler"] = {name: torch.tensor(value) for name, value in self._scaler.state_dict().items()}
        return state

    def restore(self, state: Tensors) -> None:
        for name, parameter in self._model.named_parameters():
            moments = state.get(f"optimizer.{name}")
            if moments:
                self._adam.state[parameter] = {key: value.to(parameter.device) for key, value in moments.items()}
        scaler = state.get("scaler")
        if scaler:
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})


def _parameter_groups(model: Model, settings: TrainingSettings) -> list[dict[str, Any]]:
    """The model's parameters, grouped by their peak learning rate and their weight decay."""
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        is_crf = name.startswith("crf.")
        peak = settings.crf_learning_rate if is_crf else settings.learning_rate
        if settings.starting_weights and name.startswith("network.encoder."):
            peak *= _PRETRAINED_RATE
        decay = 0.0
        if settings.optimizer != "adam" and parameter.ndim > 1 and not is_crf:
            decay = _WEIGHT_DECAY
        group = groups.setdefault((peak, decay), {"params": [], "peak": peak, "weight_decay": decay})
        group["params"].append(parameter)
    return list(groups.values())
