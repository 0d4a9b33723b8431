"""Selecting the device, and preparing a process for it."""

import ctypes
import platform

import numpy as np
import torch
from torch import Tensor

from convformer.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's malloc.h


def count_usable_gpus() -> int:
    """With a driver that is too old, `torch.cuda.device_count` still counts the GPUs."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def select_device(name: str) -> torch.device:
    """Resolve auto, cpu, cuda or cuda:N, or raise `InputError` if that device is not usable."""
    if name == "auto":
        return torch.device("cuda" if count_usable_gpus() else "cpu")
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (not index or index.isdecimal())):
        raise InputError(f"The device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cuda" and int(index or 0) >= count_usable_gpus():
        raise InputError(
            f"There is no device {name}: PyTorch {torch.__version__} can use "
            f"{count_usable_gpus()} GPUs. Use cpu, or a PyTorch build that matches the driver."
        )
    return torch.device(name)


def describe_device(device: torch.device) -> str:
    """The GPU's name, or the CPU's architecture and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def reuse_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, which must zero them for every step.

    This affects the whole process, so commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never


def convert_to_batch(images: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """(B, H, W, C) -> (B, C, H, W) on the device, still channels last in memory."""
    return torch.as_tensor(images).to(device, non_blocking=True).permute(0, 3, 1, 2)
