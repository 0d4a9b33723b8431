"""The public function that scores label arrays, for use outside the commands."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from convformer.data.scan import format_shape
from convformer.errors import InputError
from convformer.evaluation.metrics import ClassMetrics, compute_class_metrics


def compute_metrics(
    prediction: Any,
    ground_truth: Any,
    spacing_mm: Sequence[float] | None = None,
    *,
    labels: Iterable[int] | None = None,
) -> dict[int, ClassMetrics]:
    """Compute the metrics of `scores.csv` for one case.

    Args:
        prediction: Integer labels, as a 2D or 3D array or tensor without batch or channel axes.
            0 is the background, and a boolean mask has the label 1.
        ground_truth: Labels of the same shape.
        spacing_mm: The voxel size along each axis, in the arrays' axis order. In 2D, volumes
            assume a thickness of 1 mm. If None, the arrays are scored as raster images, (rows,
            columns) or (slices, rows, columns), with distances in pixels of a 256×256 grid.
        labels: The labels to score; by default, the nonzero labels of either array.

    Returns:
        The metrics of each label, in ascending order.

    Raises:
        InputError: If an array does not hold labels, or the shapes or the spacing do not match.
    """
    prediction, predicted_labels = _convert_label_array(prediction, "prediction")
    ground_truth, true_labels = _convert_label_array(ground_truth, "ground_truth")
    if prediction.shape != ground_truth.shape:
        raise InputError(
            f"prediction has shape {format_shape(prediction.shape)} and ground_truth has shape "
            f"{format_shape(ground_truth.shape)}. Resample them to the same grid."
        )
    spacing = None if spacing_mm is None else _convert_spacing(spacing_mm, prediction.ndim)
    if prediction.ndim == 2:
        prediction, ground_truth = prediction[None], ground_truth[None]
        spacing = spacing and [1.0, *spacing]
    elif spacing or 1 in prediction.shape:
        slice_axis = _find_slice_axis(prediction.shape, spacing or [1, 1, 1])
        axes = [slice_axis, *(axis for axis in range(3) if axis != slice_axis)]
        prediction, ground_truth = prediction.transpose(axes), ground_truth.transpose(axes)
        spacing = spacing and [spacing[axis] for axis in axes]
    selected_labels = (predicted_labels | true_labels) - {0} if labels is None else labels
    return {
        label: compute_class_metrics(prediction == label, ground_truth == label, spacing)
        for label in sorted(map(int, selected_labels))
    }


def _convert_label_array(value: Any, parameter_name: str) -> tuple[np.ndarray, set[int]]:
    """Return `value` as an array, and its distinct values."""
    if hasattr(value, "detach"):  # a tensor, on any device; NumPy has no bfloat16
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    array = np.asarray(value)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise InputError(
            f"{parameter_name} has shape {array.shape} and dtype {array.dtype}, expected a 2D or "
            "3D array of labels. Pass one case, without batch or channel axes."
        )
    values = np.unique(array).astype(float).tolist()
    if invalid := [value for value in values if value < 0 or not value.is_integer()]:
        raise InputError(
            f"{parameter_name} has the value {invalid[0]:g}, but labels must be non-negative "
            "integers. Take the argmax of logits or probabilities first."
        )
    return array, set(map(int, values))


def _convert_spacing(spacing_mm: Sequence[float], axis_count: int) -> list[float]:
    spacing = np.asarray(spacing_mm, float)
    if spacing.shape != (axis_count,) or not (np.isfinite(spacing) & (spacing > 0)).all():
        raise InputError(
            f"spacing_mm={spacing_mm} must have {axis_count} positive numbers, one for each axis."
        )
    return [float(f"{step:.6g}") for step in spacing]  # as a file's spacing is rounded


def _find_slice_axis(shape: tuple[int, ...], spacing: Sequence[float]) -> int:
    """Return an axis of length 1, or else one that leaves square pixels, which are faster."""
    if 1 in shape:
        return shape.index(1)
    return next((axis for axis in range(3) if spacing[axis - 1] == spacing[axis - 2]), 0)
