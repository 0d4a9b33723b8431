"""`convformer evaluate`."""

from helpers import (
    create_overrides,
    run_cli,
    train_run,
    write_raster_dataset,
)

from convformer.data.datasets.phantom import write_phantom
from convformer.runs.scores import read_scores


def test_evaluate_reproduces_scores_without_replacing_them(trained_run, phantom, tmp_path):
    assert run_cli("evaluate", trained_run.directory, "--out", tmp_path / "test") == 0
    assert (tmp_path / "test/scores.csv").read_text() == trained_run.scores_path.read_text()
    assert (
        run_cli(
            "evaluate",
            trained_run.directory,
            "--split",
            "validation",
            "--out",
            trained_run.directory,
        )
        == 1
    )
    options = ("--split", "validation", "--root", phantom / "training", "--out", tmp_path / "val")
    assert run_cli("evaluate", trained_run.directory, *options) == 0
    patients = {score.patient for score in read_scores(tmp_path / "val/scores.csv")}
    assert patients == set(trained_run.require_record().split["validation"])


def test_evaluate_scores_the_official_test_patients(trained_run, writable_phantom_root, tmp_path):
    write_phantom(tmp_path / "other", patients=1, seed=1)
    testing = writable_phantom_root / "testing"
    (testing / "patient101").mkdir(parents=True)
    for path in tmp_path.glob("other/training/patient001/*"):
        path.rename(testing / "patient101" / path.name.replace("001", "101"))
    own_patients = trained_run.require_record().split["test"]
    for root, expected in ((testing, []), (writable_phantom_root, own_patients)):
        options = ("--root", root, "--out", tmp_path / "scores")
        assert run_cli("evaluate", trained_run.directory, *options) == 0
        patients = {score.patient for score in read_scores(tmp_path / "scores/scores.csv")}
        assert patients == {*expected, "patient101"}


def test_evaluate_on_other_data_excludes_training_patients(tmp_path):
    write_raster_dataset(tmp_path / "a/images", tmp_path / "a/masks", "abcde")
    write_raster_dataset(tmp_path / "b/images", tmp_path / "b/masks", "abcdxy")
    split = tmp_path / "split.csv"
    split.write_text("case,patient,split\na,1,train\nb,1,train\nc,2,val\nd,3,test\n")
    run = train_run(
        *create_overrides("folder", tmp_path / "a", tmp_path / "out", f"dataset.split_file={split}")
    )
    split.unlink()
    for root, expected in (((), "d"), (("--root", tmp_path / "b"), "dxy")):
        assert run_cli("evaluate", run.directory, *root, "--out", tmp_path / "scores") == 0
        assert [s.case for s in read_scores(tmp_path / "scores/scores.csv")] == list(expected)
