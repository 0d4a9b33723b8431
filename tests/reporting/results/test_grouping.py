import pytest

from convformer.reporting.results.discovery import find_runs
from convformer.reporting.results.grouping import collect_studies
from convformer.runs.directory import Run
from convformer.runs.scores import Score, write_scores
from convformer.runtime.files import write_json


def store_run(directory, seed=0, **fix_settings):
    """Store a finished run of a plugin fix named "custom"."""
    run = Run(directory)
    settings = {
        "dataset": {"name": "phantom"},
        "backbone": {"name": "setr"},
        "fix": {"name": "custom", **fix_settings},
        "seed": seed,
    }
    data = {"fingerprint": "0123", "classes": {1: "LV"}}
    run.update_record(status="finished", settings=settings, data=data, split={"test": ["a"]})
    write_scores(run.scores_path, [Score("a", "a", 1, "LV", 0.9, 0, 0, 0, "mm", 0, "")])
    return run


@pytest.mark.parametrize(
    ("first_settings", "second_settings", "expected_details"),
    [
        ({"source_digest": "a"}, {"source_digest": "b"}, ["source_digest=a", "source_digest=b"]),
        ({"bias": False}, {}, ["bias=False", "bias=None"]),
        ({"bias": None}, {}, ["bias=None", "bias=null"]),
    ],
)
def test_plugin_runs_with_different_settings_are_not_pooled(
    tmp_path, first_settings, second_settings, expected_details
):
    store_run(tmp_path / "first", **first_settings)
    store_run(tmp_path / "second", seed=1, **second_settings)
    (study,), _ = collect_studies(find_runs(tmp_path))
    expected_labels = [f"SETR + custom ({details})" for details in expected_details]
    assert [variant.label for variant in study.groups] == expected_labels


def test_plugin_runs_with_equal_settings_are_pooled(tmp_path):
    for seed in range(2):
        store_run(tmp_path / str(seed), seed, source_digest="a", alpha=False, limit=None)
    (study,), _ = collect_studies(find_runs(tmp_path))
    (group,) = study.groups.values()
    assert (group.variant.label, group.variant.alpha) == ("SETR + custom", None)
    assert group.format_run_counts() == "2"


def test_duplicate_and_invalid_runs_have_status_but_no_group(tmp_path):
    store_run(tmp_path / "a")
    store_run(tmp_path / "b")
    store_run(tmp_path / "c").update_record(settings={"dataset": {"name": "phantom"}})
    write_json(tmp_path / "d/run.json", {"format": 1, "status": "failed", "error": "no data"})
    (study,), statuses = collect_studies(find_runs(tmp_path))
    assert [group.format_run_counts() for group in study.groups.values()] == ["1"]
    assert [(entry.status, entry.error_message) for entry in statuses] == [
        ("finished", ""),
        ("duplicate", "repeats a"),
        ("unreadable", "run.json lacks 'settings.backbone.name'"),
        ("unreadable", "run.json lacks 'settings'"),
    ]
