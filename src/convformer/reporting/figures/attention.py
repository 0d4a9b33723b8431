"""Attention figures: maps, one pixel's kernel, receptive fields and collapse metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from convformer.data.prepare import PreparedDataset
from convformer.reporting.figures.attention_profile import (
    COLLAPSE_METRIC_LABELS,
    AttentionProfile,
    load_test_images,
    measure_attention,
)
from convformer.reporting.figures.style import format_short_label, get_plot_style, hide_axes
from convformer.reporting.figures.writer import FigureWriter
from convformer.reporting.results.discovery import RunResult
from convformer.reporting.results.variant import ModelVariant

_MAX_LAYER_COUNT = 6
_MAP_PANEL_SIZE = (1.4, 1.3)


def draw_attention_figures(
    writer: FigureWriter,
    results: Mapping[ModelVariant, RunResult],
    dataset: PreparedDataset,
    shows_scans: bool,
) -> list[AttentionProfile]:
    """Measure and draw the attention of one backbone's variants.

    Args:
        writer: Saves the figures.
        results: One finished run for each variant.
        dataset: The data that the runs were tested on.
        shows_scans: Whether to draw the kernels over the scan. Otherwise they are drawn over its
            ground truth.

    Returns:
        The measurements of the variants that have attention layers.

    Raises:
        InputError: If a checkpoint cannot be loaded.
    """
    images, mask, query_pixel = load_test_images(dataset)
    profiles = [
        profile
        for variant, result in results.items()
        if (profile := measure_attention(variant, result, images, query_pixel))
    ]
    if profiles:
        _draw_maps(writer, profiles)
        _draw_kernels(writer, profiles, images[0].mean(-1) if shows_scans else mask, query_pixel)
        _draw_receptive_fields(writer, profiles)
        _draw_collapse_metrics(writer, profiles)
    return profiles


def _draw_weights(panel: Any, weights: np.ndarray, **imshow_options: Any) -> Any:
    """Map zero to white, and saturate the 0.5% of `weights` with the largest magnitude."""
    scaled_weights = weights / (np.percentile(np.abs(weights), 99.5) or 1)
    return panel.imshow(scaled_weights, cmap="RdBu_r", vmin=-1, vmax=1, **imshow_options)


def _select_layer_indices(profiles: Sequence[AttentionProfile]) -> list[int]:
    depth = min(len(profile.maps) for profile in profiles)
    return sorted({round(position) for position in np.linspace(0, depth - 1, _MAX_LAYER_COUNT)})


def _label_grid(figure: Any, axes: Any, profiles: Sequence[AttentionProfile], heatmap: Any) -> None:
    for panel, profile in zip(axes[0], profiles, strict=True):
        panel.set_title(format_short_label(profile.variant))
    for panel, layer_index in zip(axes[:, 0], _select_layer_indices(profiles), strict=True):
        panel.set_ylabel(f"Layer {layer_index + 1}")
    hide_axes(axes)
    figure.colorbar(
        heatmap, ax=axes, shrink=0.5, ticks=[-1, 0, 1], label="Weight, scaled in each panel"
    )


def _draw_maps(writer: FigureWriter, profiles: Sequence[AttentionProfile]) -> None:
    layer_indices, variant = _select_layer_indices(profiles), profiles[0].variant
    caption = (
        f"{variant.backbone_label}: the first head's attention on one test image, queries down and "
        "keys across, as in the paper's Fig. 1 and 3. Vertical stripes mean that all queries "
        "attend alike. Blue weights are negative."
    )
    name, grid_shape = f"{variant.backbone}_maps", (len(layer_indices), len(profiles))
    with writer.create_figure(name, caption, grid_shape, _MAP_PANEL_SIZE) as (figure, axes):
        for panels, layer_index in zip(axes, layer_indices, strict=True):
            for panel, profile in zip(panels, profiles, strict=True):
                heatmap = _draw_weights(panel, profile.maps[layer_index], extent=(0, 1, 1, 0))
        _label_grid(figure, axes, profiles, heatmap)


def _draw_kernels(
    writer: FigureWriter,
    profiles: Sequence[AttentionProfile],
    background: np.ndarray,
    query_pixel: tuple[float, float],
) -> None:
    layer_indices, variant = _select_layer_indices(profiles), profiles[0].variant
    size = len(background)
    caption = f"{variant.backbone_label}: what the marked pixel attends to, in the first head."
    name, grid_shape = f"{variant.backbone}_kernels", (len(layer_indices), len(profiles))
    with writer.create_figure(name, caption, grid_shape, _MAP_PANEL_SIZE) as (figure, axes):
        for panels, layer_index in zip(axes, layer_indices, strict=True):
            for panel, profile in zip(panels, profiles, strict=True):
                weights, extent = profile.kernels[layer_index]
                panel.imshow(background, cmap="gray", extent=(0, size, size, 0))
                heatmap = _draw_weights(panel, weights, extent=extent, alpha=0.65)
                panel.plot(*query_pixel[::-1], "+", color="black", markersize=6)
                panel.set(xlim=(0, size), ylim=(size, 0))
        _label_grid(figure, axes, profiles, heatmap)


def _draw_receptive_fields(writer: FigureWriter, profiles: Sequence[AttentionProfile]) -> None:
    variant, variants = profiles[0].variant, [profile.variant for profile in profiles]
    caption = (
        f"{variant.backbone_label}: the learned receptive field of each head (points) in each "
        "layer, as the mean distance to what it attends to, and as the width of ConvFormer's "
        "Gaussian."
    )
    column_count = 2 if any(profile.gaussian_widths for profile in profiles) else 1
    name = f"{variant.backbone}_fields"
    with writer.create_figure(name, caption, (1, column_count), (3.2, 2.3)) as (figure, axes):
        for index, profile in enumerate(profiles):
            x_offset = 0.6 * ((index + 0.5) / len(profiles) - 0.5)
            style = get_plot_style(profile.variant, variants) | {"linestyle": "", "markersize": 3}
            for layer_number, distances in enumerate(profile.distances_px, 1):
                label = format_short_label(profile.variant) if layer_number == 1 else None
                x_values = [layer_number + x_offset] * len(distances)
                axes[0, 0].plot(x_values, distances, label=label, **style)
            for layer_number, widths in enumerate(profile.gaussian_widths, 1):
                axes[0, 1].plot([layer_number] * len(widths), widths, **style)
        y_labels = ("Mean attention distance (px)", "Gaussian's sd / grid's side")
        for panel, y_label in zip(axes[0], y_labels, strict=False):
            panel.set(xlabel="Layer", ylabel=y_label, ylim=(0, 1.08 * panel.get_ylim()[1]))
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(loc="outside lower center", ncols=min(4, len(profiles)))


def _draw_collapse_metrics(writer: FigureWriter, profiles: Sequence[AttentionProfile]) -> None:
    variant, variants = profiles[0].variant, [profile.variant for profile in profiles]
    caption = (
        f"{variant.backbone_label}: collapse by layer, trained (solid) and untrained (dashed). "
        "Collapse is high similarity with a rank near 1. A window alone makes rows differ, so read "
        "each solid line against its dashed one."
    )
    name = f"{variant.backbone}_collapse"
    with writer.create_figure(name, caption, (2, 3), (2.2, 1.9)) as (_, axes):
        *metric_panels, legend_panel = axes.flat
        for metric_index, y_label in enumerate(COLLAPSE_METRIC_LABELS):
            panel = metric_panels[metric_index]
            for profile in profiles:
                trained = [metrics[metric_index] for metrics in profile.trained_metrics]
                untrained = [metrics[metric_index] for metrics in profile.untrained_metrics]
                layer_numbers = range(1, len(trained) + 1)
                style = get_plot_style(profile.variant, variants)
                panel.plot(layer_numbers, trained, **style)
                panel.plot(layer_numbers, untrained, "--", color=style["color"])
            panel.set(xlabel="Layer", ylabel=y_label, xlim=(0.7, len(layer_numbers) + 0.3))
            panel.set_ylim(min(0, panel.get_ylim()[0]), 1.05 if "similarity" in y_label else None)
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        handles = [
            Line2D([], [], label=format_short_label(variant), **get_plot_style(variant, variants))
            for variant in variants
        ]
        handles.append(Line2D([], [], linestyle="--", color="black", label="untrained"))
        legend_panel.legend(handles=handles, loc="center")
        legend_panel.axis("off")
