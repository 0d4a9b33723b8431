"""The style that all figures share."""

from collections.abc import Sequence
from typing import Any

from convformer.data.overlay import PALETTE
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.variant import ModelVariant, get_display_index

RC_PARAMS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,  # TrueType, because journals reject Type 3 fonts
    "text.parse_math": False,  # "$" in a name is literal text
}
# (color, marker) for each built-in fix in registry order, then one for all other fixes.
# The markers keep the series distinguishable in grayscale.
_STYLES = (
    ("#555555", "o"),
    (PALETTE[0], "s"),
    (PALETTE[1], "^"),
    (PALETTE[2], "v"),
    (PALETTE[4], "D"),
    (PALETTE[5], "X"),
    (PALETTE[3], "P"),
)
MAX_SERIES_COUNT = len(_STYLES)


def get_plot_style(variant: ModelVariant, peers: Sequence[ModelVariant] = ()) -> dict[str, Any]:
    """Return the `color` and `marker` arguments for the variant's fix.

    If that would give two of `peers` the same style, the variant's index among them selects it.
    """

    def get_fix_index(peer: ModelVariant) -> int:
        return min(get_display_index("fix", peer.fix), MAX_SERIES_COUNT - 1)

    is_ambiguous = len(set(map(get_fix_index, peers))) < len(peers)
    color, marker = _STYLES[peers.index(variant) if is_ambiguous else get_fix_index(variant)]
    return {"color": color, "marker": marker}


def format_short_label(variant: ModelVariant) -> str:
    """Return the label for a figure of one backbone: "+ fix", and one line for each detail."""
    name = f"+ {variant.fix_label}" if variant.fix_label else variant.backbone_label
    return "\n".join([name, *variant.details, *variant.tags])


def format_row_label(group: RunGroup) -> str:
    """Return the group's label, and its finished run count if it is incomplete."""
    return ", ".join(filter(None, [group.variant.label, group.completeness]))


def hide_axes(axes: Any) -> None:
    """Remove the ticks and the frame from each panel in an array of axes."""
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
