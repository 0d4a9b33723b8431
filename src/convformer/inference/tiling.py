"""Sliding-window prediction of slices of any size, with blended tiles."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from convformer.data.preprocess import crop_with_padding
from convformer.inference.slice_predictor import SlicePredictor
from convformer.inference.tta import TTA_TRANSFORMS

MIN_OVERLAP = 0.25  # of neighbouring tiles, as a fraction of their side
WEIGHT_STD = 1 / 8  # of the Gaussian that weights each tile, as a fraction of its side
CHUNK_PIXEL_COUNT = 2**21  # small slices are grouped up to this size, to fill the batches
TTA_THRESHOLD = 0.1  # the foreground probability above which a pixel gets augmented tiles


def list_tile_offsets(length: int, size: int) -> list[int]:
    """Return evenly spaced offsets of tiles that cover an axis; one centred tile if it suffices."""
    if length <= size:
        return [(length - size) // 2]
    tile_count = 1 + math.ceil((length - size) / (size * (1 - MIN_OVERLAP)))
    return np.linspace(0, length - size, tile_count).round().astype(int).tolist()


def predict_tiled(
    predictor: SlicePredictor, planes: Iterable[np.ndarray], size: int, tta: bool
) -> Iterator[np.ndarray]:
    """Yield each slice's class probabilities. Memory does not grow with the number of slices.

    Args:
        predictor: Predicts tiles.
        planes: Slices of one shape, (rows, columns, channels).
        size: The side of a tile.
        tta: Whether to use test-time augmentation wherever there may be foreground.

    Yields:
        float32, (rows, columns, classes).
    """
    remaining = iter(planes)
    for first in remaining:
        extra_count = CHUNK_PIXEL_COUNT // (first.shape[0] * first.shape[1])
        yield from _predict_chunk(
            predictor, [first, *itertools.islice(remaining, extra_count)], size, tta
        )


def _predict_chunk(
    predictor: SlicePredictor, planes: list[np.ndarray], size: int, tta: bool
) -> list[np.ndarray]:
    """Blend a grid of tiles; with `tta`, add augmented tiles centred on the grid's foreground."""
    shape = planes[0].shape[:2]
    profile = np.exp(-0.5 * (np.linspace(-0.5, 0.5, size, dtype=np.float32) / WEIGHT_STD) ** 2)
    weights = np.outer(profile, profile)[..., None]
    sums: list[np.ndarray] = []

    def add_tiles(tiles: Sequence[tuple[int, ...]], augment: bool) -> None:
        tile_weights = weights * (1 + len(TTA_TRANSFORMS) * augment)  # each pass counts equally
        for start in range(0, len(tiles), predictor.batch_size):
            batch = tiles[start : start + predictor.batch_size]
            crops = [
                crop_with_padding(planes[i][None], (top, left), (size, size))
                for i, top, left in batch
            ]
            probabilities = predictor.predict_slices(np.concatenate(crops), augment)
            if not sums:
                sums.extend(np.zeros((*shape, probabilities.shape[-1]), np.float32) for _ in planes)
            for (index, top, left), tile in zip(batch, probabilities * tile_weights, strict=True):
                region = _select_tile(sums[index], top, left, size)
                region += tile[max(-top, 0) :, max(-left, 0) :][: len(region), : region.shape[1]]

    offsets = (list_tile_offsets(length, size) for length in shape)
    add_tiles(list(itertools.product(range(len(planes)), *offsets)), augment=False)
    if tta:
        masks = (x[..., 0] < (1 - TTA_THRESHOLD) * _sum_classes(x) for x in sums)
        corners = [list_foreground_corners(mask, size) for mask in masks]
        add_tiles([(i, *corner) for i, items in enumerate(corners) for corner in items], True)
    for plane_sums in sums:
        plane_sums /= _sum_classes(plane_sums)[..., None]
    return sums


def list_foreground_corners(is_foreground: np.ndarray, size: int) -> list[tuple[int, int]]:
    """Return the (top, left) of tiles that cover a 2D mask, centred on its bounding box."""
    if not is_foreground.any():
        return []
    offsets, margin = [], round(size * MIN_OVERLAP / 2)
    for axis, length in enumerate(is_foreground.shape):
        indices = np.flatnonzero(is_foreground.any(1 - axis))
        start, stop = max(0, indices[0] - margin), min(length, indices[-1] + 1 + margin)
        centred = np.add(list_tile_offsets(stop - start, size), start)
        offsets.append(centred.clip(min(0, length - size), max(0, length - size)).tolist())
    corners = itertools.product(*offsets)
    return [(t, left) for t, left in corners if _select_tile(is_foreground, t, left, size).any()]


def _select_tile(plane: np.ndarray, top: int, left: int, size: int) -> np.ndarray:
    return plane[max(top, 0) : top + size, max(left, 0) : left + size]


def _sum_classes(values: np.ndarray) -> np.ndarray:
    """`values.sum(-1)` as a matrix product, which is several times faster on a short axis."""
    return values @ np.ones(values.shape[-1], np.float32)
