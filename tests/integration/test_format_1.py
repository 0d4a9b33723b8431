"""Runs that format 1 stored. `tests/fixtures/make_format_1.py` made them."""

import json
import shutil

import numpy as np
import pytest
from helpers import REPOSITORY, run_cli
from PIL import Image

from convformer import registry
from convformer.runs.directory import Run
from convformer.runs.scores import read_scores
from convformer.runtime.files import read_csv

FINISHED = ["plain", "ignored setting", "plugin"]


@pytest.fixture
def stored_runs(tmp_path, monkeypatch):
    """Each run and the arguments that trained it, by name, in the working directory."""
    shutil.unpack_archive(REPOSITORY / "tests/fixtures/format_1.zip", tmp_path)
    for path in [*tmp_path.glob("runs/*/config.yaml"), *tmp_path.glob("runs/*/run.json")]:
        path.write_text(path.read_text().replace("/format-1", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONVFORMER_PLUGINS", str(tmp_path / "plugin.py"))
    monkeypatch.setattr(registry, "_plugins", {})
    entries = json.loads((tmp_path / "runs.json").read_text())
    return {
        name: (Run(tmp_path / "runs" / entry["directory"]), entry["arguments"])
        for name, entry in entries.items()
    }


def count_runs(tmp_path):
    return len(list(tmp_path.glob("runs/*/run.json")))


@pytest.mark.parametrize("name", FINISHED)
def test_finished_run_is_found_under_its_name(stored_runs, name, tmp_path, capsys):
    run, arguments = stored_runs[name]
    assert run_cli("train", *arguments) == 0
    output = capsys.readouterr()
    assert "Already finished" in output.err
    assert run.directory.name in output.out
    assert count_runs(tmp_path) == len(stored_runs)


@pytest.mark.parametrize("name", FINISHED)
def test_finished_run_predicts_and_scores_as_stored(stored_runs, name, tmp_path):
    run, _ = stored_runs[name]
    assert (
        run_cli(
            "predict", run.directory, "--input", "data/images", "--out", "masks", "--device", "cpu"
        )
        == 0
    )
    expected_masks = {
        path.name: np.array(Image.open(path)) for path in run.predictions_directory.glob("*.png")
    }
    assert len(np.unique(list(expected_masks.values()))) > 1
    for file_name, expected in expected_masks.items():
        assert np.array_equal(Image.open(tmp_path / "masks" / file_name), expected)
    assert run_cli("evaluate", run.directory, "--out", "scores", "--device", "cpu") == 0
    column_count = len(read_csv(run.scores_path)[0])
    scores = read_scores(tmp_path / "scores/scores.csv")
    for score, expected in zip(scores, read_scores(run.scores_path), strict=True):
        assert score[:column_count] == pytest.approx(expected[:column_count], nan_ok=True)


@pytest.mark.parametrize("name", FINISHED)
def test_stored_config_finds_its_run(stored_runs, name, capsys):
    run, _ = stored_runs[name]
    assert run_cli("train", "--from-config", run.config_path, "tag=old") == 0
    assert "Already finished" in capsys.readouterr().err
    assert run.require_record().tag == "old"


def test_training_images_are_recovered_from_the_stored_split(stored_runs, tmp_path, capsys):
    run, arguments = stored_runs["plain"]
    for path in tmp_path.glob("data/*/*.png"):
        (tmp_path / "copy" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "copy" / path.parent.name / f"new{path.name}")
    assert run_cli("evaluate", run.directory, "--root", "copy", "--out", "scores") == 0
    scored_names = {score.case for score in read_scores(tmp_path / "scores/scores.csv")}
    assert scored_names == {f"new{name}" for name in run.require_record().split["test"]}

    shutil.copy(run.best_path, "weights.pt")
    overrides = ("dataset.root=copy", "dataset.fold=0", "dataset.folds=2", "init_from=weights.pt")
    assert run_cli("train", *arguments, *overrides) == 1
    assert "were trained or selected on" in capsys.readouterr().err


def test_interrupted_run_resumes_and_all_runs_are_reported(stored_runs, tmp_path):
    run, arguments = stored_runs["interrupted"]
    earlier_history = run.require_record().history
    assert 0 < len(earlier_history) < 30
    assert run_cli("train", *arguments) == 0
    history = run.require_record().history
    assert (len(history), history[: len(earlier_history)]) == (30, earlier_history)
    assert history[-1].loss < 0.7 * history[0].loss
    assert read_scores(run.scores_path)
    assert run_cli("report", "runs", "--tables-only") == 0
    statuses = [row["Status"] for row in read_csv(tmp_path / "runs/report/runs.csv")]
    assert statuses == ["finished"] * len(stored_runs)


@pytest.mark.parametrize("change", ["absent key", "edited code"])
def test_changed_plugin_does_not_reuse_stored_run(stored_runs, change, tmp_path):
    _, arguments = stored_runs["plugin"]
    assert run_cli("train", *arguments) == 0
    if change == "absent key":
        arguments.remove("+fix.bias=false")
    else:
        with (tmp_path / "plugin.py").open("a") as file:
            file.write("        self.pooling = True\n")
    assert run_cli("train", *arguments) == 0
    assert count_runs(tmp_path) == len(stored_runs) + 1
