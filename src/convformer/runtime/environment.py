"""The process's environment: torchrun's variables, and the versions that a run records."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
from pathlib import Path

from convformer._version import __version__

RECORDED_LIBRARIES = ("torch", "numpy", "albumentations", "scipy", "nibabel", "hydra-core")


def get_rank() -> int:
    """This process's index among torchrun's processes; 0 without torchrun."""
    return int(os.environ.get("RANK", "0"))


def get_local_rank() -> int:
    """This process's index among torchrun's processes on this machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_world_size() -> int:
    """The number of torchrun's processes; 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def get_versions() -> dict[str, str]:
    """The versions of this package, Python and `RECORDED_LIBRARIES`."""
    libraries = {name: importlib.metadata.version(name) for name in RECORDED_LIBRARIES}
    return {"convformer": __version__, "python": platform.python_version(), **libraries}


def get_git_commit() -> str | None:
    """The checkout's commit, with "-dirty" if it has changes; None outside a checkout."""
    checkout = Path(__file__).parents[3]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
    return (
        subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    )
