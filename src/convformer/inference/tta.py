"""Test-time augmentation with rotations and a zoom. Flips are omitted, as they are in training."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

TTA_TRANSFORMS = ((-12, 1.0), (12, 1.0), (0, 1.15))  # (degrees, zoom), besides the identity


def predict_with_tta(predict_batch: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Average class probabilities over the identity and `TTA_TRANSFORMS`.

    Each pixel is averaged over the transforms that keep it inside the image.

    Args:
        predict_batch: Maps (B, H, W, channels) to probabilities, (B, H, W, classes).
        images: (B, H, W, channels).

    Returns:
        Probabilities, (B, H, W, classes).
    """
    probability_sum = predict_batch(images)
    for degrees, zoom in TTA_TRANSFORMS:
        probabilities = predict_batch(_warp_images(images, degrees, zoom))
        probability_sum += _warp_images(probabilities, -degrees, 1 / zoom)
    return probability_sum / probability_sum.sum(-1, keepdim=True)


def _warp_images(images: Tensor, degrees: float, zoom: float) -> Tensor:
    """Rotate and zoom (B, H, W, C) about the centre, with zero padding."""
    cos, sin = (function(math.radians(degrees)) / zoom for function in (math.cos, math.sin))
    channels_first = images.permute(0, 3, 1, 2)
    matrix = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]], device=images.device)
    grid = F.affine_grid(matrix, [1, *channels_first.shape[1:]], align_corners=False)
    grid = grid.expand(len(images), -1, -1, -1)
    return F.grid_sample(channels_first, grid, align_corners=False).permute(0, 2, 3, 1)
