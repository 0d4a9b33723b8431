"""Learning rate schedules."""

import math

from convformer.config.schema import TrainerConfig

WARM_UP_FRACTIONS = {"one_cycle": 0.3, "linear": 0.1}


def compute_learning_rate(trainer: TrainerConfig, progress: float) -> float:
    """The learning rate after the fraction `progress` of all steps."""
    if trainer.schedule == "constant":
        return trainer.learning_rate
    if trainer.schedule == "cosine":
        return trainer.learning_rate * (1 + math.cos(math.pi * progress)) / 2
    if trainer.schedule == "polynomial":
        return trainer.learning_rate * (1 - progress) ** trainer.polynomial_power
    peak = WARM_UP_FRACTIONS[trainer.schedule]
    if trainer.schedule == "linear":
        return trainer.learning_rate * min(progress / peak, (1 - progress) / (1 - peak))
    if progress < peak:
        return trainer.learning_rate * (0.52 - 0.48 * math.cos(math.pi * progress / peak))
    return trainer.learning_rate * (1 + math.cos(math.pi * (progress - peak) / (1 - peak))) / 2
