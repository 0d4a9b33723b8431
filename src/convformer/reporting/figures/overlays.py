"""Mask overlays of the best, the median and the worst test case, for each fix."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from matplotlib.patches import Patch

from convformer.data.labels import clear_ignored_voxels
from convformer.data.masks import load_mask
from convformer.data.overlay import (
    PALETTE,
    draw_overlay,
    draw_scan_overlay,
    find_max_foreground_slice,
)
from convformer.data.prepare import PreparedDataset
from convformer.reporting.figures.style import format_short_label, hide_axes
from convformer.reporting.figures.writer import FigureWriter
from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results.discovery import RunResult
from convformer.reporting.results.variant import ModelVariant
from convformer.runs.scores import compute_defined_mean

_OVERLAY_SIZE_PX = 768
_MIN_CROP_SIZE_PX = 128
_TRUE_REGION_GRAY = 0.45
_PANEL_CHARACTER_COUNT = 20  # of legend text that fits under one panel


def draw_overlays(
    writer: FigureWriter,
    results: Mapping[ModelVariant, RunResult],
    dataset: PreparedDataset,
    pseudonymizer: Pseudonymizer,
    shows_scans: bool,
) -> None:
    """Draw three test cases with their ground truth and each variant's prediction.

    Args:
        writer: Saves the figure.
        results: One finished run for each variant of one backbone, all with the same test cases.
            The cases are ranked by the Dice of the last one.
        dataset: The data that the runs were tested on.
        pseudonymizer: Replaces the case names.
        shows_scans: Whether to draw the masks over the scan. Otherwise they are drawn over the
            ground truth's foreground in gray, and no pixel of the scan is used.

    Raises:
        InputError: If a scan or a predicted mask cannot be read.
    """
    dice_by_run = [_compute_case_dice(result) for result in results.values()]
    ranking_variant, ranking_dice = list(results)[-1], dice_by_run[-1]
    ranked_names = [name for name, dice in ranking_dice.items() if not math.isnan(dice)]
    ranked_names.sort(key=ranking_dice.__getitem__)
    if not ranked_names:
        return
    selected_names = {
        "Best": ranked_names[-1],
        "Median": ranked_names[len(ranked_names) // 2],
        "Worst": ranked_names[0],
    }
    cases, classes = {case.name: case for case in dataset.cases}, dataset.cache.classes
    figure_name = f"{ranking_variant.backbone}_overlays"
    caption = (
        f"The best, median and worst test case of {ranking_variant.label}, with each case's Dice."
    )
    if not shows_scans:
        caption += " The true region is gray; --show-scans draws the scans."
    grid_shape = (len(selected_names), len(results) + 1)
    with writer.create_figure(figure_name, caption, grid_shape, (1.3, 1.5)) as (figure, axes):
        for panels, (rank, case_name) in zip(axes, selected_names.items(), strict=True):
            source = cases[case_name].open()
            masks = [cases[case_name].load_ground_truth(source.scan, classes)]
            for result in results.values():
                path = result.run.predictions_directory / f"{case_name}{source.suffix}"
                masks.append(load_mask(path, source.scan, classes))
            slice_index = find_max_foreground_slice(masks[0])
            foreground = np.any([clear_ignored_voxels(mask[slice_index]) for mask in masks], 0)
            for panel, mask in zip(panels, masks, strict=True):
                if shows_scans:
                    overlay = draw_scan_overlay(source.scan, mask, slice_index, _OVERLAY_SIZE_PX)
                else:
                    background = np.float32(_TRUE_REGION_GRAY) * (
                        clear_ignored_voxels(masks[0][slice_index, ..., None]) > 0
                    )
                    overlay = draw_overlay(background, mask[slice_index], _OVERLAY_SIZE_PX)
                panel.imshow(_crop_to_foreground(overlay, foreground))
            label = pseudonymizer.replace_name("Case", case_name)
            panels[0].set_ylabel(f"{rank}\n{label[-24:]}", fontsize=7)
            for panel, dice_by_case in zip(panels[1:], dice_by_run, strict=True):
                panel.set_xlabel(f"{100 * dice_by_case[case_name]:.1f}", labelpad=1)
        for panel, title in zip(axes[0], ["Truth", *map(format_short_label, results)], strict=True):
            panel.set_title(title)
        hide_axes(axes)
        handles = [
            Patch(color=PALETTE[index % len(PALETTE)], label=class_name)
            for index, class_name in enumerate(classes.values())
        ]
        entry_length = max(map(len, classes.values())) + 6  # with the colour patch and padding
        column_count = max(1, _PANEL_CHARACTER_COUNT * grid_shape[1] // entry_length)
        figure.legend(handles=handles, loc="outside lower center", ncols=column_count)


def _compute_case_dice(result: RunResult) -> dict[str, float]:
    dice_by_case = defaultdict(list)
    for score in result.scores:
        dice_by_case[score.case].append(score.dice)
    return {case: compute_defined_mean(values) for case, values in dice_by_case.items()}


def _crop_to_foreground(image: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Crop a square around the boolean mask `foreground`, whose resolution may differ."""
    if not foreground.any():
        return image
    points = np.argwhere(foreground) * len(image) / len(foreground)
    lower, upper = points.min(0), points.max(0)
    size = int(np.clip(1.5 * (upper - lower).max(), _MIN_CROP_SIZE_PX, max(image.shape[:2])))
    max_offset = np.maximum(np.subtract(image.shape[:2], size), 0)
    top, left = np.clip((lower + upper - size) / 2, 0, max_offset).astype(int)
    return image[top : top + size, left : left + size]
