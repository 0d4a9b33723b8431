"""A study: tuning on validation, cross-validation, ensembles, and the images that runs saw."""

import json
import shutil

import pytest
from helpers import (
    compose_requests,
    create_overrides,
    plan_run,
    run_cli,
    run_python,
    train_run,
    write_raster_dataset,
)

from convformer import registry
from convformer.runs.directory import Run
from convformer.runs.scores import read_scores
from convformer.runtime.files import read_csv
from convformer.training.job import plan_jobs

NAMES = list("abcdefgh")
SMALL_MODEL = ("backbone=unet", "backbone.widths=[4,4]", "scale.image_size=32")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Eight images, and a split file that tests g and h."""
    root = tmp_path_factory.mktemp("study")
    write_raster_dataset(root / "images", root / "masks", NAMES)
    rows = (f"{name},{'test' if name in 'gh' else 'train'}\n" for name in NAMES)
    (root / "split.csv").write_text("case,split\n" + "".join(rows))
    return root


def create_study_overrides(root, output_root, *more):
    split = (f"dataset.split_file={root / 'split.csv'}", "dataset.folds=2")
    return create_overrides("folder", root, output_root, *SMALL_MODEL, *split, *more)


@pytest.fixture(scope="module")
def fold_runs(root):
    return [
        train_run(*create_study_overrides(root, root / "out", f"dataset.fold={k}")) for k in "01"
    ]


def list_scored_cases(path):
    return [score.case for score in read_scores(path)]


def copy_with_names(root, target, new_names):
    for kind in ("images", "masks"):
        (target / kind).mkdir(parents=True)
        for name, new_name in zip(NAMES, new_names, strict=True):
            shutil.copy(root / kind / f"{name}.png", target / kind / f"{new_name}.png")
    return target


def test_validated_run_is_only_scored_when_repeated(root, tmp_path, capsys):
    overrides = create_study_overrides(root, tmp_path)
    run = train_run(*overrides, "score_test=false", "tag=007")
    record, modified_time = run.require_record(), run.best_path.stat().st_mtime_ns
    assert (record.status, record.tag) == ("validated", "007")
    assert list_scored_cases(run.validation_scores_path) == record.split["validation"]
    assert not run.scores_path.exists() and not run.predictions_directory.exists()
    assert run_cli("train", *overrides, "score_test=false") == 0
    output = capsys.readouterr()
    assert "Already validated" in output.err and "Test" not in output.out

    assert train_run(*overrides) == run
    assert list_scored_cases(run.scores_path) == ["g", "h"]
    assert (run.require_record().tag, run.best_path.stat().st_mtime_ns) == ("007", modified_time)
    log_text = run.log_path.read_text()
    assert log_text.count("epoch 1/1") == log_text.count("Scored the test split") == 1

    tag = "lr=1e-3, it's ${best} \\ é"
    assert train_run(*overrides, f"tag={tag}") == run
    assert run.require_record().tag == run.read_config()["tag"] == tag
    capsys.readouterr()
    assert run_cli("train", "-m", *overrides, "score_test=false") == 0
    assert "validation Dice" in capsys.readouterr().out
    assert not (tmp_path / "tables").exists()


def test_all_folds_train_without_validation(root, tmp_path):
    run = train_run(*create_study_overrides(root, tmp_path, "dataset.fold=all"))
    assert run.require_record().split == {"train": NAMES[:6], "validation": [], "test": NAMES[6:]}
    assert list_scored_cases(run.scores_path) == ["g", "h"]
    assert not run.validation_scores_path.exists()


def test_nnunet_folds_share_their_split_file_setting(root, tmp_path):
    path = tmp_path / "splits_final.json"
    halves = NAMES[:4], NAMES[4:]
    path.write_text(json.dumps([{"train": halves[k], "val": halves[1 - k]} for k in (0, 1)]))
    overrides = create_study_overrides(root, tmp_path, f"dataset.split_file={path}")
    first, second = (j.record for j in plan_jobs(compose_requests(*overrides, "dataset.fold=0,1")))
    assert first.settings["dataset"] | {"fold": 1} == second.settings["dataset"]
    assert (first.fold_role, first.split["test"]) == ("test", NAMES[4:])


def test_ensemble_is_scored_on_the_fixed_test_set_and_reported(root, fold_runs, tmp_path):
    records = [run.require_record() for run in fold_runs]
    assert sorted(name for record in records for name in record.split["validation"]) == NAMES[:6]
    assert {record.fold_role for record in records} == {"validation"}
    directories = [shutil.copytree(r.directory, tmp_path / r.directory.name) for r in fold_runs]
    ensemble = Run(tmp_path / "ensemble")
    for name in ("first name", "Both folds"):
        assert run_cli("evaluate", *directories, "--out", ensemble.directory, "--name", name) == 0
    assert list_scored_cases(ensemble.scores_path) == ["g", "h"]
    assert ensemble.require_record().members == [record.settings for record in records]
    assert run_cli("report", tmp_path, "--tables-only") == 0
    methods = [row["Method"] for row in read_csv(tmp_path / "report/table1.csv")]
    assert [method.partition(" (")[0] for method in methods] == ["U-Net", "Both folds"]


def test_ensemble_excludes_what_any_member_has_seen(root, fold_runs, tmp_path, capsys):
    split_path = tmp_path / "split.csv"
    split_path.write_text("case,split\na,train\ng,validation\nh,test\n")
    other = train_run(*create_study_overrides(root, tmp_path, f"dataset.split_file={split_path}"))
    ensemble = Run(tmp_path / "ensemble")
    command = ("evaluate", fold_runs[0].directory, other.directory, "--out", ensemble.directory)
    assert run_cli(*command) == 0
    assert ensemble.require_record().split == {"scored": ["h"]}
    assert run_cli(*command, "--split", "validation") == 0
    expected = sorted({*fold_runs[0].require_record().split["validation"], "g"} - {"a"})
    assert list_scored_cases(ensemble.scores_path) == expected
    assert not ensemble.record_path.exists()


def test_evaluate_recognizes_scans_by_content(root, fold_runs, tmp_path):
    reversed_root = copy_with_names(root, tmp_path / "reversed", NAMES[::-1])
    other_root = tmp_path / "other"
    write_raster_dataset(other_root / "images", other_root / "masks", NAMES, colour=False)
    for data_root, expected in ((reversed_root, ["a", "b"]), (other_root, NAMES)):
        options = ("--root", data_root, "--out", tmp_path / "scores")
        assert run_cli("evaluate", fold_runs[0].directory, *options) == 0
        assert list_scored_cases(tmp_path / "scores/scores.csv") == expected


def test_evaluate_keeps_files_that_it_did_not_write(fold_runs, tmp_path):
    (tmp_path / "scores.csv").write_text("my,own\n")
    assert run_cli("evaluate", fold_runs[0].directory, "--out", tmp_path) == 1
    assert (tmp_path / "scores.csv").read_text() == "my,own\n"


def test_init_from_refuses_images_of_any_ancestor(root, fold_runs, tmp_path, capsys):
    other_root = tmp_path / "other"
    write_raster_dataset(other_root / "images", other_root / "masks", "vwxyz", colour=False)
    overrides = create_overrides("folder", other_root, tmp_path / "out", *SMALL_MODEL)
    child = train_run(*overrides, f"init_from={fold_runs[0].directory}")
    weights = shutil.move(child.best_path, tmp_path / "weights.pt")
    shutil.rmtree(tmp_path / "out")

    renamed_root = copy_with_names(root, tmp_path / "renamed", NAMES[::-1])
    shutil.copy(root / "split.csv", renamed_root)
    overrides = create_study_overrides(renamed_root, tmp_path / "out", f"init_from={weights}")
    for flags in ((), ("-m",)):
        assert run_cli("train", *flags, *overrides) == 1
        assert "trained or selected on 2 of this run's 2 test cases" in capsys.readouterr().err
    assert not plan_run(*overrides).directory.exists()
    assert train_run(*create_study_overrides(root, tmp_path / "out", f"init_from={weights}"))


def test_runs_lists_differences_without_torch_despite_damage(fold_runs, tmp_path):
    for run in fold_runs:
        shutil.copytree(run.directory, tmp_path / run.directory.name)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/run.json").write_text("{")
    script = (
        "import sys; from convformer.cli.main import main;"
        "assert main(sys.argv[1:]) == 0 and 'torch' not in sys.modules"
    )
    _, broken, *rows, note = run_python("-c", script, "runs", tmp_path).splitlines()
    assert broken.split() == ["broken", "unreadable"] and "damaged" in note
    for fold, (run, row) in enumerate(zip(fold_runs, rows, strict=True)):
        dice = [score.dice for score in read_scores(run.validation_scores_path)]
        name, status, listed_dice, _, date, *settings = row.split()
        assert (name, status, settings) == (
            run.directory.name,
            "finished",
            [f"dataset.fold={fold}"],
        )
        assert float(listed_dice) == pytest.approx(100 * sum(dice) / 3, abs=0.006)
        assert run.require_record().finished_at.startswith(date)


def test_plugin_loss_is_identified_by_its_code_and_keys(root, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_plugins", {})
    runs = []
    for name, body in (("first", "pass"), ("second", "self.flag = flag")):
        (tmp_path / f"{name}.py").write_text(
            "import convformer\n"
            "@convformer.register('loss', 'mine')\n"
            f"class Mine:\n    def __init__(self, flag): {body}\n"
        )
        monkeypatch.setenv("CONVFORMER_PLUGINS", str(tmp_path / f"{name}.py"))
        for flag in ("null", "false"):
            overrides = ("~loss", "+loss.name=mine", f"+loss.flag={flag}")
            runs.append(plan_run(*create_study_overrides(root, tmp_path, *overrides)))
    assert len(set(runs)) == 4
