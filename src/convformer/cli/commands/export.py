"""`convformer export`: write a run's model as ONNX."""

import argparse

from convformer.errors import InputError
from convformer.inference.export import export_onnx
from convformer.inference.model_bundle import ModelBundle
from convformer.runtime.outputs import stage_outputs


def run_command(arguments: argparse.Namespace) -> None:
    """Export the model, and print onnxruntime's relative error against PyTorch."""
    if arguments.out.suffix.lower() != ".onnx":
        raise InputError(f"--out must name a file that ends in .onnx, not {arguments.out}.")
    bundle, file_name = ModelBundle.load(arguments.run), arguments.out.name
    with stage_outputs(arguments.out.parent, [file_name]) as staging_directory:
        relative_error = export_onnx(bundle, staging_directory / file_name)
    print(f"Wrote {arguments.out}; onnxruntime agrees with PyTorch to {relative_error:.1e}")
