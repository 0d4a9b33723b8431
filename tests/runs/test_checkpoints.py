"""Loading untrusted checkpoints."""

import os
import pickle

import pytest
import torch

from convformer import InputError, load
from convformer.runs.checkpoints import load_checkpoint


def test_load_checkpoint_rejects_pickled_code(trained_run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    stored = load_checkpoint(trained_run.best_path)
    torch.save(stored | {"format": 99}, tmp_path / "b.pt")
    stored["spec"]["backbone"]["name"] = "os:system"
    torch.save(stored, tmp_path / "c.pt")
    for name, cause in zip(
        "abc", ("not a convformer", "Upgrade", "no backbone named"), strict=True
    ):
        with pytest.raises(InputError, match=cause):
            load(tmp_path / f"{name}.pt")
    assert not (tmp_path / "ran").exists()
