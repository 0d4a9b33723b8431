"""Rendering of masks over images."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from convformer.data.intensity import CLIP_PERCENTILES
from convformer.data.labels import IGNORE_INDEX, clear_ignored_voxels
from convformer.data.scan import Scan
from convformer.runtime.files import write_atomically

# Okabe and Ito's colour-blind-safe palette.
PALETTE = ("#E69F00", "#56B4E9", "#009E73", "#CC79A7", "#D55E00", "#0072B2", "#F0E442")
_PALETTE_RGB = np.array([list(bytes.fromhex(colour[1:])) for colour in PALETTE], np.float32)
_IGNORED_RGB = (160, 160, 160)


def draw_overlay(image: np.ndarray, mask: np.ndarray, side: int = 256) -> np.ndarray:
    """Return a uint8 RGB image with each class tinted and outlined, and ignored pixels in gray.

    Args:
        image: (H, W, C) in [0, 1]. Unless C is 3, only the first channel is drawn.
        mask: (H, W) class indices.
        side: The length of the result's longer side, in pixels.
    """
    size = [max(1, round(length * side / max(mask.shape))) for length in mask.shape[::-1]]
    rgb = image if image.shape[2] == 3 else image[..., :1].repeat(3, 2)
    overlay = 255 * cv2.resize(rgb, size, interpolation=cv2.INTER_LINEAR)
    mask = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
    foreground = mask > 0
    is_edge = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))[foreground] > 0
    opacity = np.where(is_edge, 1.0, 0.25)[:, None]
    colours = _PALETTE_RGB[(mask[foreground].astype(int) - 1) % len(_PALETTE_RGB)]
    colours[mask[foreground] == IGNORE_INDEX] = _IGNORED_RGB
    overlay[foreground] += opacity * (colours - overlay[foreground])
    return overlay.round().clip(0, 255).astype(np.uint8)


def draw_scan_overlay(
    scan: Scan, mask: np.ndarray, slice_index: int, side: int = 384
) -> np.ndarray:
    """Apply `draw_overlay` to one slice of a scan, normalized to its `CLIP_PERCENTILES`.

    Args:
        scan: The scan, before preprocessing.
        mask: (slices, rows, columns) class indices on the scan's grid.
        slice_index: The slice to draw.
        side: The length of the result's longer side, in pixels.
    """
    plane = scan.pixels[slice_index]
    low, high = np.percentile(plane[::4, ::4], CLIP_PERCENTILES)
    stride = max(1, max(plane.shape[:2]) // (2 * side))  # subsample large images first, for speed
    image = ((plane[::stride, ::stride] - low) / (high - low or 1)).clip(0, 1).astype(np.float32)
    image = image if scan.is_raster else image[..., :1]
    return draw_overlay(image, mask[slice_index, ::stride, ::stride], side)


def find_max_foreground_slice(mask: np.ndarray) -> int:
    """Return the index of the slice with the most foreground, or the middle one if it has none."""
    counts = [np.count_nonzero(clear_ignored_voxels(plane)) for plane in mask]
    return int(np.argmax(counts)) if any(counts) else len(mask) // 2


def make_image_grid(images: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """Tile images of equal shape in rows of up to `columns`, padding the last row with black."""
    columns = min(columns, len(images))
    cells = [*images, *[np.zeros_like(images[0])] * (-len(images) % columns)]
    row_starts = range(0, len(cells), columns)
    return np.vstack([np.hstack(cells[start : start + columns]) for start in row_starts])


def save_png(image: np.ndarray, path: Path) -> None:
    """Write an (H, W) or (H, W, 3) array atomically, with fast compression."""
    with write_atomically(path) as temporary_path:
        Image.fromarray(image).save(temporary_path, compress_level=1)
