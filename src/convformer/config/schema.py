"""The typed config of one run. `configs/train.yaml` holds the values and their meanings."""

from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import SerializeAsAny, model_validator

from convformer.config.components import ComponentConfig, DatasetConfig
from convformer.config.fields import (
    AutoSwitch,
    Count,
    Fraction,
    Index,
    Interval,
    NonNegative,
    OptionalFraction,
    OptionalPathText,
    PathText,
    Positive,
    Section,
    Switch,
    Text,
    describe_field,
)
from convformer.config.losses import LossConfig

ScaleName = Literal["paper", "compact", "tiny"]  # in the order of `by_scale`'s arguments
DeviceName = Annotated[
    str, describe_field("auto, cpu, cuda or cuda:N", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
]


class ScaleConfig(Section):
    """The model's size class, and the side of its square input in pixels."""

    name: ScaleName
    image_size: Count


class RecipeConfig(Section):
    """The recipe's name, and what it adds to a prediction."""

    name: Text
    tta: Switch
    largest_component: Switch


class TrainerConfig(Section):
    """Optimization and execution."""

    epochs: Count
    batch_size: Count
    learning_rate: Positive
    schedule: Literal["constant", "one_cycle", "linear", "cosine", "polynomial"]
    polynomial_power: Positive
    accumulation_steps: Count
    epoch_steps: Annotated[Count | None, describe_field("a whole number from 1, or null")]
    foreground_fraction: Annotated[
        float | None, describe_field("a number from 0 to 1, or null", ge=0, le=1)
    ]
    optimizer: Literal["adam", "adamw", "sgd"]
    momentum: Fraction
    nesterov: Switch
    weight_decay: NonNegative
    muon: Switch
    average: OptionalFraction
    device: DeviceName
    precision: Literal["auto", "float32", "bfloat16", "float16"]
    workers: Annotated[Index | Literal["auto"], describe_field("a whole number from 0, or auto")]
    graph: AutoSwitch
    triton: AutoSwitch
    compile: AutoSwitch

    @property
    def micro_batch_size(self) -> int:
        """The slices of one forward pass, over all processes."""
        return self.batch_size // self.accumulation_steps

    def count_epoch_steps(self, slice_count: int) -> int:
        """The steps of an epoch over `slice_count` training slices, without an incomplete batch."""
        return self.epoch_steps or max(1, slice_count // self.batch_size)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.muon and self.optimizer != "adam":
            raise ValueError(
                f"trainer.optimizer={self.optimizer} contradicts trainer.muon=true, which trains "
                "with Muon and Adam. Add trainer.muon=false."
            )
        if self.optimizer == "sgd" and self.nesterov and not self.momentum:
            raise ValueError("trainer.nesterov=true requires a trainer.momentum above 0.")
        if self.batch_size % self.accumulation_steps:
            raise ValueError(
                f"trainer.accumulation_steps={self.accumulation_steps} must divide "
                f"trainer.batch_size={self.batch_size}, the slices of one optimizer step."
            )
        return self


class AugmentationConfig(Section):
    """The arguments of `data.augment.Augmentation`."""

    probability: Annotated[float, describe_field("a number from 0 to 1", ge=0, le=1)]
    gamma: Interval
    rotation_degrees: NonNegative
    zoom: Interval
    shift: OptionalFraction
    contrast: Interval
    flip: Literal["none", "horizontal", "vertical", "both"]
    elastic: Annotated[float, describe_field("a number from 0 to 0.1", ge=0, le=0.1)]


class SweepConfig(Section):
    """The devices that a local sweep uses."""

    devices: Annotated[
        Annotated[list[DeviceName], describe_field("", min_length=1)] | Literal["auto"],
        describe_field("a list of devices such as [cuda:0,cuda:1], or auto"),
    ]


class BenchConfig(Section):
    """The number of timed steps, and the data set that `convformer bench` imitates."""

    steps: Count
    channels: Count
    classes: Annotated[int, describe_field("a whole number from 2 to 256", ge=2, le=256)]
    slices: Count


class RunConfig(Section):
    """All settings of one run."""

    seed: Index
    data_root: PathText
    output_root: PathText
    init_from: OptionalPathText
    score_test: Switch
    tag: Annotated[Text | None, describe_field("text, or null")]
    dataset: SerializeAsAny[DatasetConfig]
    backbone: SerializeAsAny[ComponentConfig]
    fix: SerializeAsAny[ComponentConfig]
    loss: SerializeAsAny[LossConfig]
    scale: ScaleConfig
    recipe: RecipeConfig
    trainer: TrainerConfig
    augmentation: AugmentationConfig
    sweep: SweepConfig
    bench: BenchConfig
    derived: list[str] = []  # noqa: RUF012  # see `config.derived`

    @property
    def pretrained(self) -> str | None:
        """`backbone.pretrained`, which only some backbones have."""
        return getattr(self.backbone, "pretrained", None)

    def get_plan(self) -> dict[str, Any]:
        """The values of the derived settings, by dotted key."""
        return {key: attrgetter(key)(self) for key in self.derived}

    def find_ignored_training_keys(self) -> list[str]:
        """The dotted keys that the chosen optimizer, schedule and augmentation do not read."""
        keys = []
        if self.trainer.optimizer != "sgd":
            keys += ["trainer.momentum", "trainer.nesterov"]
        if self.trainer.schedule != "polynomial":
            keys.append("trainer.polynomial_power")
        if not self.augmentation.probability:
            keys += ["augmentation.flip", "augmentation.elastic"]
        return keys
