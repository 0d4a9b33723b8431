"""Select rows and baselines by name, and compare each row with its baseline."""

import re
from collections.abc import Sequence
from dataclasses import replace

from convformer.errors import InputError
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.statistics import Comparison, apply_holm_correction, compare_samples


def compare_with_baselines(studies: Sequence[Study], baseline_name: str | None) -> None:
    """Set each group's `comparison`, with Holm's correction over the comparisons of its study.

    Args:
        studies: The studies, with all of their rows.
        baseline_name: The name of the row to compare with. With None, each row is compared with
            its backbone under `fix=none`.

    Raises:
        InputError: If `baseline_name` names no row with scores, or several rows of one study.
    """
    if baseline_name is not None:
        _assign_baselines(studies, baseline_name)
    for study in studies:
        comparisons: dict[RunGroup, Comparison] = {}
        for group in study.scored_groups:
            baseline = study.baseline
            if baseline_name is None:
                baseline = study.groups.get(group.variant.baseline)
            if baseline and baseline is not group and baseline.finished_results:
                comparison = compare_samples(group.get_sample(), baseline.get_sample())
                if comparison:
                    comparisons[group] = comparison
        patient_p_values = apply_holm_correction([c.patient_p_value for c in comparisons.values()])
        seed_p_values = apply_holm_correction([c.seed_p_value for c in comparisons.values()])
        for index, (group, comparison) in enumerate(comparisons.items()):
            group.comparison = replace(
                comparison,
                patient_p_value=patient_p_values[index],
                seed_p_value=seed_p_values[index],
            )


def select_rows(studies: Sequence[Study], names: Sequence[str]) -> None:
    """Keep only the rows with these names, in this order; keep all if there are no names.

    Raises:
        InputError: If a name matches no row.
    """
    for name in names:
        if not any(_find_groups(study, name) for study in studies):
            raise InputError(f"--rows: no row is named {name!r}. {_list_rows(studies)}")
    for study in studies if names else ():
        groups = [group for name in names for group in _find_groups(study, name)]
        study.groups = {group.variant: group for group in groups}
        study.shows_all_rows = True


def _assign_baselines(studies: Sequence[Study], name: str) -> None:
    for study in studies:
        groups = [group for group in _find_groups(study, name) if group.finished_results]
        if len(groups) > 1:
            labels = "; ".join(group.variant.label for group in groups)
            raise InputError(f"--baseline {name!r} names several rows. Choose one of: {labels}")
        study.baseline = groups[0] if groups else None
    if not any(study.baseline for study in studies):
        raise InputError(f"--baseline: no row with scores is named {name!r}. {_list_rows(studies)}")


def _find_groups(study: Study, name: str) -> list[RunGroup]:
    """Match `name` against the labels or, if none matches, against the rows' other names.

    Case is ignored, and `*` matches any text.
    """
    pattern = re.compile(".*".join(map(re.escape, name.strip().split("*"))), re.IGNORECASE)
    groups = study.groups.values()
    return [group for group in groups if pattern.fullmatch(group.variant.label)] or [
        group for group in groups if any(map(pattern.fullmatch, _list_other_names(group)))
    ]


def _list_other_names(group: RunGroup) -> list[str]:
    names = [replace(group.variant, tags=()).label, *group.variant.details]
    for result in group.results:
        names += filter(
            None, [result.record.tag, result.record.external, result.run.directory.name]
        )
    return names


def _list_rows(studies: Sequence[Study]) -> str:
    labels = dict.fromkeys(variant.label for study in studies for variant in study.groups)
    return f"The rows are: {'; '.join(labels) or 'none'}"
