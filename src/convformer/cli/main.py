"""`convformer COMMAND`. A command's module is imported only when it runs, so --help is instant."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from convformer._version import __version__
from convformer.cli.logging_setup import start_logging
from convformer.errors import InputError

_OVERRIDES_HELP = """\
settings (default first):
  dataset=acdc|isic|ich|folder|phantom      dataset.root=data/<dataset>
  backbone=setr|transunet|transfuse|fatnet|patcher|hourglass|unet
  fix=convformer|none|reattention|layerscale|refiner|identity      fix.alpha=0.4
  scale=paper|compact|tiny                  recipe=paper|short|best|patches
  experiment=demo|table1|table2|controls|laptop|auto
  seed=0  trainer.epochs=N  trainer.device=auto  output_root=outputs
--cfg job prints them all.
"""


def build_parser() -> argparse.ArgumentParser:
    """The parser of all subcommands."""
    parser = argparse.ArgumentParser(
        prog="convformer", description="Train, score and apply ConvFormer and its baselines."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        formatter = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(
            name, help=summary, description=summary, formatter_class=formatter
        )

    def add_hydra_command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = add_command(name, summary)
        subparser.epilog = _OVERRIDES_HELP
        subparser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        subparser.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=A,B")
        subparser.add_argument("-c", "--cfg", choices=["job"], help="print the config and stop")
        subparser.add_argument(
            "-cd", "--config-dir", type=Path, help="a directory of your own configs"
        )
        subparser.add_argument(
            "--from-config", type=Path, metavar="FILE", help="start from a run's config.yaml"
        )
        return subparser

    add_hydra_command("train", "Train, select on validation, and score the test split.")
    add_hydra_command("check", "List every problem in a data set, summarise it, and draw overlays.")
    add_hydra_command("bench", "Time training and inference on synthetic batches.")

    subparser = add_command("runs", "List runs with the settings that differ between them.")
    subparser.add_argument(
        "directory", nargs="?", type=Path, default=Path("outputs"), metavar="DIRECTORY"
    )

    subparser = add_command("evaluate", "Score a run or an ensemble, on its own or other data.")
    subparser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="several form an ensemble"
    )
    subparser.add_argument("--name", help="an ensemble's name in reports; default: that of --out")
    subparser.add_argument(
        "--split", choices=["train", "validation", "test", "all"], default="test"
    )
    subparser.add_argument("--root", type=Path, help="another data root, in the same layout")
    subparser.add_argument("--out", type=Path, help="default: a directory under RUN/evaluations")
    subparser.add_argument("--device", default="auto")

    subparser = add_command("predict", "Write masks for new scans, each on its own grid.")
    subparser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="several form an ensemble"
    )
    subparser.add_argument(
        "--input", nargs="+", type=Path, required=True, help="files or directories"
    )
    subparser.add_argument("--out", type=Path, required=True)
    subparser.add_argument(
        "--tta",
        action=argparse.BooleanOptionalAction,
        help="average over small rotations and a zoom; default: as the run's recipe",
    )
    subparser.add_argument(
        "--probabilities", action="store_true", help="also save the probabilities"
    )
    subparser.add_argument(
        "--format", choices=["acdc", "isic"], help="use that challenge's file names and values"
    )
    subparser.add_argument("--device", default="auto")

    subparser = add_command(
        "score", "Score any tool's masks, into a directory that `report` reads."
    )
    subparser.add_argument(
        "--pred", type=Path, required=True, help="a directory of predicted masks"
    )
    truth = subparser.add_mutually_exclusive_group(required=True)
    truth.add_argument("--truth", type=Path, help="a directory of true masks")
    truth.add_argument("--like", type=Path, metavar="RUN", help="take this run's test cases")
    subparser.add_argument("--out", type=Path, required=True)
    subparser.add_argument("--name", help="the row's name in reports; default: the name of --out")
    subparser.add_argument(
        "--only-predicted", action="store_true", help="skip cases without a mask"
    )

    subparser = add_command(
        "report", "Tables, statistics and figures from every run under a directory."
    )
    subparser.add_argument("directory", type=Path, metavar="DIRECTORY")
    subparser.add_argument("--out", type=Path, help="default: DIRECTORY/report")
    subparser.add_argument("--tables-only", action="store_true", help="draw no figures")
    subparser.add_argument(
        "--split", choices=["test", "validation"], default="test", help="the scores to report"
    )
    subparser.add_argument("--baseline", metavar="NAME", help="test every row against this one")
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    subparser.add_argument(
        "--rows", metavar="NAME", help="show only these, in order; * is a wildcard", **repeatable
    )
    subparser.add_argument(
        "--metrics", metavar="METRIC", help="those of Table 1, such as dice hd95", **repeatable
    )
    subparser.add_argument(
        "--dataset-name", metavar="[OLD=]NEW", help="a data set's name in the report", **repeatable
    )
    subparser.add_argument(
        "--show-scans", action="store_true", help="draw scans, which can have burned-in text"
    )
    subparser.add_argument(
        "--show-names", action="store_true", help="show scans, names, paths and error messages"
    )
    subparser.add_argument(
        "--key",
        type=Path,
        metavar="FILE",
        help="maps pseudonyms to names; default: DIRECTORY/report_key.csv",
    )

    subparser = add_command("export", "Write a run's model as ONNX, checked against onnxruntime.")
    subparser.add_argument("run", type=Path, metavar="RUN")
    subparser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's, and return its exit status."""
    parser = build_parser()
    arguments, unparsed = parser.parse_known_args(argv)
    if "overrides" in arguments and not any(token.startswith("-") for token in unparsed):
        arguments.overrides += unparsed  # those that follow a flag
    elif unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # tables hold ± and α; not every terminal does
        sys.stdout.reconfigure(errors="replace")
    start_logging()
    try:
        command_module = import_module(f"convformer.cli.commands.{arguments.command}")
        return int(command_module.run_command(arguments) or 0)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        print(
            f"error: not enough memory for `convformer {arguments.command}`{detail}. Close other "
            "programs, or use a machine or a job with more memory.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
