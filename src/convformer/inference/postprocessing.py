"""Connected-component postprocessing. Voxels are 26-connected: a shared corner joins them."""

from collections.abc import Collection, Iterable

import numpy as np
from scipy import ndimage

from convformer.data.labels import clear_ignored_voxels
from convformer.data.preprocess import compute_argmax

MIN_LARGEST_COMPONENT_FRACTION = 0.995


def find_connected_classes(masks: Iterable[np.ndarray]) -> list[int]:
    """Find the classes that form a single connected component.

    A class qualifies if its largest component holds at least `MIN_LARGEST_COMPONENT_FRACTION` of
    its voxels, averaged over the masks that contain the class.

    Args:
        masks: Class indices, each (slices, rows, columns). Ignored voxels join no components.

    Returns:
        The class indices, in ascending order.
    """
    fractions_by_class: dict[int, list[float]] = {}
    for mask in map(clear_ignored_voxels, masks):
        for class_index in np.unique(mask[mask > 0]).tolist():
            region = mask == class_index
            fraction = 1 - _find_minor_components(region).sum() / region.sum()
            fractions_by_class.setdefault(class_index, []).append(fraction)
    return sorted(
        class_index
        for class_index, fractions in fractions_by_class.items()
        if np.mean(fractions) >= MIN_LARGEST_COMPONENT_FRACTION
    )


def keep_largest_components(probabilities: np.ndarray, class_indices: Collection[int]) -> None:
    """Set all but the largest component of each given class to background, in place.

    Args:
        probabilities: (slices, rows, columns, classes), with the background at index 0.
        class_indices: The classes to process.
    """
    if class_indices:
        mask = compute_argmax(np.moveaxis(probabilities, -1, 0))
        probabilities[find_minor_voxels(mask, class_indices)] = np.eye(probabilities.shape[-1])[0]


def find_minor_voxels(mask: np.ndarray, class_indices: Collection[int]) -> np.ndarray:
    """Return the voxels of the given classes that lie outside their class's largest component."""
    is_minor = np.zeros(mask.shape, bool)
    for index in class_indices:
        is_minor |= _find_minor_components(mask == index)
    return is_minor


def _find_minor_components(region: np.ndarray) -> np.ndarray:
    """Return the voxels of a boolean volume that lie outside its largest component."""
    is_minor = np.zeros_like(region)
    for box in ndimage.find_objects(region.view(np.uint8)):  # one bounding box, or none if empty
        components, _ = ndimage.label(region[box], np.ones((3, 3, 3)))
        largest_component = np.bincount(components[region[box]]).argmax()
        is_minor[box] = region[box] & (components != largest_component)
    return is_minor
