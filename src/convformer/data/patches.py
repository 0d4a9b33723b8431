"""Random patches of cached slices, with foreground oversampling."""

from collections.abc import Sequence

import numpy as np

from convformer.data.cache import Cache
from convformer.data.labels import IGNORE_INDEX
from convformer.data.preprocess import crop_with_padding

DEFAULT_FOREGROUND_FRACTION = 0.5
MAX_SLICE_DISTANCE = 2
MAX_OFFSET = 0.35  # of a foreground pixel from its patch's centre, as a fraction of the side


class PatchSampler:
    """Draws patches, with the same probability for each case whatever its size.

    Args:
        cache: Holds whole resampled slices.
        case_names: The cases to draw from.
        foreground_fraction: The probability that a patch is placed on a labelled pixel, in its
            slice or in a nearby one that lacks its class. The class is drawn first, so that rare
            and small classes are seen as often as the others.
            Any other patch is placed anywhere but on ignored pixels alone.
    """

    def __init__(self, cache: Cache, case_names: Sequence[str], foreground_fraction: float) -> None:
        self.cache, self.case_names = cache, list(case_names)
        self.foreground_fraction = foreground_fraction
        # For each class index that occurs: each case that has it, with the slices that do.
        self._occurrences: dict[int, list[tuple[str, list[int]]]] = {}
        for name in case_names:
            for class_index, slice_indices in enumerate(cache.entries[name].class_slices, 1):
                if slice_indices:
                    self._occurrences.setdefault(class_index, []).append((name, slice_indices))

    def draw_patch(self, seed: Sequence[int], margin: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return a float32 image (S, S, C) and a mask (S, S), padded with zeros outside the slice.

        Args:
            seed: The only source of randomness.
            margin: Context for augmentation. S is the model's input size plus twice this.
        """
        random, size = np.random.default_rng(seed), self.cache.preprocessing.size
        if self._occurrences and random.random() < self.foreground_fraction:
            class_index = random.choice(sorted(self._occurrences))
            occurrences = self._occurrences[class_index]
            name, slice_indices = occurrences[random.integers(len(occurrences))]
            images, masks = self.cache.map_case(name)
            index, labelled_index = _draw_nearby_slice(slice_indices, len(masks), random)
            is_class = masks[labelled_index] == class_index
            center = _draw_center(is_class, random, size)
            if (masks[index][is_class] == IGNORE_INDEX).all():
                index = labelled_index
        else:
            images, masks = self.cache.map_case(random.choice(self.case_names))
            index = int(random.integers(len(masks)))
            center = random.uniform(0, masks.shape[1:])
            if masks[index, int(center[0]), int(center[1])] == IGNORE_INDEX:
                index, center = _draw_annotated_position(masks, random, size) or (index, center)
        # As in prediction, a patch stays inside its slice, or else contains it along that axis.
        slack = np.subtract(masks.shape[1:], size)
        corner = np.clip(center - size / 2, np.minimum(slack, 0), np.maximum(slack, 0))
        top, left = corner.round().astype(int) - margin
        image, mask = (
            crop_with_padding(array[index : index + 1], (top, left), (size + 2 * margin,) * 2)[0]
            for array in (images, masks)
        )
        return image.astype(np.float32), mask


def _draw_nearby_slice(
    labelled_indices: list[int], slice_count: int, random: np.random.Generator
) -> tuple[int, int]:
    """Return a slice within `MAX_SLICE_DISTANCE` of a labelled one, and the nearest labelled one.

    A structure resembles the slices just past its ends. If those were drawn less often than its
    last slices, the model would learn to extend it.
    """
    offsets = np.arange(-MAX_SLICE_DISTANCE, MAX_SLICE_DISTANCE + 1)
    candidates = np.unique(np.add.outer(labelled_indices, offsets).clip(0, slice_count - 1))
    index = int(random.choice(candidates))
    return index, min(labelled_indices, key=lambda labelled: abs(labelled - index))


def _draw_center(is_candidate: np.ndarray, random: np.random.Generator, size: int) -> np.ndarray:
    """Return the centre of a patch of side `size` that contains a random candidate pixel."""
    pixel = np.unravel_index(random.choice(np.flatnonzero(is_candidate)), is_candidate.shape)
    return np.array(pixel) + random.uniform(-MAX_OFFSET, MAX_OFFSET, 2) * size


def _draw_annotated_position(
    masks: np.ndarray, random: np.random.Generator, size: int
) -> tuple[int, np.ndarray] | None:
    """Return a slice index and a centre near a pixel that is not ignored; None if all are."""
    for index in random.permutation(len(masks)).tolist():
        if (is_annotated := masks[index] != IGNORE_INDEX).any():
            return index, _draw_center(is_annotated, random, size)
    return None
