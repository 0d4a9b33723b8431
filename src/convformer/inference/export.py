"""Export of a trained model to ONNX."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from convformer.errors import InputError
from convformer.inference.model_bundle import ModelBundle
from convformer.inference.onnx_bundle import INSTALL_HINT, OnnxModule
from convformer.runtime.files import write_atomically

MAX_RELATIVE_ERROR = 1e-3


def export_onnx(bundle: ModelBundle, path: Path) -> float:
    """Write a CPU model as ONNX, with its classes and prediction settings as metadata.

    The graph maps `image`, (batch, channels, size, size), to `logits`, (batch, classes, size,
    size). The batch size is dynamic.

    Returns:
        The relative L2 error of onnxruntime's logits against PyTorch's, on random images.

    Raises:
        InputError: If the `export` extra is not installed, or the error exceeds
            `MAX_RELATIVE_ERROR`. No file is written.
    """
    if find_spec("onnxscript") is None:
        raise InputError(f"No module named 'onnxscript'. {INSTALL_HINT}")
    spec = bundle.spec
    model = bundle.model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    images = torch.rand(3, spec.channels, spec.image_size, spec.image_size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            model,
            (images[:2],),  # the comparison below uses another batch size
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
        expected = model(images).numpy()
    assert program is not None
    checkpoint = bundle.to_checkpoint()
    for key in ("classes", "preprocessing", "finishing"):
        program.model.metadata_props[key] = json.dumps(checkpoint[key])
    with write_atomically(path) as temporary_path:
        program.save(temporary_path, external_data=False)
        actual = OnnxModule(temporary_path)(images).numpy()
        relative_error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        if not relative_error <= MAX_RELATIVE_ERROR:  # also true for NaN
            raise InputError(
                f"onnxruntime differs from PyTorch by a relative error of {relative_error:.1e}, "
                f"above the limit of {MAX_RELATIVE_ERROR:.0e}. {path.name} was not written."
            )
    return relative_error
