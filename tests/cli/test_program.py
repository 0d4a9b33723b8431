"""The process's entry point."""

import platform

import pytest
from helpers import run_python

from convformer.cli.program import MALLOC_TUNABLES


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("user_value", [None, "glibc.malloc.arena_max=2"])
def test_program_sets_malloc_tunables_unless_the_user_did(monkeypatch, user_value):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    code = (
        "import os; from convformer.cli import main, program;"
        "main.main = lambda argv: print(argv, os.environ['GLIBC_TUNABLES']);"
        "program.run_program(['train'])"
    )
    output = run_python("-c", code, "a b", env={"GLIBC_TUNABLES": user_value} if user_value else {})
    assert output == f"['train', 'a b'] {user_value or MALLOC_TUNABLES}\n"
