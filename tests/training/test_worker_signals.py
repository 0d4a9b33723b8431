import multiprocessing
import subprocess
import sys

import pytest
from torch.utils.data import DataLoader

from convformer.training.worker_signals import ignore_scheduler_signals


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_worker_survives_signals_except_from_its_parent():
    earlier_children = set(multiprocessing.active_children())
    loader = DataLoader(range(20), num_workers=1, worker_init_fn=ignore_scheduler_signals)
    batches = iter(loader)
    values = [next(batches).item()]
    (worker,) = set(multiprocessing.active_children()) - earlier_children
    for name in ("TERM", "USR1", "USR2"):
        subprocess.run(["sh", "-c", f"kill -{name} {worker.pid}"], check=True)
    values += [next(batches).item() for _ in range(10)]
    assert values == list(range(11))
    worker.terminate()
    worker.join(timeout=10)
    assert worker.exitcode == 0
