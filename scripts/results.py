"""Rebuild the tables in docs/ from the per-case scores in results/.

python scripts/results.py                         rebuild the tables
python scripts/results.py acdc outputs/acdc_*     first copy these finished runs to results/acdc/

A block `<!-- acdc+isic table1 notes -->` gets the table `table1` of the runs in both directories.
Without the word `notes`, it gets no notes.
"""

import json
import re
import shutil
import sys
from pathlib import Path

from convformer.reporting.results.discovery import find_runs
from convformer.reporting.results.grouping import collect_studies
from convformer.reporting.tables.build import build_tables
from convformer.reporting.tables.rendering import escape_markdown, format_pipe_table
from convformer.runs.directory import Run
from convformer.runtime.files import write_text

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
PAGE_PATHS = [Path(__file__).parents[1] / f"docs/{name}.md" for name in ("results", "accuracy")]
TABLE_BLOCK = re.compile(
    r"(?P<start><!-- (?P<directories>[\w+]+) (?P<kind>\w+)(?P<notes> notes)? -->\n)"
    r".*?(?P<end><!-- end -->)",
    re.DOTALL,
)


def publish_run(run: Run, output_directory: Path) -> None:
    """Copy a run's scores and its record, as single-line JSON without the local data path."""
    record, published_run = run.require_record(), Run(output_directory / run.directory.name)
    data = record.data.model_copy(update={"root": f"data/{record.settings['dataset']['name']}"})
    fields = record.model_copy(update={"data": data}).model_dump(exclude_unset=True)
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    write_text(published_run.record_path, text + "\n")
    shutil.copyfile(run.scores_path, published_run.scores_path)


def rebuild_tables(page: str) -> str:
    """Return `page` with a new table between each `<!-- directory kind -->` and `<!-- end -->`."""
    tables_by_directories = {}
    for names in {match["directories"] for match in TABLE_BLOCK.finditer(page)}:
        runs = [run for name in names.split("+") for run in find_runs(RESULTS_DIRECTORY / name)]
        tables_by_directories[names] = build_tables(*collect_studies(runs))

    def format_block(match: re.Match[str]) -> str:
        (table,) = tables_by_directories[match["directories"]][match["kind"]]
        paragraphs = [format_pipe_table(table)]
        if match["notes"]:
            paragraphs.append(escape_markdown(" ".join(table.notes + table.legend)))
        return match["start"] + "\n\n".join(paragraphs) + "\n" + match["end"]

    return TABLE_BLOCK.sub(format_block, page)


if __name__ == "__main__":
    for run in map(Run, map(Path, sys.argv[2:])):
        if run.is_finished():
            publish_run(run, RESULTS_DIRECTORY / sys.argv[1])
    for page_path in PAGE_PATHS:
        write_text(page_path, rebuild_tables(page_path.read_text(encoding="utf-8")))
