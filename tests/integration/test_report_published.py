"""The published results match the scores that are stored in results/."""

import csv
import runpy
from statistics import fmean

import pytest
from helpers import REPOSITORY

from convformer.reporting.results.discovery import find_runs
from convformer.runs.directory import Run


@pytest.fixture(scope="module")
def results_script():
    return runpy.run_path(str(REPOSITORY / "scripts/results.py"))


@pytest.mark.parametrize("page_name", ["results", "accuracy"])
def test_published_tables_match_stored_scores(results_script, page_name):
    page = (REPOSITORY / f"docs/{page_name}.md").read_text(encoding="utf-8")
    stale_page = page.replace("-->\n|", "-->\n| stale |")
    assert stale_page != page
    assert results_script["rebuild_tables"](stale_page) == page, "run `make results`"


def test_headline_dice_is_mean_of_laptop_scores():
    paths = list(REPOSITORY.glob("results/laptop/*_convformer-*/scores.csv"))
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    assert len(rows) == 2 * 40 * 3  # seeds, volumes, classes
    dice = f"{100 * fmean(float(row['dice']) for row in rows):.2f}"
    for path in (REPOSITORY / "docs/accuracy.md", REPOSITORY / "README.md"):
        assert dice in path.read_text(encoding="utf-8")


@pytest.mark.parametrize("dataset_name", ["acdc", "isic", "ich"])
def test_readme_gives_mean_dice_of_automatic_settings(dataset_name):
    runs = map(Run, REPOSITORY.glob(f"results/auto_{dataset_name}/*_convformer-*"))
    paths = [r.scores_path for r in runs if r.require_record().settings["trainer"]["epochs"] == 10]
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    dice = fmean(float(row["dice"]) for row in rows if row["dice"] not in ("", "nan"))
    assert f"**{100 * dice:.2f}**" in (REPOSITORY / "README.md").read_text(encoding="utf-8")


def test_publish_run_writes_single_line_record_without_data_path(results_script, tmp_path):
    stored_run = find_runs(REPOSITORY / "results/laptop")[0]
    record = stored_run.require_record().model_dump(exclude_unset=True)
    local_run = Run(tmp_path / "run")
    local_run.update_record(**record | {"data": record["data"] | {"root": "/private/scans"}})
    local_run.scores_path.write_bytes(stored_run.scores_path.read_bytes())

    results_script["publish_run"](local_run, tmp_path / "published")

    published_run = Run(tmp_path / "published/run")
    assert published_run.record_path.read_text().count("\n") == 1
    assert published_run.require_record() == stored_run.require_record()
    assert published_run.scores_path.read_bytes() == stored_run.scores_path.read_bytes()
