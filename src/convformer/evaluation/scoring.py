"""Computation of score rows from cases and their predicted masks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from convformer.data.case import Case
from convformer.data.label_scheme import ScoreTarget
from convformer.data.labels import IGNORE_INDEX, Classes, clear_ignored_voxels, convert_to_labels
from convformer.data.preprocess import Preprocessing, resize_labels
from convformer.data.scan import Scan, Source
from convformer.evaluation.batching import generate_case_batches
from convformer.evaluation.metrics import compute_class_metrics, compute_row_hausdorff
from convformer.runs.scores import Score
from convformer.runtime.parallel import map_in_threads

# The `empty` column, by whether the prediction and the ground truth have foreground.
_EMPTY_COLUMN_VALUES = {
    (False, False): "both",
    (False, True): "prediction",
    (True, False): "truth",
    (True, True): "",
}


def score_case(
    case: Case,
    source: Source,
    prediction: np.ndarray,
    ground_truth: np.ndarray,
    classes: Classes,
    preprocessing: Preprocessing,
) -> list[Score]:
    """Compute one score row for each foreground class, or for each region if the case has any.

    Args:
        case: Provides the case and patient names, and the regions.
        source: Provides the spacing and measures volumes.
        prediction: Class indices on the scan's grid, (slices, rows, columns).
        ground_truth: Class indices of the same shape. Its ignored voxels are removed from both.
        classes: Foreground class names by label.
        preprocessing: Defines the model's input grid, on which `hd_row` is computed.
    """
    if ground_truth.max() == IGNORE_INDEX:
        prediction = prediction * (ground_truth != IGNORE_INDEX)
    prediction, ground_truth = clear_ignored_voxels(prediction), clear_ignored_voxels(ground_truth)
    resampled_shape = preprocessing.compute_resampled_shape(source.scan)
    resampled_prediction, resampled_truth = (
        np.concatenate([resize_labels(plane[None], resampled_shape) for plane in mask])
        for mask in (prediction, ground_truth)
    )
    corner = preprocessing.find_covering_corner(resampled_truth)
    cropped_prediction = preprocessing.crop(resampled_prediction, corner)
    cropped_truth = preprocessing.crop(resampled_truth, corner)

    def score_target(target: ScoreTarget) -> Score:
        regions = target.select_voxels(prediction), target.select_voxels(ground_truth)
        metrics = compute_class_metrics(
            *regions, source.scan.spacing_mm, source.scan.sheared_steps_mm
        )
        # The source accounts for shear and for uneven slice steps.
        volume_ml, true_volume_ml = map(source.compute_volume_ml, regions)
        if volume_ml is not None and true_volume_ml is not None:
            metrics = metrics._replace(volume=volume_ml, true_volume=true_volume_ml)
        return Score(
            case.name,
            case.patient,
            target.label,
            target.name,
            hd_row=compute_row_hausdorff(
                target.select_voxels(cropped_prediction), target.select_voxels(cropped_truth)
            ),
            empty=_EMPTY_COLUMN_VALUES[bool(metrics.volume), bool(metrics.true_volume)],
            **metrics._asdict(),
        )

    return list(map(score_target, case.label_scheme.list_score_targets(classes)))


def release_pixels(source: Source) -> None:
    """Replace the pixels of `source` by zeros that use no memory. Scoring needs only its grid."""
    source.frames = [
        replace(scan, pixels=np.broadcast_to(np.zeros((), scan.pixels.dtype), scan.pixels.shape))
        for scan in source.frames
    ]


def evaluate_cases(
    segment_scan: Callable[[Scan], np.ndarray],
    cases: Sequence[Case],
    classes: Classes,
    preprocessing: Preprocessing,
    predictions_directory: Path | None,
) -> list[Score]:
    """Segment each case, save its mask and score it.

    Args:
        segment_scan: Maps a scan to class indices on its grid. It is called in the calling thread.
        cases: The cases to evaluate.
        classes: Foreground class names by label.
        preprocessing: Defines the model's input grid, on which `hd_row` is computed.
        predictions_directory: Receives one mask for each case; None saves no masks.

    Returns:
        The rows of `score_case`, in the order of `cases`.
    """

    def save_and_score_mask(item: tuple[Case, Source, np.ndarray]) -> list[Score]:
        case, source, prediction = item
        if predictions_directory is not None:
            source.save_masks(
                [convert_to_labels(prediction, classes)], predictions_directory, case.name, classes
            )
        release_pixels(source)
        ground_truth = case.load_ground_truth(source.scan, classes)
        return score_case(case, source, prediction, ground_truth, classes, preprocessing)

    def evaluate_batch(batch: Sequence[Case]) -> list[Score]:
        # Segmentation and scoring alternate, because each of them uses every core.
        opened_cases = list(map_in_threads(lambda case: (case, case.open()), batch))
        predictions = [(case, source, segment_scan(source.scan)) for case, source in opened_cases]
        return [row for rows in map_in_threads(save_and_score_mask, predictions) for row in rows]

    batches = generate_case_batches(cases, "scoring")
    return [score for batch in batches for score in evaluate_batch(batch)]
