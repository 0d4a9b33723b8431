"""The devices of a local sweep."""

import pytest
import torch
from helpers import compose_configs

from convformer import InputError
from convformer.cli import launchers
from convformer.runtime.devices import select_device


def test_run_and_sweep_ignore_gpus_with_an_old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [
        select_device(name).type for name in launchers.list_sweep_devices(compose_configs()[0])
    ] == ["cpu"]
    with pytest.raises(InputError, match="can use 0 GPUs"):
        select_device("cuda:1")
