"""Dropout that draws 16 random bits per element: on a CPU, random numbers are its whole cost."""

import torch
from torch import Tensor
from torch.nn import functional as F

from convformer.ops.dispatch import is_eager_cpu


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """`F.dropout(x, probability)`. On a CPU, the probability is rounded down to 16 bits."""
    if not is_eager_cpu(x):
        return F.dropout(x, probability)
    random_bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    threshold = int(probability * 2**16)
    keep = random_bits.view(torch.int16)[: x.numel()].view(x.shape) >= threshold - 2**15
    return (x * keep.view(torch.uint8)).mul_(2**16 / (2**16 - threshold))
