"""A run's directory and the files in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from pydantic import ValidationError

from convformer.errors import InputError, summarize_exception
from convformer.runs.record import FORMAT_VERSION, RunRecord
from convformer.runtime.files import read_json, remove_temporary_files, write_json, write_text


def read_config_file(path: Path) -> dict[str, Any]:
    """Read a resolved config as plain data, or raise `InputError` if it is not a YAML mapping."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path} ({summarize_exception(error)}).") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no settings. Give a run's config.yaml.")
    return config


@dataclass(frozen=True)
class Run:
    """The directory of one run. It need not exist yet."""

    directory: Path

    @property
    def best_path(self) -> Path:
        """The checkpoint of the best validation epoch."""
        return self.directory / "best.pt"

    @property
    def last_path(self) -> Path:
        """The checkpoint from which an unfinished run resumes."""
        return self.directory / "last.pt"

    @property
    def scores_path(self) -> Path:
        """The test scores."""
        return self.directory / "scores.csv"

    @property
    def validation_scores_path(self) -> Path:
        """The validation scores, on the scans' own grids. Runs of version 0.1.0 have none."""
        return self.directory / "validation_scores.csv"

    @property
    def predictions_directory(self) -> Path:
        """The test masks."""
        return self.directory / "predictions"

    @property
    def config_path(self) -> Path:
        """The resolved config."""
        return self.directory / "config.yaml"

    @property
    def record_path(self) -> Path:
        """The `RunRecord`."""
        return self.directory / "run.json"

    @property
    def log_path(self) -> Path:
        """The log of every attempt at the run."""
        return self.directory / "train.log"

    def is_finished(self) -> bool:
        """Whether the run has been trained and scored."""
        record = self.read_record()
        return record is not None and record.status == "finished" and self.scores_path.exists()

    def read_record(self) -> RunRecord | None:
        """Read `run.json`, or return None if the run has not started.

        Raises:
            InputError: If the file is damaged or has a newer format.
        """
        path = self.record_path
        if not path.exists():
            return None
        try:
            stored = read_json(path)
            if stored.get("format", FORMAT_VERSION) <= FORMAT_VERSION:
                # A run that failed before its settings were recorded has stored nothing else.
                is_stub = stored.keys() == {"format", "status", "error"}
                return None if is_stub else RunRecord.model_validate(stored)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        except (ValueError, AttributeError, TypeError) as error:
            cause = summarize_exception(error)
        else:
            raise InputError(
                f"{path} has format {stored['format']}. Upgrade convformer to read it."
            )
        raise InputError(f"{path} is damaged ({cause}). Restore it, or move the run.")

    def read_config(self) -> dict[str, Any]:
        """Read `config.yaml` as plain data, because it may predate today's settings and ranges.

        Raises:
            InputError: If the file does not exist or is damaged.
        """
        if not self.config_path.is_file():
            raise InputError(f"{self.directory} is not a run: it has no config.yaml.")
        return read_config_file(self.config_path)

    def write_config(self, config: dict[str, Any]) -> None:
        """Write `config.yaml`, atomically."""
        write_text(self.config_path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def require_record(self) -> RunRecord:
        """As `read_record`, but raise `InputError` if the directory is not a run."""
        if record := self.read_record():
            return record
        raise InputError(f"{self.directory} is not a run: it has no run.json.")

    def update_record(self, **fields: Any) -> None:
        """Set these fields of `run.json`. The first call must give all of the required ones."""
        stored = self.read_record()
        previous = stored.model_dump(exclude_unset=True) if stored else {}
        record = RunRecord.model_validate({"format": FORMAT_VERSION} | previous | fields)
        write_json(self.record_path, record.model_dump(exclude_unset=True))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the run's write lock, which the system releases if the process dies.

        Raises:
            InputError: If another process holds it.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.directory / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another process is writing {self.directory}. Wait for it, or stop it."
            ) from None
        with lock:
            remove_temporary_files(self.directory)  # of a killed process
            yield
