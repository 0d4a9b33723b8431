"""The example notebook."""

import re

import nbclient
import nbformat
from helpers import REPOSITORY


def test_notebook_trains_both_models_and_plots_maps(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(REPOSITORY / "examples" / "plug_and_play.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600, startup_timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    scores = re.findall(r"Dice (\S+)", "".join(output.get("text", "") for output in outputs))
    assert len(scores) == 2
    assert min(map(float, scores)) > 0.7
    assert any("image/png" in output.get("data", {}) for output in outputs)
