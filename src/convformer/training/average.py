"""A moving average of a model's weights and BatchNorm statistics."""

import copy
from typing import Any

import torch
from torch import Tensor

from convformer.models.seam import Backbone


class WeightAverager:
    """Each update has the weight `min(1, 1 / (window_fraction * step_count))`.

    The average therefore covers about the latest `window_fraction` of the steps so far.
    """

    def __init__(self, model: Backbone, window_fraction: float) -> None:
        self.model, self.window_fraction = copy.deepcopy(model).eval(), window_fraction
        self.step_count = 0
        self._averages, self._sources = _list_float_tensors(self.model), _list_float_tensors(model)

    def update_average(self) -> None:
        """Include the source model's current state."""
        self.step_count += 1
        weight = min(1, 1 / (self.window_fraction * self.step_count))
        torch._foreach_lerp_(self._averages, self._sources, weight)

    def state_dict(self) -> dict[str, Any]:
        """The `average` entry of last.pt."""
        return {"weights": self.model.state_dict(), "steps": self.step_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        self.model.load_state_dict(state["weights"])
        self.step_count = state["steps"]


def _list_float_tensors(model: Backbone) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
