"""The paper's four augmentations, and optional shifts, flips and elastic deformation."""

import os
from collections.abc import Sequence
from random import Random
from typing import Any

import cv2
import numpy as np

from convformer.data.preprocess import LUMA_WEIGHTS, resample_labels_by_area

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # otherwise the import checks PyPI for updates
import albumentations as A

ELASTIC_GRID_SIZE = 5  # control points along each side
FLIP_TYPES = {
    "none": [],
    "horizontal": [A.HorizontalFlip],
    "vertical": [A.VerticalFlip],
    "both": [A.HorizontalFlip, A.VerticalFlip],
}


class _RandomGamma(A.ImageOnlyTransform):
    """x ← x^(1/g) with g uniform in `limits`. `A.RandomGamma` samples the exponent instead."""

    def __init__(self, limits: Sequence[float], p: float) -> None:
        super().__init__(p=p)
        self.limits = limits

    def apply(self, image: np.ndarray, **params: object) -> np.ndarray:
        corrected: np.ndarray = image ** (1 / self.py_random.uniform(*self.limits))
        return corrected


class _RandomContrast(_RandomGamma):
    """Scales intensities about the mean. Unlike `A.ColorJitter`, it takes any channel count."""

    def apply(self, image: np.ndarray, **params: object) -> np.ndarray:
        mean = (image @ LUMA_WEIGHTS).mean() if image.shape[2] == 3 else image.mean((0, 1))
        scaled: np.ndarray = mean + self.py_random.uniform(*self.limits) * (image - mean)
        return scaled.clip(0, 1)


class _RandomZoom(A.DualTransform):
    """A random zoom and crop as one affine warp, so that image and mask stay aligned."""

    def __init__(self, limits: Sequence[float], p: float) -> None:
        super().__init__(p=p)
        self.limits = limits

    def get_params(self) -> dict[str, object]:
        random = self.py_random
        return {"zoom": random.uniform(*self.limits), "anchor": (random.random(), random.random())}

    def apply(
        self, image: np.ndarray, zoom: float, anchor: Sequence[float], **params: object
    ) -> np.ndarray:
        size = image.shape[1::-1]
        shift = (zoom - 1) * (0.5 - np.multiply(anchor, size))
        matrix = np.column_stack([zoom * np.eye(2), shift])
        flags = cv2.INTER_NEAREST if image.dtype == np.uint8 else cv2.INTER_LINEAR
        zoomed = cv2.warpAffine(image, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return zoomed.reshape(image.shape)


class _Warp(A.DualTransform):
    """A spatial transform whose masks are resampled by area, through the image's `apply`."""

    def apply_to_mask(self, mask: np.ndarray, **params: Any) -> np.ndarray:
        return resample_labels_by_area(mask, lambda indicator: self.apply(indicator, **params))


class _RandomAffine(_Warp):
    """Rotation, zoom and shift with a single interpolation."""

    def __init__(self, degrees: float, zoom: Sequence[float], shift: float, p: float) -> None:
        super().__init__(p=p)
        self.limits = [(-degrees, degrees), zoom, (-shift, shift), (-shift, shift)]

    def get_params(self) -> dict[str, object]:
        return {"samples": [self.py_random.uniform(*limits) for limits in self.limits]}

    def apply(self, image: np.ndarray, samples: Sequence[float], **params: object) -> np.ndarray:
        (degrees, zoom, *shift), (height, width) = samples, image.shape[:2]
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, zoom)
        matrix[:, 2] += np.multiply(shift, (width, height))
        return cv2.warpAffine(image, matrix, (width, height)).reshape(image.shape)


class _RandomElastic(_Warp):
    """Uniform displacements of a coarse grid, interpolated bicubically.

    `A.ElasticTransform` blurs noise at full resolution, so its strength depends on the image size.
    """

    def __init__(self, max_displacement: float, p: float) -> None:
        super().__init__(p=p)
        self.max_displacement = max_displacement

    def get_params_dependent_on_data(
        self, params: dict[str, Any], data: dict[str, Any]
    ) -> dict[str, object]:
        height, width = params["shape"][:2]
        grids = self.random_generator.uniform(-1, 1, (2, ELASTIC_GRID_SIZE, ELASTIC_GRID_SIZE))
        x_offsets, y_offsets = (
            cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC)
            for grid in (self.max_displacement * grids).astype(np.float32)
        )
        rows, columns = np.indices((height, width), np.float32, sparse=True)
        return {"x": columns + width * x_offsets, "y": rows + height * y_offsets}

    def apply(
        self, image: np.ndarray, x: np.ndarray, y: np.ndarray, **params: object
    ) -> np.ndarray:
        warped = cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return warped.reshape(image.shape)


class Augmentation:
    """Random gamma, flips, elastic deformation, rotation, zoom and contrast, applied in that order.

    Args:
        probability: The probability of each transform, sampled independently.
        gamma: The range of g in x^(1/g).
        rotation_degrees: The maximum rotation in either direction.
        zoom: The range of the zoom factor.
        contrast: The range of the contrast factor.
        shift: The maximum translation, as a fraction of the image size. Unless it is None,
            rotation, zoom and translation form a single transform.
        flip: A key of `FLIP_TYPES`. Each flip has at most the probability 0.5, at which both
            orientations are equally frequent.
        elastic: The maximum displacement of a control point along each axis, as a fraction of the
            image size. 0 disables the deformation.
    """

    def __init__(
        self,
        probability: float,
        gamma: Sequence[float],
        rotation_degrees: float,
        zoom: Sequence[float],
        contrast: Sequence[float],
        shift: float | None = None,
        flip: str = "none",
        elastic: float = 0,
    ) -> None:
        p, degrees = probability, rotation_degrees
        spatial_transforms = [flip_type(p=min(p, 0.5)) for flip_type in FLIP_TYPES[flip]]
        if elastic:
            spatial_transforms.append(_RandomElastic(elastic, p))
        spatial_transforms += (
            [A.Rotate((-degrees, degrees), p=p), _RandomZoom(zoom, p)]
            if shift is None
            else [_RandomAffine(degrees, zoom, shift, p)]
        )
        self._pipeline = A.Compose(
            [_RandomGamma(gamma, p), *spatial_transforms, _RandomContrast(contrast, p)]
        )

    def __call__(
        self, image: np.ndarray, mask: np.ndarray, seed: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the augmented image and mask.

        Args:
            image: (H, W, C) float32 in [0, 1].
            mask: (H, W) uint8 class indices.
            seed: The only source of randomness.
        """
        generator = np.random.default_rng(seed)
        # The transforms share one generator, so that their samples are independent.
        self._pipeline.set_random_state(generator, Random(int(generator.integers(2**63))))
        result = self._pipeline(image=image, mask=mask)
        return result["image"], result["mask"]
