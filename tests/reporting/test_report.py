"""The files of a report, and the options that select its contents."""

import shutil
import subprocess

import pytest
from helpers import run_cli

from convformer.reporting.report import write_tables

NO_FIX = {"name": "none"}


def get_column(rows, column):
    return {row["Method"]: row[column] for row in rows}


@pytest.mark.parametrize("name", ["table1.tex", "latex/table1.tex", "index.html", "methods.md"])
def test_edited_file_is_not_replaced(store_run, generate_table, report_directory, capsys, name):
    store_run(0.8)
    generate_table("table1")
    (report_directory / name).write_text("edited")
    store_run(0.9, seed=1)
    assert run_cli("report", report_directory.parent, "--tables-only") == 1
    assert name in capsys.readouterr().err
    assert (report_directory / name).read_text() == "edited"
    assert "80.00" in (report_directory / "table1.md").read_text()


def test_tables_of_an_earlier_report_are_removed(store_run, generate_table, report_directory):
    store_run(0.8)
    alpha_run = store_run(0.7, fix__alpha=1, fields={"changes": {"fix.alpha": 1}})
    assert generate_table("table2")
    shutil.rmtree(alpha_run.directory)
    generate_table("table1")
    assert list(report_directory.rglob("table2*")) == []


def test_sweep_returns_tables_without_replacing_a_users_file(store_run, tmp_path):
    (tmp_path / "table1.tex").write_text("edited")
    assert write_tables([store_run()], tmp_path / "tables")["table1"]
    shutil.copy(tmp_path / "table1.tex", tmp_path / "tables")
    assert write_tables([store_run()], tmp_path / "tables")["table1"]
    assert (tmp_path / "tables/table1.tex").read_text() == "edited"


def test_validation_report_reads_no_test_scores(store_run, generate_table, report_directory):
    store_run(0.11, 0.7).scores_path.write_text("unreadable")
    store_run(None, 0.8, trainer__learning_rate=0.01, fields={"status": "validated"})
    older_run = store_run(0.11, trainer__learning_rate=0.1)
    rows = generate_table("table1", "--split", "validation")
    assert get_column(rows, "folder Dice") == {
        "SETR + ConvFormer (learning_rate=0.002)": "70.00",
        "SETR + ConvFormer (learning_rate=0.01)": "80.00",
    }
    assert all(row["Setting"].endswith("validation scores") for row in rows)
    assert "left out" in (report_directory / "table1.md").read_text()
    first_row = generate_table("runs", "--split", "validation")[0]
    assert (first_row["Run"], first_row["Status"]) == (older_run.directory.name, "left out")
    assert "validation_scores.csv" in first_row["Problem"]


def test_test_report_leaves_out_validated_runs(store_run, generate_table, capsys):
    store_run(None, 0.8, trainer__learning_rate=0.01, fields={"status": "validated"})
    assert generate_table("runs")[0]["Status"] == "left out"
    assert "--split validation" in capsys.readouterr().out
    store_run(0.6, 0.7)
    assert get_column(generate_table("table1"), "folder Dice") == {"SETR + ConvFormer": "60.00"}


@pytest.fixture
def compared_runs(store_run):
    store_run(0.70, fix=NO_FIX)
    store_run(0.80, fields={"tag": "final"})
    store_run(0.81, seed=1)
    store_run(0.75, fields={"external": "nnU-Net"})
    store_run(0.85, fields={"external": "ours", "members": [{}, {}]})


@pytest.mark.usefixtures("compared_runs")
@pytest.mark.parametrize(
    ("baseline", "expected_gains"),
    [
        ("nnu-net", ["-5.00", "5.50", "10.00", ""]),
        ("final", ["-10.50", "", "4.50", "-5.50"]),
        ("SETR", ["", "10.50", "15.00", "5.00"]),
    ],
)
def test_any_row_can_be_the_baseline(generate_table, baseline, expected_gains):
    rows = generate_table("statistics", "--baseline", baseline)
    labels = ["SETR", "SETR + ConvFormer [final]", "ours (ensemble of 2)", "nnU-Net (external)"]
    assert list(get_column(rows, "Gain").items()) == list(zip(labels, expected_gains, strict=True))


@pytest.mark.usefixtures("compared_runs")
def test_row_and_metric_selection_keeps_the_tests(generate_table):
    expected_row = generate_table("statistics")[1]
    assert generate_table("statistics", "--rows", "final") == [expected_row]
    options = ("--rows", "nnU*", "final", "--metrics", "hd95,dice", "--dataset-name", "Liver CT")
    rows = generate_table("table1", *options)
    assert [row["Method"] for row in rows] == ["nnU-Net (external)", "SETR + ConvFormer [final]"]
    assert list(rows[1].items())[1:3] == [
        ("Liver CT HD95 mm", "4.00"),
        ("Liver CT HD95 mm sd", "0.00"),
    ]
    assert rows[1]["Liver CT Dice"] == "80.50"


@pytest.mark.usefixtures("compared_runs")
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--baseline", "unet"), "nnU-Net (external)"),
        (("--baseline", "SETR*"), "several rows"),
        (("--rows", "unet"), "no row is named 'unet'"),
        (("--metrics", "hd59"), "Did you mean"),
        (("--dataset-name", "liver=Liver"), "OLD is one of: folder"),
    ],
)
def test_invalid_option_is_refused(report_directory, capsys, arguments, expected_message):
    assert run_cli("report", report_directory.parent, *arguments) == 1
    assert expected_message in capsys.readouterr().err
    assert not report_directory.exists()


@pytest.mark.usefixtures("compared_runs")
def test_latex_fragment_marks_best_and_significant_values(generate_table, report_directory):
    generate_table("table1", "--baseline", "nnU-Net")
    fragment = (report_directory / "latex/table1.tex").read_text()
    assert r"\label{tab:table1}" in fragment
    assert r"\multicolumn{3}{c}{folder}" in fragment
    assert r"\textbf{85.00}\rlap{$^{\dagger}$}" in fragment
    assert r"80.50\,$\pm$\,0.71 &" in fragment  # two seeds do not establish a gain of 5.5
    assert r"\documentclass" not in fragment


@pytest.mark.usefixtures("compared_runs")
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_fragments_compile_in_a_minimal_document(generate_table, report_directory):
    generate_table("table1", "--dataset-name", 'þ«a_b» & "c" 100% #患')
    inputs = "".join(f"\\input{{latex/{path.name}}}\n" for path in report_directory.glob("latex/*"))
    (report_directory / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        + inputs
        + r"\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"]
    assert subprocess.run(command, cwd=report_directory, capture_output=True).returncode == 0
    assert r"\newlabel{tab:statistics_folder}" in (report_directory / "paper.aux").read_text()


def test_methods_state_the_stored_settings(store_run, generate_table, report_directory):
    settings = {"trainer__optimizer": "sgd", "loss__name": "focal", "loss__gamma": 2}
    settings |= {"loss__dice_weight": 0, "augmentation__flip": "both"}
    for seed in range(3):
        store_run(seed=seed, **settings)
    generate_table("table1")
    paragraph = (report_directory / "methods.md").read_text()
    expected_phrases = [
        "10 cases from 10 patients",
        "2 for training, 2 for validation and 10 for testing",
        "3 seeds",
        "the focal loss (dice_weight=0, gamma=2) for 15 epochs with SGD (momentum 0.9)",
        "a learning rate of 0.002",
        "horizontal and vertical flips",
    ]
    assert [phrase for phrase in expected_phrases if phrase not in paragraph] == []
    assert "Wilcoxon" not in paragraph


def test_memory_error_is_reported_as_lack_of_memory(tmp_path, monkeypatch, capsys):
    def raise_memory_error(directory):
        raise MemoryError

    monkeypatch.setattr("convformer.cli.commands.report.find_runs", raise_memory_error)
    assert run_cli("report", tmp_path) == 1
    assert "not enough memory" in capsys.readouterr().err
