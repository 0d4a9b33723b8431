"""The schedule of checkpoints."""

import torch

from convformer.runs.checkpoints import load_checkpoint
from convformer.runs.directory import Run
from convformer.runs.record import EpochRecord
from convformer.training import checkpointing


def test_best_weights_stay_unchanged_until_next_save(tmp_path, monkeypatch):
    run, weight, history, clock, saved = Run(tmp_path), torch.zeros(1), [], [0], []
    data = {"fingerprint": "", "classes": {}}
    run.update_record(status="running", settings={}, data=data, split={})
    writer = checkpointing.CheckpointWriter(run, "cuda")
    monkeypatch.setattr(checkpointing.time, "monotonic", lambda: clock[0])
    for epoch, clock[0] in enumerate([10, 20, 30, 80, 90, 100], 1):
        weight.fill_(epoch)
        history.append(EpochRecord(epoch=epoch, loss=0, dice=0, class_dice={}, step_s=0, seconds=0))
        if epoch in (1, 2, 5):
            writer.set_best({"weight": weight})
        writer.save_if_due({}, history, is_final=epoch == 6)
        best, last = load_checkpoint(run.best_path), load_checkpoint(run.last_path)
        saved.append((best["weight"].item(), len(last["history"])))
    assert saved == [(1, 1), (1, 1), (1, 1), (2, 4), (2, 4), (5, 6)]
