"""`convformer report` on stored runs."""

import csv
import re
import shutil
import subprocess

import numpy as np
import pytest
import yaml
from helpers import REPOSITORY, compose_config, run_cli, run_python
from PIL import Image

from convformer.reporting.figures import gallery
from convformer.runs.directory import Run
from convformer.runs.scores import Score, read_scores, write_scores
from convformer.runtime.files import read_csv, read_json, write_json

SPECIAL_TEXT = "=a<b>&c_d%e|$x$ #1 [é患"


@pytest.fixture
def add_run(trained_run, tmp_path):
    """Return a function that stores a variant of `trained_run` with a given mean Dice.

    Its `fields` replace fields of the record, and `section__key=value` replaces a setting.
    """

    def store_run(dice, name=None, patients=("p1", "p2", "p3"), fields=(), **settings):
        record = read_json(trained_run.record_path)
        for path, value in settings.items():
            section, _, key = path.rpartition("__")
            (record["settings"][section] if section else record["settings"])[key] = value
        record["data"]["phases"] = {
            f"{patient}{phase}": phase for patient in patients for phase in ("ED", "ES")
        }
        run = Run(tmp_path / (name or f"run{len(list(tmp_path.iterdir()))}"))
        run.update_record(**record | dict(fields))
        scores = [
            Score(f"{patient}{phase}", patient, *class_entry, dice + offset, 8, 4, 1, "mm", 12, "")
            for patient in patients
            for phase, offset in (("ED", 0.01), ("ES", -0.01))
            for class_entry in enumerate(("RV", "MYO", "LV"), 1)
        ]
        write_scores(run.scores_path, scores)
        return run

    return store_run


def generate_table(directory, kind, *arguments):
    assert run_cli("report", directory, "--tables-only", *arguments) == 0
    return read_csv(directory / "report" / f"{kind}.csv")


def test_runs_with_different_defaults_are_not_pooled(add_run, tmp_path):
    add_run(0.60, fix={"name": "none"})
    add_run(0.70)
    add_run(0.80, backbone__limit=2, seed=1)
    add_run(0.90, backbone__name="patcher")
    external_run = add_run(0.50, "other", fields={"external": "other"})
    record = read_json(external_run.record_path)
    del record["changes"]
    write_json(external_run.record_path, record)
    rows = generate_table(tmp_path, "statistics")
    assert {row["Method"]: (row["Dice"], row["Gain"]) for row in rows} == {
        "SETR (limit=None)": ("60.00", ""),
        "SETR + ConvFormer (limit=None)": ("70.00", "10.00"),
        "SETR + ConvFormer (limit=2)": ("80.00", ""),
        "Patcher + ConvFormer": ("90.00", ""),
        "other (external)": ("50.00", ""),
    }


def test_seeds_are_pooled_and_missing_runs_are_marked(add_run, tmp_path):
    add_run(0.80)
    add_run(0.84, seed=1)
    add_run(0.70, fix={"name": "none"})
    add_run(0.99, backbone__name="patcher", fields={"status": "failed", "error": "out of memory"})
    add_run(0.5, "truncated").record_path.write_text("{")
    rows = {row["Method"]: row for row in generate_table(tmp_path, "table1")}
    assert {method: row["Phantom Dice"] for method, row in rows.items()} == {
        "SETR": "70.00",
        "SETR + ConvFormer": "82.00",
        "Patcher": "missing",
        "Patcher + ConvFormer": "failed",
    }
    assert rows["SETR + ConvFormer"]["Phantom Dice sd"] == "2.83"
    assert generate_table(tmp_path, "statistics")[1]["Gain"] == "12.00"
    phase_row = generate_table(tmp_path, "phases")[0]
    assert (phase_row["ED Dice"], phase_row["ES Dice"]) == ("71.00", "69.00")
    statuses = [row["Status"] for row in generate_table(tmp_path, "runs")]
    assert statuses[:2] == ["failed", "unreadable"]


def test_runs_with_different_settings_or_data_are_not_pooled(add_run, trained_run, tmp_path):
    other_data = read_json(trained_run.record_path)["data"] | {"fingerprint": "other"}
    add_run(0.1)
    add_run(0.2, seed=1, scale__name="compact")
    add_run(0.3, seed=2, trainer__learning_rate=0.5)
    add_run(0.4, seed=3, fields={"split": {"train": ["a"], "validation": ["b"], "test": ["c"]}})
    add_run(0.5, seed=4, fields={"data": other_data})
    add_run(0.6, seed=5, fields={"changes": {"backbone.depth": 9}})
    rows = generate_table(tmp_path, "statistics")
    assert sorted(row["Dice"] for row in rows) == [f"{digit}0.00" for digit in range(1, 7)]
    assert len({(row["Method"], row["Setting"]) for row in rows}) == 6


def test_changed_backbone_appears_in_table1_with_matching_baseline(add_run, tmp_path):
    fields = {"changes": {"backbone.depth": 9}}
    add_run(0.8, fields=fields)
    add_run(0.7, fields=fields, fix={"name": "none"})
    methods = [row["Method"] for row in generate_table(tmp_path, "table1")]
    assert methods == ["SETR (depth=9)", "SETR + ConvFormer (depth=9)"]
    assert not (tmp_path / "report/controls.csv").exists()
    add_run(0.6, fix={"name": "none"})
    assert [row["Gain"] for row in generate_table(tmp_path, "controls")] == ["", "10.00", "10.00"]


def test_folds_are_pooled(add_run, tmp_path):
    for fold, (dice, patients) in enumerate([(0.9, "a"), (0.6, "bc")]):
        fields = {"split": {"test": list(patients)}}
        add_run(dice, patients=patients, fields=fields, dataset__fold=fold, dataset__folds=3)
    (row,) = generate_table(tmp_path, "statistics")
    assert (row["Runs"], row["Dice"]) == ("2", "70.00")
    assert "rests on 2 of 3 runs" in (tmp_path / "report/table1.md").read_text()


@pytest.mark.parametrize(
    ("dataset", "scale", "expected"),
    [
        ("acdc", "paper", ("91.00", "-1.00")),
        ("acdc", "compact", ("91.00", None)),
        ("phantom", "paper", (None, None)),
        ("ich", "paper", (None, None)),
    ],
)
def test_paper_scores_appear_only_for_comparable_runs(add_run, tmp_path, dataset, scale, expected):
    settings = {"dataset__name": dataset, "scale__name": scale}
    fields = {"split": {"test": [str(index) for index in range(100)]}}
    add_run(0.9, fields=fields, **settings)
    add_run(0.8, fields=fields | {"changes": {"fix.alpha": 1}}, fix__alpha=1, **settings)
    first_row = generate_table(tmp_path, "statistics")[0]
    assert (first_row.get("Paper"), first_row.get("Difference")) == expected
    assert ("Paper's HD" in generate_table(tmp_path, "details")[0]) == (expected[1] is not None)
    measured_row, *paper_rows = [
        (row["α=0.4"], row["α=1.0"]) for row in generate_table(tmp_path, "table2")
    ]
    assert measured_row == ("90.00", "80.00")
    assert paper_rows == [("91.00", "90.45"), ("-1.00", "-10.45")][: sum(map(bool, expected))]


def test_names_are_escaped_in_every_format(add_run, tmp_path):
    patients = (SPECIAL_TEXT, "-1", "'q")
    run = add_run(0.8, SPECIAL_TEXT, patients=patients, fields={"external": SPECIAL_TEXT})
    assert {score.patient for score in read_scores(run.scores_path)} == set(patients)
    assert generate_table(tmp_path, "runs", "--show-names")[0]["Run"] == SPECIAL_TEXT
    report_directory = tmp_path / "report"
    for path in (run.scores_path, *report_directory.glob("*.csv")):
        cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
        assert not any(cell.startswith("=") for cell in cells)
    assert "=a&lt;b&gt;&amp;c_d%e" in (report_directory / "index.html").read_text()
    assert r"=a\<b\>\&c_d%e\|\$x\$" in (report_directory / "table1.md").read_text()
    latex = (report_directory / "table1.tex").read_text()
    assert r"=a\textless{}b\textgreater{}\&c\_d\%e" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_files_compile(add_run, tmp_path):
    add_run(0.8, SPECIAL_TEXT, fields={"external": SPECIAL_TEXT})
    add_run(0.7, "[b]", fields={"changes": {"fix.alpha": 1}}, fix__alpha=1)
    assert generate_table(tmp_path, "table2")
    for path in tmp_path.glob("report/*.tex"):
        command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", path.name]
        assert subprocess.run(command, cwd=path.parent, capture_output=True).returncode == 0


def test_tables_only_does_not_import_torch(tmp_path):
    script = (
        "import sys; from convformer.cli.main import main; "
        "assert main(sys.argv[1:]) == 0; assert 'torch' not in sys.modules"
    )
    runs_directory = REPOSITORY / "results/laptop"
    run_python("-c", script, "report", runs_directory, "--tables-only", "--out", tmp_path)


def test_page_embeds_all_figures_and_skips_those_with_missing_inputs(trained_run, tmp_path):
    copied_run = Run(shutil.copytree(trained_run.directory, tmp_path / "run"))
    assert run_cli("report", tmp_path) == 0
    kinds = "agreement collapse curves fields flops kernels maps overlays patients".split()  # noqa: SIM905
    for suffix in ("png", "pdf"):
        figure_paths = tmp_path.glob(f"report/figures/*.{suffix}")
        assert sorted(path.stem.rpartition("_")[2] for path in figure_paths) == kinds
    page = (tmp_path / "report/index.html").read_text()
    assert page.count("data:image/png") == len(kinds)
    assert all(
        link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )
    assert len(read_csv(tmp_path / "report/collapse.csv")) == 2

    copied_run.best_path.unlink()
    config = yaml.safe_load(copied_run.config_path.read_text())
    missing_dataset = compose_config(f"dataset.root={tmp_path / 'missing'}").dataset
    config["dataset"] = missing_dataset.model_dump(mode="json")
    copied_run.config_path.write_text(yaml.safe_dump(config))
    assert run_cli("report", tmp_path, "--out", tmp_path / "second") == 0
    page = (tmp_path / "second/index.html").read_text()
    assert "No overlays or attention figures" in page
    assert str(tmp_path) not in page
    expected_table = (tmp_path / "report/table1.md").read_text()
    assert (tmp_path / "second/table1.md").read_text() == expected_table


def test_overlays_of_private_data_show_no_name_and_no_scan_pixel(
    trained_run, tmp_path, monkeypatch
):
    run = Run(shutil.copytree(trained_run.directory, tmp_path / "run"))
    settings = run.require_record().settings
    run.update_record(settings=settings | {"dataset": settings["dataset"] | {"name": "folder"}})
    for name in ("draw_charts", "draw_learning_curves", "draw_agreement_figures"):
        monkeypatch.setattr(gallery, name, lambda *arguments: None)
    monkeypatch.setattr(gallery, "draw_attention_figures", lambda *arguments: [])
    labels = []
    monkeypatch.setattr(
        "matplotlib.axes.Axes.set_ylabel", lambda _, text, **options: labels.append(text)
    )

    def count_gray_levels(*arguments):
        assert run_cli("report", tmp_path, *arguments) == 0
        pixels = np.array(Image.open(tmp_path / "report/figures/folder_setr_overlays.png"))[..., :3]
        return (np.bincount(pixels[np.ptp(pixels, axis=2) == 0, 0]) > 300).sum()

    assert count_gray_levels() < 10  # the page, the background, the true region and their edges
    names = {row["pseudonym"]: row["name"] for row in read_csv(tmp_path / "report_key.csv")}
    scores = read_scores(run.scores_path)
    total_dice = {case: sum(s.dice for s in scores if s.case == case) for case, *_ in scores}
    assert labels[0] == "Best\nCase 1"
    assert names["Case 1"] == max(total_dice, key=total_dice.get)
    assert count_gray_levels("--show-names") > 20
    assert labels[-3] == f"Best\n{names['Case 1']}"
