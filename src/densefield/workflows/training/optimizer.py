"""Adam, with a learning rate for each part of the model."""

from typing import Any

import torch

from densefield.saved.model import Model
from densefield.workflows.training.settings import TrainingSettings

_WEIGHT_DECAY = 0.05
_LARGEST_GRADIENT = 5.0
# At the full rate, a pretrained encoder forgets what it knew.
_PRETRAINED_RATE = 0.1


class Optimizer:
    def __init__(self, model: Model, settings: TrainingSettings) -> None:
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

    def step(self, loss: torch.Tensor, rate_factor: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * rate_factor
        self._adam.zero_grad()
        loss.backward()
        if not self._is_plain:
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), _LARGEST_GRADIENT)
        self._adam.step()

    def moments(self) -> dict[str, dict[str, torch.Tensor]]:
        named = self._model.named_parameters()
        return {f"optimizer.{name}": self._adam.state.get(parameter, {}) for name, parameter in named}

    def restore(self, moments: dict[str, dict[str, torch.Tensor]]) -> None:
        for name, parameter in self._model.named_parameters():
            if stored := moments.get(f"optimizer.{name}"):
                self._adam.state[parameter] = {key: value.to(parameter.device) for key, value in stored.items()}
