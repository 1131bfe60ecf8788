"""Adam, with a learning rate for each part of the model."""

from typing import Any

import torch

from densefield.model.model import Model
from densefield.training.options import Precision
from densefield.training.settings import TrainingSettings

_WEIGHT_DECAY = 0.05
_LARGEST_GRADIENT = 5.0
# At the full rate, a pretrained encoder forgets what it knew.
_PRETRAINED_RATE = 0.1


class Optimizer:
    def __init__(self, model: Model, settings: TrainingSettings, precision: Precision) -> None:
        self._model, self._is_plain = model, settings.optimizer == "adam"
        groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            is_crf = name.startswith("crf.")
            peak = settings.crf_learning_rate if is_crf else settings.learning_rate
            if settings.starting_weights and name.startswith("network.encoder."):
                peak *= _PRETRAINED_RATE
            decays = parameter.ndim > 1 and not is_crf and not self._is_plain
            groups.setdefault((peak, _WEIGHT_DECAY * decays), []).append(parameter)
        listed: list[dict[str, Any]] = [
            {"params": parameters, "peak": peak, "weight_decay": decay} for (peak, decay), parameters in groups.items()
        ]
        self._adam = torch.optim.AdamW(listed, betas=(0.9, 0.999 if self._is_plain else 0.99), fused=True)
        # Small gradients would round to zero in fp16. Otherwise the scaler does nothing.
        self._scaler = torch.amp.GradScaler(model.device.type, enabled=precision == "fp16")

    def backward(self, loss: torch.Tensor) -> None:
        self._adam.zero_grad()
        self._scaler.scale(loss).backward()

    def step(self, rate_factor: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * rate_factor
        if not self._is_plain:
            self._scaler.unscale_(self._adam)
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), _LARGEST_GRADIENT)
        self._scaler.step(self._adam)
        self._scaler.update()

    def state(self) -> dict[str, dict[str, torch.Tensor]]:
        named = self._model.named_parameters()
        moments = {f"optimizer.{name}": self._adam.state.get(parameter, {}) for name, parameter in named}
        return moments | {"scaler": {name: torch.tensor(value) for name, value in self._scaler.state_dict().items()}}

    def restore(self, state: dict[str, dict[str, torch.Tensor]]) -> None:
        for name, parameter in self._model.named_parameters():
            if stored := state.get(f"optimizer.{name}"):
                self._adam.state[parameter] = {key: value.to(parameter.device) for key, value in stored.items()}
        if stored := state.get("scaler"):
            self._scaler.load_state_dict({name: value.item() for name, value in stored.items()})
