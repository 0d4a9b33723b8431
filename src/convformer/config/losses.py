"""The settings of each built-in loss. A plugin's keys pass through."""

from typing import Annotated

from pydantic import ConfigDict

from convformer.config.components import ComponentConfig
from convformer.config.fields import NonNegative, Positive, describe_field
from convformer.errors import InputError


class LossConfig(ComponentConfig):
    """A registered loss, and the keyword arguments of its class."""

    def check_class_count(self, class_count: int) -> None:
        """Raise `InputError` unless the loss suits `class_count` classes, with the background."""


class _WeightedLossConfig(LossConfig):
    model_config = ConfigDict(extra="forbid")
    class_weights: Annotated[
        list[Positive] | None, describe_field("a list of numbers above 0, or null")
    ]

    def check_class_count(self, class_count: int) -> None:
        if self.class_weights is not None and len(self.class_weights) != class_count:
            raise InputError(
                f"loss.class_weights has length {len(self.class_weights)}, but the data has "
                f"{class_count} classes. Give the background's weight, then each label's in "
                "ascending order."
            )


class _DiceCrossEntropyConfig(_WeightedLossConfig):
    dice_weight: NonNegative


class _FocalConfig(_WeightedLossConfig):
    gamma: NonNegative
    dice_weight: NonNegative


class _TverskyConfig(_WeightedLossConfig):
    alpha: Positive
    beta: Positive
    cross_entropy_weight: NonNegative


LOSS_SCHEMAS: dict[str, type[LossConfig]] = {
    "dice_cross_entropy": _DiceCrossEntropyConfig,
    "focal": _FocalConfig,
    "tversky": _TverskyConfig,
}
