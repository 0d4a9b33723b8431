"""The user's choices for a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

SplitName = Literal["test", "validation"]


@dataclass(frozen=True)
class ReportOptions:
    """What a report shows.

    Attributes:
        split: The split whose scores are read.
        baseline: The name of the row that all others are tested against. With None, each model is
            tested against its backbone under `fix=none`.
        metrics: The metrics of Table 1 and of the per-class table; empty for their defaults.
        rows: The names of the rows to show, in this order; empty for all rows.
        dataset_names: Display names for data sets, each as `NEW` or `OLD=NEW`.
        include_figures: Whether to write `figures/` and the `collapse` table, which need torch.
        show_names: Whether to show names, paths and error messages instead of pseudonyms.
        show_scans: Whether figures may contain the pixels of scans that are not public.
    """

    split: SplitName = "test"
    baseline: str | None = None
    metrics: Sequence[str] = ()
    rows: Sequence[str] = ()
    dataset_names: Sequence[str] = ()
    include_figures: bool = True
    show_names: bool = False
    show_scans: bool = False
