"""The figures that need only `run.json` and `scores.csv`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from convformer.data.overlay import PALETTE
from convformer.reporting.figures.style import format_row_label, format_short_label, get_plot_style
from convformer.reporting.figures.writer import FigureWriter
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.statistics import compute_confidence_interval

_CHARACTER_WIDTH = 0.065  # of a label, in inches


def draw_charts(writer: FigureWriter, study: Study) -> None:
    """Draw Dice by patient, by FLOPs and by α."""
    _draw_dice_by_patient(writer, study)
    _draw_dice_by_flops(writer, study)
    _draw_dice_by_alpha(writer, study)


def _draw_dice_by_patient(writer: FigureWriter, study: Study) -> None:
    groups, labels = study.scored_groups, list(map(format_row_label, study.scored_groups))
    caption = "Dice of each patient (points), with the mean and its 95% interval (black)."
    panel_size = (max(5.5, 3 + _CHARACTER_WIDTH * max(map(len, labels))), 0.5 + 0.3 * len(groups))
    with writer.create_figure("patients", caption, (1, 1), panel_size) as (_, axes):
        panel = axes[0, 0]
        for row, group in enumerate(groups):
            sample = group.get_sample()
            dice, style = 100 * sample.compute_patient_means(), get_plot_style(group.variant)
            jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(dice))
            panel.scatter(dice, row + jitter, s=9, alpha=0.6, linewidths=0, **style)
            bounds = np.multiply(100, compute_confidence_interval(sample))
            panel.plot(bounds, [row, row], color="black")
            panel.plot(100 * sample.mean, row, "|", color="black", markersize=9)
        panel.set_yticks(range(len(groups)), labels)
        panel.set(xlabel=_format_dice_label(study), ylim=(len(groups) - 0.5, -0.5))


def _draw_dice_by_flops(writer: FigureWriter, study: Study) -> None:
    points = {
        group: (flops / 1e9, 100 * group.get_sample().mean)
        for group in study.scored_groups
        if (flops := group.record.flops) and not group.variant.is_alpha_variant
    }
    if not points:
        return
    caption = "Dice against the cost of predicting one slice."
    label_length = max(len(format_row_label(group)) for group in points)
    panel_size = (max(6.2, 3.5 + _CHARACTER_WIDTH * label_length), max(2.6, 0.17 * len(points)))
    with writer.create_figure("flops", caption, (1, 1), panel_size) as (figure, axes):
        panel = axes[0, 0]
        for number, (group, point) in enumerate(points.items(), 1):
            label = f"{number}  {format_row_label(group)}"
            panel.plot(*point, linestyle="", label=label, **get_plot_style(group.variant))
            panel.annotate(str(number), point, (4, 0), textcoords="offset points", va="center")
        panel.set(xscale="log", xlabel="GFLOPs", ylabel=_format_dice_label(study))
        panel.xaxis.set(major_locator=LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        panel.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())
        panel.margins(0.1)
        figure.legend(loc="outside right center")


def _draw_dice_by_alpha(writer: FigureWriter, study: Study) -> None:
    sweeps = {
        variant: scored_groups
        for variant, groups in study.alpha_sweeps.items()
        if (
            scored_groups := [
                group for group in groups if group.finished_results and not group.lacks_cases
            ]
        )
    }
    if not sweeps:
        return
    has_unique_backbones = len({variant.backbone for variant in sweeps}) == len(sweeps)
    caption = "Dice against α, with 95% intervals."
    with writer.create_figure("alpha", caption, (1, 1), (3.2, 2.3)) as (_, axes):
        panel = axes[0, 0]
        for index, (variant, groups) in enumerate(sweeps.items()):
            alphas = [group.variant.alpha for group in groups]
            samples = [group.get_sample() for group in groups]
            means = [100 * sample.mean for sample in samples]
            color = PALETTE[(index + 4) % len(PALETTE)]
            label = variant.backbone_label if has_unique_backbones else variant.label
            panel.plot(alphas, means, "D-", color=color, label=label)
            bounds = 100 * np.array([compute_confidence_interval(sample) for sample in samples])
            panel.fill_between(alphas, *bounds.T, color=color, alpha=0.15, linewidth=0)
        panel.set(xlabel="α", ylabel=_format_dice_label(study))
        panel.legend()


def draw_learning_curves(writer: FigureWriter, groups: Sequence[RunGroup]) -> None:
    """Draw the training loss and the validation Dice of each run of one backbone's groups."""
    variants = [group.variant for group in groups]
    name = f"{variants[0].backbone}_curves"
    caption = f"{variants[0].backbone_label}: learning curves, one line a run."
    with writer.create_figure(name, caption, (1, 2), (3.2, 2.6)) as (figure, axes):
        loss_panel, dice_panel = axes[0]
        for group in groups:
            for index, result in enumerate(group.finished_results):
                history = result.record.history
                epochs = [entry.epoch for entry in history]
                style = get_plot_style(group.variant, variants)
                style |= {"markevery": max(1, len(epochs) // 8), "markersize": 3}
                label = format_short_label(group.variant) if index == 0 else None
                loss_panel.plot(epochs, [entry.loss for entry in history], label=label, **style)
                if result.record.split.get("validation"):
                    dice_panel.plot(epochs, [100 * entry.dice for entry in history], **style)
        for panel, y_label in ((loss_panel, "Training loss"), (dice_panel, "Validation Dice (%)")):
            panel.set(xlabel="Epoch", ylabel=y_label)
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(loc="outside lower center", ncols=min(4, len(groups)))


def _format_dice_label(study: Study) -> str:
    return f"{study.split.capitalize()} Dice (%)"
