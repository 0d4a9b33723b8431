"""The optimizers' updates, and the division of the parameters between Muon and Adam."""

import pytest
import torch
from helpers import compose_config

from convformer.models.build import build_model, create_model_spec
from convformer.training.optimizers import create_optimizers


@pytest.mark.parametrize(("channels", "classes"), [(1, 4), (3, 5), (20, 30)])
@pytest.mark.parametrize(
    ("backbone", "first_key"),
    [("hourglass", "stem.0.weight"), ("setr", "encoder.stem.0.conv.weight")],
)
def test_first_and_last_layers_use_adam_without_decay(backbone, first_key, channels, classes):
    config = compose_config(f"backbone={backbone}", "scale=compact", "recipe=best")
    spec = create_model_spec(config, channels, classes)
    model = build_model(spec)
    optimizers = create_optimizers(model, spec, config.trainer)
    muon_group, adam_group = (optimizers[name].param_groups[0] for name in ("muon", "optimizer"))
    assert model.encoder.blocks[0].qkv.weight in set(muon_group["params"])
    assert {model.get_parameter(first_key), model.classify.weight} <= set(adam_group["params"])
    assert adam_group["weight_decay"] == 0


def compute_weight_after_steps(overrides, gradients):
    """A single weight that starts at 1, with a learning rate of 0.1 and loss scaling."""
    trainer = compose_config("trainer.learning_rate=0.1", *overrides.split()).trainer
    model = torch.nn.ParameterList([torch.ones(1)])
    (optimizer,) = create_optimizers(model, None, trainer).values()
    scaler = torch.amp.GradScaler("cpu")
    for gradient in gradients:
        optimizer.zero_grad()
        scaler.scale(gradient * model[0].sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return model[0].item()


@pytest.mark.parametrize(
    ("overrides", "gradients", "expected"),
    [
        ("trainer.optimizer=adam trainer.weight_decay=0.5", [2], 1 - 0.1),
        ("trainer.optimizer=adamw trainer.weight_decay=0.5", [2], 0.95 - 0.1),
        ("trainer.optimizer=sgd trainer.weight_decay=0.5 trainer.momentum=0", [2], 1 - 0.25),
        ("trainer.optimizer=sgd trainer.weight_decay=0", [2, 1], 1 - 0.2 - 0.28),
        ("trainer.optimizer=sgd trainer.weight_decay=0", [torch.inf, 2, 1], 1 - 0.2 - 0.28),
        (
            "trainer.optimizer=sgd trainer.weight_decay=0 trainer.nesterov=true",
            [2, 1],
            1 - 0.38 - 0.352,
        ),
    ],
)
def test_update_matches_hand_calculation(overrides, gradients, expected):
    assert compute_weight_after_steps(overrides, gradients) == pytest.approx(expected, abs=1e-6)
