"""`python train.py backbone=setr fix=convformer`: the same as `convformer train`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))

from convformer.cli.program import run_program

if __name__ == "__main__":
    sys.exit(run_program(["train"]))
