"""The optimiser of a run, with a method and a learning rate for each part of the model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from densefield.networks.settings import NetworkSettings
from densefield.options.base import Precision
from densefield.training.checkpoint import Tensors
from densefield.training.muon import Muon
from densefield.training.settings import TrainingSettings

_WEIGHT_DECAY = 0.05
_MUON_WEIGHT_DECAY = 0.17
_LARGEST_GRADIENT = 5.0
# At the full rate, trained weights forget what they knew.
_PRETRAINED_RATE = 0.1
_FINE_TUNING_RATE = 0.3
# Orthogonalising more filters than this would take longer than their convolution.
_MOST_MUON_FILTERS = 512
# Beside Muon, a head would take most of a short run to grow sure of a small structure.
_HEAD_RATE = 10.0
_HEADS = ("network.head.", "network.feature_head.", "supervision.")
_BODY = ("network.encoder.", "network.decoder.")


class Optimizer:
    """AdamW with clipped gradients, perhaps with Muon for the convolutions, or else the papers' plain Adam.

    Args:
        parameters: By their names in the model.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: TrainingSettings,
        network: NetworkSettings,
        precision: Precision,
        device: torch.device,
    ) -> None:
        self._parameters = parameters
        self._is_plain_adam = settings.optimizer == "adam"
        for_muon = {name: value for name, value in parameters.items() if _suits_muon(name, value, settings, network)}
        for_adam = {name: value for name, value in parameters.items() if name not in for_muon}

        beta2 = 0.999 if self._is_plain_adam else 0.99
        decay = 0.0 if self._is_plain_adam else _WEIGHT_DECAY
        adam = torch.optim.AdamW(_parameter_groups(for_adam, settings, decay), betas=(0.9, beta2), fused=True)
        self._optimizers: list[torch.optim.Optimizer] = [adam]
        self._optimizer_of: dict[str, torch.optim.Optimizer] = dict.fromkeys(for_adam, adam)
        if for_muon:
            muon = Muon(_parameter_groups(for_muon, settings, _MUON_WEIGHT_DECAY))
            self._optimizers.append(muon)
            self._optimizer_of |= dict.fromkeys(for_muon, muon)
        # Small gradients would round to zero in fp16. Otherwise the scaler does nothing.
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def backward(self, loss: torch.Tensor) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        self._scaler.scale(loss).backward()

    def step(self, rate_factor: float) -> None:
        """Update each parameter at this share of its peak learning rate."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * rate_factor
            self._scaler.unscale_(optimizer)
        has_overflowed = False
        if not self._is_plain_adam:
            norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), _LARGEST_GRADIENT)
            # The scaler would skip only the optimiser that overflowed, but clipping has spread that to both.
            has_overflowed = self._scaler.is_enabled() and not norm.isfinite()
        if not has_overflowed:
            for optimizer in self._optimizers:
                self._scaler.step(optimizer)
        self._scaler.update()

    def state(self) -> Tensors:
        """The moments of each parameter, and the state of the gradient scaler."""
        state = {}
        for name, parameter in self._parameters.items():
            state[f"optimizer.{name}"] = self._optimizer_of[name].state.get(parameter, {})
        state["scaler"] = {name: torch.tensor(value) for name, value in self._scaler.state_dict().items()}
        return state

    def restore(self, state: Tensors) -> None:
        for name, parameter in self._parameters.items():
            moments = state.get(f"optimizer.{name}")
            if moments:
                on_device = {key: value.to(parameter.device) for key, value in moments.items()}
                self._optimizer_of[name].state[parameter] = on_device
        scaler = state.get("scaler")
        if scaler:
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})


def _suits_muon(name: str, parameter: nn.Parameter, settings: TrainingSettings, network: NetworkSettings) -> bool:
    """Whether it is a weight matrix inside the network. Published weights stay with Adam, which made them."""
    if settings.optimizer != "muon" or not name.startswith(_BODY) or _is_pretrained(name, settings):
        return False
    if network.decoder == "fcn8" and name.startswith("network.decoder."):  # which works on the classes' scores
        return False
    return parameter.ndim > 1 and len(parameter) <= _MOST_MUON_FILTERS


def _is_pretrained(name: str, settings: TrainingSettings) -> bool:
    return bool(settings.starting_weights) and name.startswith("network.encoder.")


def _parameter_groups(
    parameters: Mapping[str, nn.Parameter], settings: TrainingSettings, weight_decay: float
) -> list[dict[str, Any]]:
    """The parameters, grouped by their peak learning rate and their weight decay."""
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, parameter in parameters.items():
        is_crf = name.startswith("crf.")
        peak = settings.crf_learning_rate if is_crf else settings.learning_rate
        if _is_pretrained(name, settings):
            peak *= _PRETRAINED_RATE
        elif settings.init and name.startswith(_BODY):
            peak *= _FINE_TUNING_RATE
        elif settings.optimizer == "muon" and name.startswith(_HEADS):
            peak *= _HEAD_RATE
        decay = 0.0
        if parameter.ndim > 1 and not is_crf:
            decay = weight_decay
        group = groups.setdefault((peak, decay), {"params": [], "peak": peak, "weight_decay": decay})
        group["params"].append(parameter)
    return list(groups.values())
