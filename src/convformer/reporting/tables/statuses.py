"""The table of run statuses."""

import re
from collections import Counter
from collections.abc import Sequence

from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results.discovery import RunStatus
from convformer.reporting.tables.table import Row, Table
from convformer.runs.identity import compute_run_name

_MAX_ERROR_LENGTH = 200
# An error message can name any file or patient. Only these phrases of it are shown.
_PUBLIC_CAUSES = re.compile(
    r"out of memory|not enough memory|no space left|non-finite|permission denied|is damaged"
    r"|cannot be read",
    re.IGNORECASE,
)


def build_runs_table(statuses: Sequence[RunStatus], pseudonymizer: Pseudonymizer) -> Table:
    """Return each run's status and its cause, with the finished runs last."""
    rows: list[Row] = []
    for entry in sorted(statuses, key=lambda entry: entry.status == "finished"):
        tag = entry.record.tag if entry.record else None
        rows.append(
            {
                "Run": _format_run_name(entry, pseudonymizer),
                "Tag": pseudonymizer.filter_label(tag) if tag else None,
                "Status": entry.status,
                "Problem": _format_problem(entry, pseudonymizer),
            }
        )
    return Table("Runs", "", rows)


def describe_left_out_runs(statuses: Sequence[RunStatus]) -> list[str]:
    """Return a note that counts the left-out runs by cause, if there are any."""
    counts = Counter(entry.error_message for entry in statuses if entry.status == "left out")
    causes = "; ".join(f"{count} ({cause})" for cause, count in counts.items())
    return [f"Runs left out, which the table of runs names: {causes}."] if counts else []


def _format_run_name(entry: RunStatus, pseudonymizer: Pseudonymizer) -> str:
    """Return the directory's name, unless the user chose it and it is not a row's label."""
    name, record = entry.run.directory.resolve().name, entry.record
    if record and record.external is not None:
        return pseudonymizer.filter_label(record.external) if pseudonymizer.is_enabled else name
    if record and "scale" in record.settings:
        # The hashes differ if the run has an earlier name, or one for other data.
        words = compute_run_name(record.settings).rpartition("_")[0]
        if re.fullmatch(rf"{re.escape(words)}_[0-9a-f]{{8}}(_[0-9a-f]{{6}})?", name):
            return name
    return pseudonymizer.replace_name("Run", name)


def _format_problem(entry: RunStatus, pseudonymizer: Pseudonymizer) -> str | None:
    message = entry.error_message
    if not message or entry.status == "left out" or not pseudonymizer.is_enabled:
        return message[:_MAX_ERROR_LENGTH] or None
    pseudonym, cause = (
        pseudonymizer.replace_name("Message", message),
        _PUBLIC_CAUSES.search(message),
    )
    return f"{pseudonym} ({cause[0].lower()})" if cause else pseudonym
