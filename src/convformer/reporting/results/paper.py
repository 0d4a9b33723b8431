"""The scores published by Lin et al. (2023), and the conditions for comparing with them."""

from functools import cache
from pathlib import Path

from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.results.variant import ModelVariant
from convformer.runtime.files import read_csv

PROPOSED_FIX = "convformer"
_TABLE2_MODEL = ("setr", PROPOSED_FIX)
_PATIENT_COUNTS = {"acdc": 100, "isic": 2594}  # the paper's ICH data set is private


def uses_paper_dataset(study: Study) -> bool:
    """Whether the study uses the whole of one of the paper's public data sets."""
    return _PATIENT_COUNTS.get(study.dataset_name) == study.patient_count


def is_comparable(study: Study, group: RunGroup) -> bool:
    """Whether data set and scale are the paper's. Its split is unpublished, so that differs."""
    scale_name = group.record.settings.get("scale", {}).get("name")
    return uses_paper_dataset(study) and scale_name == "paper" and not group.variant.is_external


def get_published_score(study: Study, variant: ModelVariant, metric: str = "dice") -> float | None:
    """Return the paper's score for `variant` on the study's data set, or None if it has none.

    Args:
        study: Selects the data set.
        variant: Selects the row of the paper's Table 1 or 2.
        metric: "dice", in percent, or "hd", the statistic that this project calls `hd_row`.
    """
    if not uses_paper_dataset(study) or variant.is_external or study.split != "test":
        return None
    model = (variant.backbone, variant.fix)
    if not variant.changes:
        rows = (row for row in _read_table("table1") if (row["backbone"], row["fix"]) == model)
    elif variant.is_alpha_variant and model == _TABLE2_MODEL:
        rows = (row for row in _read_table("table2") if float(row["alpha"]) == variant.alpha)
    else:
        return None
    value = next(rows, {}).get(f"{study.dataset_name}_{metric}")
    return float(value) if value else None


@cache
def _read_table(name: str) -> list[dict[str, str]]:
    return read_csv(Path(__file__).with_name(f"paper_{name}.csv"))
