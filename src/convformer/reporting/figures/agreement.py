"""Correlation and Bland–Altman plots of the measurements in the `agreement` table."""

from contextlib import suppress
from typing import Any

import numpy as np

from convformer.data.overlay import PALETTE
from convformer.errors import InputError
from convformer.reporting.figures.style import format_row_label
from convformer.reporting.figures.writer import FigureWriter
from convformer.reporting.results.agreement import collect_measurements, compute_agreement
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study

MAX_FIGURE_COUNT = 6
_POINT_STYLE: dict[str, Any] = {"s": 12, "color": PALETTE[5], "alpha": 0.7, "linewidths": 0}
_LINE_STYLE: dict[str, Any] = {"color": "#555555", "linewidth": 0.8}


def draw_agreement_figures(writer: FigureWriter, study: Study) -> None:
    """Draw one figure for each of the `MAX_FIGURE_COUNT` rows with the highest Dice."""
    groups = [group for group in study.scored_groups if group.has_extended_scores]
    groups.sort(key=lambda group: -np.nan_to_num(group.get_sample().mean))
    for group in groups[:MAX_FIGURE_COUNT]:
        with suppress(InputError):  # the table reports an impossible ground truth
            if measurements := collect_measurements(study, group):
                _draw_figure(writer, group, {k: pairs[0] for k, pairs in measurements.items()})


def _draw_figure(writer: FigureWriter, group: RunGroup, pairs: dict[str, np.ndarray]) -> None:
    caption = (
        f"{format_row_label(group)}{', first run' if len(group.replicates) > 1 else ''}: predicted "
        "against true values with the identity line (top), and Bland–Altman plots with the bias "
        "and the 95% limits of agreement (bottom)."
    )
    name = f"{group.variant.label.replace('α', 'alpha')}_agreement"
    with writer.create_figure(name, caption, (2, len(pairs)), (2.2, 2.1)) as (_, axes):
        for (correlation_panel, difference_panel), label in zip(axes.T, pairs, strict=True):
            agreement, (predicted, true) = compute_agreement(pairs[label]), pairs[label].T
            correlation_panel.scatter(true, predicted, **_POINT_STYLE)
            limits = [*correlation_panel.get_xlim(), *correlation_panel.get_ylim()]
            limits = [min(limits), max(limits)]
            correlation_panel.plot(limits, limits, **_LINE_STYLE)
            correlation_panel.set(
                xlim=limits, ylim=limits, xlabel=f"True\n{label}", ylabel="Predicted"
            )
            if np.isfinite(agreement.correlation):
                correlation_panel.annotate(
                    f"r = {agreement.correlation:.3f}", (0.05, 0.92), xycoords="axes fraction"
                )
            difference_panel.scatter((predicted + true) / 2, predicted - true, **_POINT_STYLE)
            lines = {agreement.lower_limit: "--", agreement.upper_limit: "--", agreement.bias: "-"}
            for value in filter(np.isfinite, lines):
                difference_panel.axhline(value, linestyle=lines[value], **_LINE_STYLE)
                transform = difference_panel.get_yaxis_transform()
                difference_panel.text(
                    1.02, value, f"{value:+.1f}", transform=transform, va="center"
                )
            difference_panel.set(xlabel=f"Mean of both\n{label}", ylabel="Predicted − true")
