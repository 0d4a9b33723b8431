"""Checkpoint files. They hold only tensors and plain data, so loading one executes no code."""

from pathlib import Path
from typing import Any

import torch

from convformer.errors import InputError
from convformer.runtime.files import write_atomically

CHECKPOINT_FORMAT_VERSION = 1


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """Write `contents` and the format version, atomically.

    Raises:
        OSError: If the write fails. An existing file at `path` is then unchanged.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save({"format": CHECKPOINT_FORMAT_VERSION, **contents}, file)
        except RuntimeError as error:  # torch raises RuntimeError for a failed write
            raise OSError(f"Cannot write {path}. Check the free disk space.") from error


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint file, or a run directory's `best.pt`, onto the CPU.

    Raises:
        InputError: If the file is missing, is not a valid checkpoint or has a newer format.
    """
    path = path / "best.pt" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a trained run's directory or its best.pt.")
    try:
        contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        has_newer_format = contents["format"] > CHECKPOINT_FORMAT_VERSION
    except Exception as error:  # the archive reader and the unpickler raise many exception types
        raise InputError(
            f"{path} is damaged, or is not a convformer checkpoint. Copy it again."
        ) from error
    if has_newer_format:
        raise InputError(f"{path} has format {contents['format']}. Upgrade convformer to read it.")
    return contents
