"""A model together with the metadata needed for prediction, as stored in `best.pt`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from convformer.data.datasets import acdc
from convformer.data.labels import Classes, parse_classes
from convformer.data.preprocess import Preprocessing
from convformer.errors import InputError, summarize_exception
from convformer.inference.slice_predictor import SlicePredictor
from convformer.models.build import ModelSpec, build_model
from convformer.models.seam import Backbone
from convformer.runs.checkpoints import load_checkpoint
from convformer.runs.directory import Run

Metadata = TypeVar("Metadata", bound=BaseModel)


@dataclass(frozen=True)
class InferenceOptions:
    """The recipe's prediction settings, stored under the checkpoint key `finishing`.

    Attributes:
        tta: Whether to use test-time augmentation.
        one_piece: The indices of the classes that keep only their largest connected component.
        channel_names: The modality of each channel, if known, for files such as `name_flair`.
    """

    tta: bool = False
    one_piece: list[int] = field(default_factory=list)
    channel_names: list[str] = field(default_factory=list)


class _CheckpointMetadata(BaseModel):
    """The checkpoint entries that describe a bundle. An unknown field in one is an error."""

    model_config = ConfigDict(extra="forbid")

    spec: ModelSpec
    preprocessing: dict[str, Any]  # validated by `parse_preprocessing`
    classes: Any  # validated by `parse_classes`
    finishing: InferenceOptions = Field(default_factory=InferenceOptions)  # optional in format 1


class _PreprocessingMetadata(BaseModel):
    model_config = ConfigDict(extra="forbid")

    preprocessing: Preprocessing


@dataclass(frozen=True)
class ModelBundle:
    """A model and everything else that prediction needs.

    Attributes:
        model: The network.
        spec: The arguments that rebuild `model`.
        preprocessing: The mapping from a scan to the model's input.
        classes: Foreground class names by label.
        inference_options: Test-time augmentation and postprocessing settings.
    """

    model: Backbone
    spec: ModelSpec
    preprocessing: Preprocessing
    classes: Classes
    inference_options: InferenceOptions = field(default_factory=InferenceOptions)

    @classmethod
    def load(cls, path: Path, device: torch.device | str = "cpu") -> "ModelBundle":
        """Load a checkpoint, or a run directory's `best.pt`, in eval mode and channels-last.

        Raises:
            InputError: If the checkpoint is unreadable, its metadata is invalid, it names an
                unregistered component, or its weights do not match its model.
        """
        checkpoint = load_checkpoint(path)
        keys = checkpoint.keys() & _CheckpointMetadata.model_fields.keys()
        metadata = _validate_metadata(_CheckpointMetadata, {k: checkpoint[k] for k in keys}, path)
        try:
            model = build_model(metadata.spec)
            model.load_state_dict(checkpoint["weights"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{path} does not match the model that its spec describes "
                f"({summarize_exception(error)}). Copy it again."
            ) from error
        classes = parse_classes(metadata.classes)
        preprocessing = parse_preprocessing(metadata.preprocessing, classes, path)
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return cls(model.eval(), metadata.spec, preprocessing, classes, metadata.finishing)

    def create_slice_predictor(self) -> SlicePredictor:
        """Return a predictor of slices, which does not follow later changes to the weights."""
        return SlicePredictor.for_constant_weights(self.model, self.spec.image_size)

    def to_checkpoint(self) -> dict[str, Any]:
        """Return the bundle as plain data and tensors, for `save_checkpoint`."""
        return {
            "spec": asdict(self.spec),
            "preprocessing": asdict(self.preprocessing),
            "classes": self.classes,
            "finishing": asdict(self.inference_options),
            "weights": self.model.state_dict(),
        }

    @property
    def device(self) -> torch.device:
        """The device of the model's parameters."""
        return next(self.model.parameters()).device


def parse_preprocessing(stored: dict[str, Any], classes: Classes, path: Path) -> Preprocessing:
    """Validate the preprocessing that the checkpoint, run or exported model at `path` stores.

    Version 0.1.0 stored no orientation. Its ACDC models were trained on slices as displayed.

    Raises:
        InputError: If a field is invalid.
    """
    if "orientation" not in stored:
        record = Run(path if path.is_dir() else path.parent).read_record()
        is_other_data = record and record.settings["dataset"]["name"] not in ("acdc", "phantom")
        if classes == acdc.CLASSES and stored.get("spacing_mm") and not is_other_data:
            stored = stored | {"orientation": "display"}
    return _validate_metadata(_PreprocessingMetadata, {"preprocessing": stored}, path).preprocessing


def _validate_metadata(schema: type[Metadata], values: dict[str, Any], path: Path) -> Metadata:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise InputError(
            f"{path} has invalid metadata ({key}: {first_error['msg']}). Copy it again."
        ) from error
