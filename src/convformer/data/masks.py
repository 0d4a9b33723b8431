"""Reading of mask files as class indices on the grid of their image."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from convformer.data import names
from convformer.data.class_matching import check_label_consistency, has_class_colours, match_classes
from convformer.data.formats.loading import open_file
from convformer.data.formats.slicer import open_segmentation
from convformer.data.grid import align_to_grid
from convformer.data.labels import Classes, convert_to_indices, inspect_mask_values
from convformer.data.lattice import extend_grid, move_to_grid
from convformer.data.mask_values import MaskValues
from convformer.data.scan import Scan
from convformer.errors import catch_input_error
from convformer.runtime.parallel import map_in_threads


def inspect_mask(path: Path) -> MaskValues:
    """Summarize the values in a mask file, for `infer_classes`."""
    return inspect_mask_values(open_segmentation(path) or open_file(path, as_mask=True).scan)


def load_mask(path: Path, image: Scan, classes: Classes) -> np.ndarray:
    """Return a mask file as uint8 class indices, (slices, rows, columns).

    Raises:
        InputError: If the mask is not on the grid of `image`, or has a label, colour or segment
            that is not in `classes`.
    """
    if segmentation := open_segmentation(path):
        return move_to_grid(convert_to_indices(segmentation, classes), segmentation, image)
    return convert_to_indices(align_to_grid(image, open_file(path, as_mask=True).scan), classes)


def find_common_grid(ground_truth: Scan, prediction_path: Path) -> Scan:
    """Return the `image` for `load_mask` when two masks are compared without their image.

    It is `ground_truth`, unless that is a Slicer segmentation, whose extent may be cropped.
    """
    if not (segmentation := open_segmentation(ground_truth.path)):
        return ground_truth
    if prediction := open_segmentation(prediction_path):
        return extend_grid(segmentation, prediction)
    return open_file(prediction_path, as_mask=True).scan


def check_masks_agree(paths: Iterable[Path], classes: Classes) -> None:
    """Check that palettes and segment names agree on the labels of configured `classes`.

    Files that are invalid on their own are skipped, because `load_mask` reports them.

    Raises:
        InputError: If one label has different meanings in two files.
    """

    def inspect_valid_mask(path: Path) -> MaskValues:
        values = inspect_mask(path)
        match_classes(values, classes)
        return values

    extensions: tuple[str, ...] = names.NRRD_EXTENSIONS
    if len(classes) > 1 and not has_class_colours(classes):
        extensions += names.RASTER_EXTENSIONS
    selected_paths = [path for path in paths if names.get_extension(path) in extensions]
    results = map_in_threads(
        lambda path: catch_input_error(inspect_valid_mask, path), selected_paths
    )
    check_label_consistency((mask for mask in results if isinstance(mask, MaskValues)), classes)
