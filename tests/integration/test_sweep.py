"""Sweeps, locally and through submitit."""

import pytest
from helpers import create_overrides, plan_run, run_cli, train_run

from convformer.reporting.results.discovery import find_runs
from convformer.runtime.files import read_csv


def test_sweep_continues_after_failures_and_retries_them(phantom, tmp_path, capsys):
    weights_path = tmp_path / "weights.pth"  # only FAT-Net reads it, when its job starts
    weights_path.write_text("damaged")
    common = create_overrides("phantom", phantom, tmp_path, f"backbone.pretrained={weights_path}")
    swept = ("backbone=fatnet,setr", "seed=0,1", "fix=none", "sweep.devices=[cpu,cpu]")
    sweep = ("train", "-m", *common, *swept)
    assert run_cli(*sweep) == 1
    failures = [line for line in capsys.readouterr().err.splitlines() if line.startswith("failed")]
    assert ["fatnet" in line for line in failures] == [True, True]
    table = {
        row["Method"]: row["Phantom Dice"] for row in read_csv(tmp_path / "tables/sweep/table1.csv")
    }
    assert [dice for method, dice in table.items() if method.startswith("FAT-Net")] == ["failed"]
    assert float(table["SETR"].split()[0]) >= 0
    assert run_cli(*sweep) == 1
    assert "2 finished, 2 to do" in capsys.readouterr().err
    assert not list(tmp_path.glob("*/last.pt"))


def test_sweep_checks_all_data_first(tmp_path, capsys):
    overrides = (f"output_root={tmp_path}", f"data_root={tmp_path}", "scale=tiny")
    assert run_cli("train", "-m", "dataset=isic,ich", *overrides) == 1
    message = capsys.readouterr().err
    assert "no isic data" in message
    assert "no ich data" in message
    assert find_runs(tmp_path) == []


@pytest.mark.parametrize("visible_devices", [None, "2,3"])
def test_submitit_local_keeps_gpus_visible(phantom, tmp_path, monkeypatch, visible_devices):
    plugin, report = tmp_path / "plugin.py", tmp_path / "visible.txt"
    plugin.write_text(
        "import os, pathlib\n"
        "if 'SUBMITIT_LOCAL_JOB_ID' in os.environ:\n"
        f"    pathlib.Path({str(report)!r}).write_text(str(os.getenv('CUDA_VISIBLE_DEVICES')))\n"
        "    raise ValueError('the job need not train')\n"
    )
    monkeypatch.setenv("CONVFORMER_PLUGINS", str(plugin))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    run_cli(
        "train", *create_overrides("phantom", phantom, tmp_path), "hydra/launcher=submitit_local"
    )
    assert report.read_text() == str(visible_devices)


def test_submitit_sweep_skips_finished_runs(phantom, tmp_path, capsys):
    common = create_overrides("phantom", phantom, tmp_path)
    reused = train_run(*common)
    assert (
        run_cli(
            "train",
            "experiment=table2",
            *common,
            "fix.alpha=0.4,1",
            "-m",
            "hydra/launcher=submitit_local",
        )
        == 0
    )
    assert "α=1.0" in capsys.readouterr().out
    assert find_runs(tmp_path) == [reused, plan_run(*common, "fix.alpha=1")]
    assert len(list(tmp_path.glob("launcher/*/.submitit/*/*result.pkl"))) == 1
