"""An exported ONNX file as a member of a `Predictor`."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from convformer.data.labels import Classes, parse_classes
from convformer.data.preprocess import Preprocessing
from convformer.errors import InputError, summarize_exception
from convformer.inference.model_bundle import InferenceOptions, parse_preprocessing
from convformer.inference.slice_predictor import SlicePredictor

INSTALL_HINT = "Run: pip install onnx onnxruntime onnxscript"


class OnnxModule(nn.Module):
    """Runs an exported model on the CPU: images (B, C, H, W) -> logits (B, classes, H, W).

    Raises:
        InputError: If onnxruntime is not installed, or cannot load `path`.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        try:
            import onnxruntime
        except ImportError as error:
            raise InputError(f"{error}. {INSTALL_HINT}") from None
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise InputError(
                f"{path} cannot be loaded ({summarize_exception(error)}). Export it again."
            ) from error

    @override
    def forward(self, image: Tensor) -> Tensor:
        (logits,) = self.session.run(None, {"image": image.contiguous().numpy()})
        return torch.from_numpy(logits)


@dataclass(frozen=True)
class OnnxBundle:
    """The counterpart of `ModelBundle` for a file that `export_onnx` wrote."""

    model: OnnxModule
    preprocessing: Preprocessing
    classes: Classes
    inference_options: InferenceOptions

    def create_slice_predictor(self) -> SlicePredictor:
        """Return the predictor of this model's slices."""
        return SlicePredictor(self.model, self.preprocessing.size, "float32", graph=False)


def load_onnx_bundle(path: Path) -> OnnxBundle:
    """Load an exported model with its metadata.

    Raises:
        InputError: If the file is unreadable, or `convformer export` did not write it.
    """
    model = OnnxModule(path)
    stored = model.session.get_modelmeta().custom_metadata_map

    def read_metadata(key: str) -> Any:
        return json.loads(stored[key])

    try:
        classes = parse_classes(read_metadata("classes"))
        preprocessing = parse_preprocessing(read_metadata("preprocessing"), classes, path)
        options = InferenceOptions(**read_metadata("finishing") if "finishing" in stored else {})
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} lacks the metadata that `convformer export` writes "
            f"({summarize_exception(error)}). Export the run again."
        ) from error
    return OnnxBundle(model, preprocessing, classes, options)
