"""The optimizers that a trainer's settings select."""

from typing import Any

import torch
from torch import Tensor, nn

from convformer.config.schema import TrainerConfig
from convformer.models.backbones.timm_encoder import TimmEncoder
from convformer.models.build import ModelSpec, find_data_dependent_keys
from convformer.training.muon import Muon

MIN_MUON_CHANNELS = 17  # narrower weights are left to Adam
TIMM_RATE_FACTOR = 0.03


def create_optimizers(
    model: nn.Module, spec: ModelSpec, trainer: TrainerConfig
) -> dict[str, torch.optim.Optimizer]:
    """The optimizers by their keys in last.pt. With Muon, Adam's parameters do not decay.

    Muon trains the wide weights that map features to features. Those that read the image or write
    the logits are Adam's, however many channels or classes the data has. Muon's learning rate would
    erase a timm encoder's pretraining, so that gets a separate Adam with a `rate_factor`.
    """
    if trainer.optimizer == "sgd":
        return {"optimizer": _create_sgd(list(model.parameters()), trainer)}
    hidden_weights, encoder_weights = [], []
    if trainer.muon:
        encoders = (module for module in model.modules() if isinstance(module, TimmEncoder))
        encoder_weights = [weight for module in encoders for weight in module.network.parameters()]
        end_keys = find_data_dependent_keys(spec)
        end_weights = {weight for key, weight in model.named_parameters() if key in end_keys}
        excluded = end_weights.union(encoder_weights)
        hidden_weights = [weight for weight in _list_wide_weights(model) if weight not in excluded]
    weight_decay = 0 if trainer.muon else trainer.weight_decay
    others = _list_other_parameters(model, hidden_weights + encoder_weights)
    adam_type = torch.optim.AdamW if trainer.optimizer == "adamw" else torch.optim.Adam
    adam = adam_type(others, trainer.learning_rate, weight_decay=weight_decay, fused=True)
    optimizers: dict[str, torch.optim.Optimizer] = {"optimizer": adam}
    if hidden_weights:
        optimizers["muon"] = Muon(hidden_weights, trainer.learning_rate, trainer.weight_decay)
    if encoder_weights:
        group = {"params": encoder_weights, "rate_factor": TIMM_RATE_FACTOR}
        optimizers["timm_encoder"] = torch.optim.Adam([group], fused=True)
    return optimizers


def load_optimizer_states(
    model: nn.Module, optimizers: dict[str, torch.optim.Optimizer], checkpoint: dict[str, Any]
) -> None:
    """Restore the optimizers from last.pt.

    Format 1 gave Muon every wide weight. One that is now Adam's resumes with an empty state.
    """
    wide_weights = _list_wide_weights(model)
    format_1_parameters = {
        "muon": wide_weights,
        "optimizer": _list_other_parameters(model, wide_weights),
    }
    for name, optimizer in optimizers.items():
        stored, parameters = checkpoint[name], optimizer.param_groups[0]["params"]
        (group,) = stored["param_groups"]
        if len(group["params"]) != len(parameters):
            states = {p: stored["state"].get(i) for i, p in enumerate(format_1_parameters[name])}
            stored = {
                "state": {i: states[p] for i, p in enumerate(parameters) if states.get(p)},
                "param_groups": [group | {"params": list(range(len(parameters)))}],
            }
        optimizer.load_state_dict(stored)


def _create_sgd(parameters: list[nn.Parameter], trainer: TrainerConfig) -> torch.optim.SGD:
    """The fused kernel reads the learning rate on the device, as a CUDA graph requires."""
    sgd = torch.optim.SGD(
        parameters,
        trainer.learning_rate,
        momentum=trainer.momentum,
        weight_decay=trainer.weight_decay,
        nesterov=trainer.nesterov,
        fused=True,
    )
    if trainer.momentum:
        # Otherwise they stay uninitialized memory if float16's loss scaling skips the first step.
        for parameter in parameters:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def _list_wide_weights(model: nn.Module) -> list[Tensor]:
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    return [layer.weight for layer in layers if min(layer.weight.shape[:2]) >= MIN_MUON_CHANNELS]


def _list_other_parameters(model: nn.Module, excluded: list[Tensor]) -> list[Tensor]:
    excluded_set = set(excluded)
    return [parameter for parameter in model.parameters() if parameter not in excluded_set]
