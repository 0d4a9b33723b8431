"""The parser."""

from helpers import run_python


def test_help_imports_no_large_library():
    code = "import sys; from convformer.cli.main import build_parser as b; b(); print(*sys.modules)"
    assert {"torch", "numpy", "hydra"}.isdisjoint(run_python("-c", code).split())


def test_planning_imports_no_model_or_format_library():
    modules = "convformer.cli.commands.train, convformer.data.datasets.acdc"
    code = f"import sys, {modules}; print(*sys.modules)"
    assert {"torch", "nibabel", "pydicom"}.isdisjoint(run_python("-c", code).split())
