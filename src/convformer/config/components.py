"""The settings of each built-in data set, backbone and fix. A plugin's keys pass through."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, model_validator

from convformer.config.fields import (
    Count,
    Counts,
    Fraction,
    Index,
    NonNegative,
    OptionalPathText,
    OptionalPositive,
    PathText,
    Positive,
    Section,
    Switch,
    Text,
    describe_counts,
    describe_field,
    require_condition,
)

_Window = Annotated[list[float], require_condition(lambda pair: len(pair) == 2 and pair[1] > 0)]
_WeightSource = Annotated[Text | None, describe_field("a name in timm, a file, or null")]
_ChannelNormalization = Literal["percentile", "zscore", "ct"] | _Window


class ComponentConfig(Section):
    """A registered name, and the keyword arguments of its class."""

    model_config = ConfigDict(extra="allow")
    name: Text


class _BuiltIn(ComponentConfig):
    model_config = ConfigDict(extra="forbid")


class DatasetConfig(ComponentConfig):
    """The keys that every data set has."""

    root: PathText
    split_seed: Index
    split_file: OptionalPathText
    fold: Annotated[
        Index | Literal["all"] | None, describe_field("a whole number from 0, all, or null")
    ]
    folds: Count
    spacing_mm: OptionalPositive
    window: Annotated[
        _Window | None, describe_field("[level, width] with a width above 0, or null")
    ]
    # These have defaults because the stored configs of format 1 lack them.
    normalization: Annotated[
        _ChannelNormalization | list[_ChannelNormalization] | None,
        describe_field("percentile, zscore, ct or [level, width], a list of these, or null"),
    ] = None
    patches: Switch = False
    downsampling: Positive = 1

    @property
    def has_fold_file(self) -> bool:
        """Whether `split_file` is nnU-Net's `splits_final.json` rather than a CSV."""
        return str(self.split_file).lower().endswith(".json")

    @model_validator(mode="after")
    def _check_preprocessing(self) -> Self:
        if self.window and self.normalization:
            raise ValueError("dataset.normalization needs dataset.window=null.")
        if self.downsampling != 1 and (self.spacing_mm or not self.patches):
            raise ValueError(
                "dataset.downsampling needs dataset.patches=true and dataset.spacing_mm=null."
            )
        return self

    @model_validator(mode="after")
    def _check_fold(self) -> Self:
        if isinstance(self.fold, int) and (self.folds < 2 or self.fold >= self.folds):
            raise ValueError(
                f"dataset.fold={self.fold} must be below dataset.folds={self.folds}, "
                "which must be at least 2."
            )
        return self


class _AcdcConfig(DatasetConfig):
    model_config = ConfigDict(extra="forbid")
    official_test: Switch


class _PhantomConfig(_AcdcConfig):
    patients: Count


class _LabeledConfig(DatasetConfig):
    model_config = ConfigDict(extra="forbid")
    classes: Any  # `data.labels` parses it, as it does the labels of a dataset.json


class _FolderConfig(_LabeledConfig):
    patient_pattern: Annotated[str | None, describe_field("a regular expression, or null")]


class _EncoderConfig(_BuiltIn):
    dim: Count
    depth: Count
    heads: Count
    head_dim: Count
    mlp_dim: Count


class _PatchEncoderConfig(_EncoderConfig):
    pooling_width: Count
    dropout: Fraction


class _SetrConfig(_PatchEncoderConfig):
    patch_size: Count
    decoder_width: Count


class _TransUnetConfig(_EncoderConfig):
    width: Annotated[int, describe_field("an even number from 2", ge=2, multiple_of=2)]
    blocks: Annotated[list[Count], describe_counts(3)]
    decoder_widths: Annotated[list[Count], describe_counts(5)]
    embedding_dropout: Fraction


class _TransFuseConfig(_PatchEncoderConfig):
    width: Count
    blocks: Annotated[list[Count], describe_counts(3)]
    branch_dropout: Fraction
    head_weights: Annotated[
        list[NonNegative], describe_field("a list of 3 numbers from 0", min_length=3, max_length=3)
    ]


class _FatNetConfig(_PatchEncoderConfig):
    pretrained: _WeightSource
    width: Count
    blocks: Annotated[list[Count], describe_counts(4)]
    adaptations: Annotated[list[Count], describe_counts(3)]
    head_width: Count


class _PatcherConfig(_BuiltIn):
    window: Annotated[int, describe_field("a multiple of 8 from 8", ge=8, multiple_of=8)]
    dims: Counts
    depths: Counts
    heads: Counts
    reductions: Counts
    decoder_width: Count
    drop_path: Fraction
    dropout: Fraction
    quick_start: Switch
    gate_limit: OptionalPositive = None

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        for key in ("depths", "heads", "reductions"):
            if len(values := getattr(self, key)) != len(self.dims):
                raise ValueError(
                    f"backbone.{key} must have {len(self.dims)} entries, as backbone.dims has, "
                    f"not {values}."
                )
        if any(dim % head_count for dim, head_count in zip(self.dims, self.heads, strict=True)):
            raise ValueError(f"backbone.heads must divide {self.dims}, not be {self.heads}.")
        if max(self.reductions) > (side := self.window * 3 // 4):
            raise ValueError(f"backbone.reductions must be at most {side}, not {self.reductions}.")
        return self


class _HourglassConfig(_EncoderConfig):
    widths: Counts
    # These have defaults because the stored configs of format 1 lack them.
    timm_encoder: Annotated[Text | None, describe_field("a name in timm, or null")] = None
    pretrained: _WeightSource = None


class _UnetConfig(_BuiltIn):
    widths: Counts


class _NoFixConfig(_BuiltIn):
    pooling: Switch


class _LayerScaleConfig(_BuiltIn):
    initial_gain: Annotated[float, describe_field("a number")]


class _RefinerConfig(_BuiltIn):
    expansion: Count


class _ConvFormerConfig(_BuiltIn):
    alpha: Annotated[float, describe_field("a number above 0.003", gt=0.003)]
    window: Literal["gaussian", "unnormalised", "none"]
    projection: Annotated[
        int, describe_field("an odd number from 1", ge=1), require_condition(lambda n: n % 2)
    ]


PLUGIN_SCHEMAS = {"dataset": DatasetConfig, "backbone": ComponentConfig, "fix": ComponentConfig}
BUILT_IN_SCHEMAS: dict[tuple[str, str], type[ComponentConfig]] = {
    ("dataset", "acdc"): _AcdcConfig,
    ("dataset", "phantom"): _PhantomConfig,
    ("dataset", "isic"): _LabeledConfig,
    ("dataset", "ich"): _LabeledConfig,
    ("dataset", "folder"): _FolderConfig,
    ("backbone", "setr"): _SetrConfig,
    ("backbone", "transunet"): _TransUnetConfig,
    ("backbone", "transfuse"): _TransFuseConfig,
    ("backbone", "fatnet"): _FatNetConfig,
    ("backbone", "patcher"): _PatcherConfig,
    ("backbone", "hourglass"): _HourglassConfig,
    ("backbone", "unet"): _UnetConfig,
    ("fix", "none"): _NoFixConfig,
    ("fix", "identity"): _BuiltIn,
    ("fix", "reattention"): _BuiltIn,
    ("fix", "layerscale"): _LayerScaleConfig,
    ("fix", "refiner"): _RefinerConfig,
    ("fix", "convformer"): _ConvFormerConfig,
}


def find_ignored_keys(
    backbone: ComponentConfig, fix: ComponentConfig, uses_encoder: bool = True
) -> list[str]:
    """The dotted keys whose values do not affect this model. Some may be absent from its config.

    Args:
        backbone: The backbone's settings.
        fix: The fix's settings.
        uses_encoder: False for a plugin backbone that never calls `Fix.encoder`.
    """
    keys = []
    is_convformer = isinstance(fix, _ConvFormerConfig)
    if isinstance(fix, _BuiltIn) and (isinstance(backbone, _PatcherConfig) or not uses_encoder):
        keys += ["fix.projection", "fix.pooling"]
    if isinstance(fix, _ConvFormerConfig) and fix.window == "none":
        keys.append("fix.alpha")
    if isinstance(backbone, _EncoderConfig) and isinstance(fix, _BuiltIn):
        if is_convformer:
            keys += ["backbone.dropout", "backbone.embedding_dropout"]
        elif not (isinstance(fix, _NoFixConfig) and fix.pooling):
            keys.append("backbone.pooling_width")
    if isinstance(backbone, _HourglassConfig) and not backbone.timm_encoder:
        keys.append("backbone.pretrained")
    if fix.name == "identity" and isinstance(backbone, _EncoderConfig):
        keys += [f"backbone.{key}" for key in ("depth", "heads", "head_dim", "mlp_dim")]
    return keys
