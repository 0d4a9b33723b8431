"""Measure the attention of a trained run, for the attention figures and the collapse table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from convformer.analysis.attention_capture import AttentionCapture, capture_attention
from convformer.analysis.collapse import CollapseMetrics, create_untrained_model, measure_collapse
from convformer.data.prepare import PreparedDataset
from convformer.inference.model_bundle import ModelBundle
from convformer.models.attention import AttentionRule
from convformer.reporting.results.discovery import RunResult
from convformer.reporting.results.variant import ModelVariant
from convformer.reporting.tables.table import Number, Row
from convformer.runtime.devices import convert_to_batch

MAX_IMAGE_COUNT = 8
# The display names of the fields of `CollapseMetrics`, in field order.
COLLAPSE_METRIC_LABELS = (
    "Row similarity",
    "Layer similarity",
    "Effective rank",
    "Distance px",
    "Token similarity",
)


@dataclass(frozen=True)
class AttentionProfile:
    """The attention of one trained model. Each list has one entry for each layer.

    Attributes:
        variant: The model.
        maps: The first head's map on the first image, of shape (queries, keys).
        kernels: That map's row for the query pixel, of shape (key rows, key columns), and its
            (left, right, bottom, top) extent in input pixels.
        trained_metrics: The collapse metrics of the trained model.
        untrained_metrics: The collapse metrics of the randomly initialized model.
        distances_px: The mean attention distance, of shape (heads,).
        gaussian_widths: The "gaussian_width" diagnostic, of shape (heads,), if the rule has one.
    """

    variant: ModelVariant
    maps: list[np.ndarray]
    kernels: list[tuple[np.ndarray, tuple[float, ...]]]
    trained_metrics: list[CollapseMetrics]
    untrained_metrics: list[CollapseMetrics]
    distances_px: list[np.ndarray]
    gaussian_widths: list[np.ndarray]


def load_test_images(
    dataset: PreparedDataset,
) -> tuple[np.ndarray, np.ndarray, tuple[float, float]]:
    """Load the slice with the most foreground from up to `MAX_IMAGE_COUNT` test cases.

    Returns:
        The images, of shape (count, size, size, channels); the first image's mask; and the query
        pixel: the (row, column) of that mask's foreground pixel that is nearest to its centroid.
    """
    examples = dataset.load_examples("test", MAX_IMAGE_COUNT)
    mask = examples[0][1]
    points = np.argwhere(mask if mask.any() else mask == 0)
    row, column = points[np.square(points - points.mean(0)).sum(1).argmin()] + 0.5
    return np.stack([image for image, _ in examples]), mask, (row, column)


def measure_attention(
    variant: ModelVariant, result: RunResult, images: np.ndarray, query_pixel: tuple[float, float]
) -> AttentionProfile | None:
    """Run the best checkpoint on the images of `load_test_images`, on the CPU.

    Returns:
        The measurements, or None if the model has no attention layer.

    Raises:
        InputError: If the checkpoint cannot be loaded.
    """
    bundle = ModelBundle.load(result.run.best_path)
    batch = convert_to_batch(images, torch.device("cpu"))
    maps: list[np.ndarray] = []
    kernels: list[tuple[np.ndarray, tuple[float, ...]]] = []

    def record_layer(capture: AttentionCapture) -> None:
        weights, extent = capture.get_query_weights(*query_pixel)
        maps.append(capture.maps[capture.find_window_index(*query_pixel), 0].numpy().copy())
        kernels.append((weights[0].numpy().copy(), tuple(extent)))

    capture_attention(bundle.model, batch[0], record_layer)
    if not maps:
        return None
    trained_metrics, distances_px = measure_collapse(bundle.model, batch)
    untrained_model = create_untrained_model(bundle.spec, result.seed, batch[:4])
    untrained_metrics, _ = measure_collapse(untrained_model, batch)
    gaussian_widths = [
        widths.detach().numpy()
        for module in bundle.model.modules()
        if isinstance(module, AttentionRule)
        if (widths := module.get_diagnostics().get("gaussian_width")) is not None
    ]
    return AttentionProfile(
        variant, maps, kernels, trained_metrics, untrained_metrics, distances_px, gaussian_widths
    )


def build_collapse_rows(profiles: Sequence[AttentionProfile]) -> list[Row]:
    """Return one table row for each model and layer, with trained and untrained metrics."""
    rows = []
    for profile in profiles:
        layer_metrics = zip(profile.trained_metrics, profile.untrained_metrics, strict=True)
        for layer_number, metrics in enumerate(layer_metrics, 1):
            row: Row = {"Method": profile.variant.label}
            row["Layer"] = Number(layer_number, format_spec="d")
            for label, trained, untrained in zip(COLLAPSE_METRIC_LABELS, *metrics, strict=True):
                format_spec = ".3f" if "similarity" in label else ".1f"
                row[label] = Number(trained, format_spec=format_spec)
                row[f"{label}, untrained"] = Number(untrained, format_spec=format_spec)
            rows.append(row)
    return rows
