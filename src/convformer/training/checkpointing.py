"""The schedule on which a run's checkpoints are written."""

import copy
import math
import time
from typing import Any

from convformer.runs.checkpoints import save_checkpoint
from convformer.runs.directory import Run
from convformer.runs.record import EpochRecord

SAVE_INTERVAL_SECONDS = {"cpu": 0, "cuda": 60}  # GPU epochs are short, and last.pt has gigabytes


class CheckpointWriter:
    """Writes best.pt and last.pt together, so that a resumed run finds them consistent."""

    def __init__(self, run: Run, device_type: str) -> None:
        self._run, self._interval_seconds = run, SAVE_INTERVAL_SECONDS[device_type]
        self._last_save_time = -math.inf
        self._unsaved_best: dict[str, Any] | None = None

    def set_best(self, checkpoint: dict[str, Any]) -> None:
        """Copy the contents of best.pt, for the next save."""
        self._unsaved_best = copy.deepcopy(checkpoint)

    def save_if_due(
        self, state: dict[str, Any], history: list[EpochRecord], is_final: bool
    ) -> None:
        """Save at the end of an epoch, unless the previous save was within the interval."""
        if not is_final and time.monotonic() - self._last_save_time < self._interval_seconds:
            return
        if self._unsaved_best:
            save_checkpoint(self._run.best_path, self._unsaved_best)
        plain_history = [record.model_dump() for record in history]
        save_checkpoint(self._run.last_path, state | {"history": plain_history})
        self._run.update_record(history=history)
        self._unsaved_best, self._last_save_time = None, time.monotonic()
