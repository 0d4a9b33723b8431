"""`convformer train`: the run directory, resumption and failures."""

import shutil
import subprocess
import sys
import time

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import (
    REPOSITORY,
    create_overrides,
    load_nifti,
    plan_run,
    run_cli,
    run_python,
    train_run,
    write_raster_dataset,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from convformer import InputError
from convformer.runs.checkpoints import load_checkpoint
from convformer.runs.scores import read_scores
from convformer.training import losses


def have_equal_weights(a, b):
    a, b = (load_checkpoint(run.best_path)["weights"] for run in (a, b))
    return all(torch.equal(a[name], b[name]) for name in a)


def test_finished_run_stores_consistent_results(trained_run, phantom):
    assert trained_run.scores_path.read_text().startswith(
        "case,patient,label,class,dice,hd,hd95,assd,unit,hd_row,empty,"
    )
    record, scores = trained_run.read_record(), read_scores(trained_run.scores_path)
    assert np.mean([score.dice for score in scores]) > 0.5
    assert {score.patient for score in scores} == set(record.split["test"])
    validation_scores = read_scores(trained_run.validation_scores_path)
    assert {score.patient for score in validation_scores} == set(record.split["validation"])
    assert record.data.phases.keys() == {score.case for score in scores + validation_scores}
    for score in scores:
        actual = (
            load_nifti(trained_run.predictions_directory / f"{score.case}.nii.gz") == score.label
        )
        expected = load_nifti(next(phantom.rglob(f"{score.case}_gt.nii.gz"))) == score.label
        assert score.dice == pytest.approx(
            2 * (actual & expected).sum() / (actual.sum() + expected.sum())
        )
    best = np.argmax([entry.dice for entry in record.history]) + 1
    assert load_checkpoint(trained_run.best_path)["epoch"] == record.best_epoch == best
    assert not trained_run.last_path.exists()
    tags = EventAccumulator(str(trained_run.directory / "tensorboard")).Reload().Tags()
    assert {"train/loss", "validation/dice_MYO", "gaussian_width/layer2_head1"} <= {
        *tags["scalars"]
    }
    assert tags["images"]


@pytest.mark.parametrize("recipe", ["short", "best"])
def test_resumed_run_matches_uninterrupted_run(phantom, tmp_path, recipe):
    extra_overrides = (
        "fix=reattention",
        "trainer.epochs=5",
        f"recipe={recipe}",
    )  # with dropout and BatchNorm
    interrupted, complete = (
        create_overrides("phantom", phantom, tmp_path / name, *extra_overrides) for name in "ab"
    )
    run, command = plan_run(*interrupted), [sys.executable, REPOSITORY / "train.py", *interrupted]
    with subprocess.Popen(command) as process:
        while not run.last_path.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    before = load_checkpoint(run.last_path)["history"]
    assert 0 < len(before) < 5
    train_run(*interrupted)
    assert (
        run.require_record().model_dump()["history"][: len(before)] == before
    )  # with their times: not trained again
    uninterrupted = train_run(*complete)
    assert run.scores_path.read_bytes() == uninterrupted.scores_path.read_bytes()
    assert have_equal_weights(run, uninterrupted)
    weights, rule = load_checkpoint(run.best_path)["weights"], "encoder.blocks.0.rule.mix"
    exact = weights[f"{rule}.weight"].sum((1, 2, 3)) / 64 + weights[f"{rule}.bias"]  # 64 keys
    assert torch.allclose(weights[f"{rule}_bn.running_mean"], exact)

    modified_time = run.best_path.stat().st_mtime_ns
    assert (
        train_run(*interrupted, "trainer.workers=1").best_path.stat().st_mtime_ns == modified_time
    )


@pytest.mark.parametrize("fault", ["disk", "not finite"])
def test_failure_preserves_checkpoints(phantom, tmp_path, monkeypatch, capsys, fault):
    overrides = create_overrides("phantom", phantom, tmp_path, "trainer.epochs=2")
    run, save, loss = plan_run(*overrides), torch.save, losses.compute_dice_cross_entropy

    def save_to_full_disk(contents, file):
        if run.last_path.exists():
            file.write(b"half")
            raise OSError("No space left on disk")
        save(contents, file)

    def compute_nan_loss(*inputs):
        return loss(*inputs) * (torch.nan if run.last_path.exists() else 1)

    with monkeypatch.context() as patch:
        if fault == "disk":
            patch.setattr(torch, "save", save_to_full_disk)
        else:
            patch.setattr(losses, "compute_dice_cross_entropy", compute_nan_loss)
        assert run_cli("train", *overrides) == 1
    assert fault in capsys.readouterr().err
    assert run.require_record().status == "failed"
    assert (
        len(load_checkpoint(run.last_path)["history"])
        == load_checkpoint(run.best_path)["epoch"]
        == 1
    )
    assert train_run(*overrides).is_finished()


def test_locked_run_refuses_second_writer(phantom, tmp_path, capsys):
    overrides = create_overrides("phantom", phantom, tmp_path)
    with plan_run(*overrides).acquire_lock():
        assert run_cli("train", *overrides) == 1
    assert "Another process is writing" in capsys.readouterr().err
    assert plan_run(*overrides).read_record() is None


def test_changed_test_labels_give_equal_weights_in_new_run(writable_phantom_root, tmp_path):
    overrides = create_overrides(
        "phantom", writable_phantom_root, tmp_path / "out", "trainer.epochs=2"
    )
    first = train_run(*overrides)
    moved = shutil.copytree(writable_phantom_root, tmp_path / "moved")
    assert plan_run(*overrides, f"dataset.root={moved}") == first

    for path in writable_phantom_root.glob(
        f"*/{first.require_record().split['test'][0]}/*_gt.nii.gz"
    ):
        mask = nib.load(path)
        nib.Nifti1Image(np.roll(mask.dataobj, 9, 0), None, mask.header).to_filename(path)
    with pytest.raises(InputError, match=r"has changed since.*move or delete"):
        plan_run(*overrides)
    other = train_run(
        *overrides, f"dataset.root={writable_phantom_root.rename(tmp_path / 'other')}"
    )
    assert other != first
    assert have_equal_weights(first, other)
    assert other.scores_path.read_text() != first.scores_path.read_text()


def test_init_from_accepts_other_classes(trained_run, tmp_path, capsys):
    write_raster_dataset(tmp_path / "images", tmp_path / "masks", "abcde", colour=False)
    overrides = create_overrides(
        "folder", tmp_path, tmp_path / "out", f"init_from={trained_run.directory}"
    )
    actual = load_checkpoint(train_run(*overrides, "trainer.learning_rate=1e-9").best_path)[
        "weights"
    ]
    name = "encoder.blocks.1.qkv.weight"
    assert torch.allclose(
        actual[name], load_checkpoint(trained_run.best_path)["weights"][name], atol=1e-6
    )
    assert len(actual["classify.bias"]) == 2
    assert run_cli("train", *overrides, "fix=none") == 1
    assert "another model" in capsys.readouterr().err


def test_torchrun_matches_single_process(phantom, tmp_path):
    # With no BatchNorm or dropout, sharing a batch must change nothing but rounding.
    extra_overrides = ("backbone=patcher", "fix=none", "backbone.drop_path=0", "backbone.dropout=0")
    extra_overrides += ("trainer.precision=float32",)  # bfloat16 rounds above the tolerances
    single, parallel = (
        create_overrides("phantom", phantom, tmp_path / name, *extra_overrides) for name in "ab"
    )
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    local = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    printed = run_python(*launch, *local, REPOSITORY / "train.py", *parallel)
    assert printed.count("Test scores") == 1
    runs = train_run(*single), plan_run(*parallel)
    assert runs[1].require_record().hardware["processes"] == 2
    one, two = (run.require_record().history[0].loss for run in runs)
    assert one == pytest.approx(two, rel=1e-4)
    one, two = (load_checkpoint(run.best_path)["weights"]["classify.weight"] for run in runs)
    assert torch.allclose(one, two, atol=1e-4)
