"""`convformer predict`: write masks for new scans."""

import argparse

from convformer.errors import DataErrors
from convformer.inference.predictor import load
from convformer.runtime.devices import reuse_freed_memory


def run_command(arguments: argparse.Namespace) -> None:
    """Predict every valid input, then raise `DataErrors` for the inputs that failed."""
    reuse_freed_memory()
    predictor = load(*arguments.runs, device=arguments.device, tta=arguments.tta)
    error_messages = predictor.predict_files(
        arguments.input, arguments.out, arguments.probabilities, arguments.format
    )
    if error_messages:
        raise DataErrors(error_messages, max_shown=None)
