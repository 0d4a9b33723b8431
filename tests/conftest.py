import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import create_overrides, train_run

from convformer.data.datasets.phantom import write_phantom

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _reset_torch_state():
    torch.manual_seed(0)
    if "torch._dynamo" in sys.modules:  # earlier tests count towards its recompilation limit
        torch.compiler.reset()


@pytest.fixture(scope="session")
def phantom(tmp_path_factory):
    """Six patients in ACDC's layout. Read it only; `writable_phantom_root` is a copy to damage."""
    root = tmp_path_factory.mktemp("phantom")
    write_phantom(root, patients=6, seed=0)
    return root


@pytest.fixture
def writable_phantom_root(phantom, tmp_path):
    return Path(shutil.copytree(phantom, tmp_path / "writable_phantom_root"))


@pytest.fixture(scope="session")
def trained_run(phantom, tmp_path_factory):
    """A finished run that has learned to find the phantom's heart."""
    out = tmp_path_factory.mktemp("runs")
    more = ("trainer.epochs=14", "trainer.batch_size=4", "trainer.learning_rate=1e-2")
    return train_run(*create_overrides("phantom", phantom, out, *more))


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("CONVFORMER_TEST_DATA")):
        pytest.skip("CONVFORMER_TEST_DATA does not name a directory of real scans")
    return Path(directory)
