"""A report names no case, patient or path, and its key file resolves the pseudonyms."""

import pytest
from helpers import run_cli

from convformer.errors import InputError
from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.runtime.files import read_csv

PATIENTS = ["Mueller_Anna", "Schmidt_Jens"]


def read_all_text(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return "\n".join(f"{path.relative_to(directory)}\n{path.read_text()}" for path in paths)


@pytest.fixture
def private_texts(store_run, tmp_path):
    """Store runs with private text in each field that a report reads, and return that text."""
    error = "Cannot read /home/weber/Krause_Udo.dcm: out of memory"
    store_run(patients=PATIENTS, name="rerun for Lehmann", fields={"tag": "without mueller_anna"})
    store_run(patients=PATIENTS, name="copy")
    store_run(patients=PATIENTS, seed=1, fields={"status": "failed", "error": error})
    store_run(patients=PATIENTS, seed=2).scores_path.unlink()
    store_run(patients=PATIENTS, seed=3).record_path.write_text("{")
    store_run(patients=PATIENTS, dataset__patient_pattern="(Becker|Wolf)_")
    store_run(patients=PATIENTS, fix={"name": "custom", "prior": "C:\\Users\\vogel\\prior"})
    store_run(patients=PATIENTS, fix={"name": "custom", "prior": ["hoffmann.npy"]})
    store_run(patients=PATIENTS, fields={"changes": {"backbone.pretrained": "/home/roth/a"}})
    store_run(patients=PATIENTS, fields={"external": "/scratch/fuchs/masks"})
    truth_fields = {"external": "Keller_Ida redone", "split": {}}
    truth_fields["settings"] = {"dataset": {"name": "ward_of_dr_braun"}}
    store_run(patients=["Keller_Ida"], name="tool", fields=truth_fields)
    names = "weber Krause Lehmann mueller Becker vogel hoffmann roth fuchs braun Keller"
    return [*names.split(), str(tmp_path)]


def test_default_report_has_no_private_text(private_texts, generate_table, report_directory):
    problems = [row["Problem"] for row in generate_table("runs")]
    text = read_all_text(report_directory).casefold()
    assert [name for name in private_texts if name.casefold() in text] == []
    assert any(problem.endswith("(out of memory)") for problem in problems)
    key_text = (report_directory.parent / "report_key.csv").read_text()
    assert [name for name in private_texts if name not in key_text] == []
    assert len(generate_table("statistics")) == 7  # pseudonyms keep the rows apart


def test_show_names_writes_names_and_no_key(private_texts, generate_table, report_directory):
    generate_table("runs", "--show-names")
    text = read_all_text(report_directory)
    assert [name for name in private_texts[:-1] if name not in text] == []
    assert not (report_directory.parent / "report_key.csv").exists()


def test_key_is_outside_report_that_contains_the_runs(store_run, tmp_path, capsys):
    store_run(name="Lehmann")
    arguments = ("report", tmp_path / "runs", "--tables-only", "--out", tmp_path / "runs")
    assert run_cli(*arguments) == 0
    assert read_csv(tmp_path / "runs_report_key.csv") == [{"pseudonym": "Run 1", "name": "Lehmann"}]
    assert run_cli(*arguments, "--key", tmp_path / "runs/key.csv") == 1
    assert "inside the report" in capsys.readouterr().err


def test_key_keeps_earlier_pseudonyms_and_added_columns(tmp_path):
    key_path = tmp_path / "key.csv"
    key_path.write_bytes(b"\xef\xbb\xbfpseudonym,name,comment\r\nCase 1,b,checked\r\n")
    pseudonymizer = Pseudonymizer(key_path)
    pseudonyms = [pseudonymizer.replace_name("Case", name) for name in "aba"]
    pseudonymizer.save_key()
    assert pseudonyms == ["Case 2", "Case 1", "Case 2"]
    assert key_path.read_text() == "pseudonym,name,comment\nCase 1,b,checked\nCase 2,a,\n"


def test_other_file_is_not_used_as_key(tmp_path):
    (tmp_path / "key.csv").write_text("patient,age\na,1\n")
    with pytest.raises(InputError, match="pseudonym and name"):
        Pseudonymizer(tmp_path / "key.csv")


def test_ordinary_labels_and_settings_are_shown():
    pseudonymizer = Pseudonymizer()
    pseudonymizer.add_private_names(["2", "0001", "Li", "patient001"])
    labels = ["nnU-Net v2 (2D/3D)", "w/o flips", "linear lr=0.0001"]
    assert list(map(pseudonymizer.filter_label, labels)) == labels
    assert list(map(pseudonymizer.filter_label, ["no_0001", "Li's"])) == ["Label 1", "Label 2"]
    values = ["resnet34.tv_in1k", "one_cycle", [0.8, 1.25], 1e-5, None]
    assert [pseudonymizer.filter_setting("fix.a", value) for value in values] == list(
        map(str, values)
    )
