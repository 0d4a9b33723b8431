"""The estimated remaining time of a sweep."""

import logging
import statistics
import time
from collections.abc import Hashable

from tqdm import tqdm

log = logging.getLogger(__name__)


class SweepTimer:
    """Assumes that each remaining job takes the mean time of the successful ones."""

    def __init__(self, job_count: int, device_count: int) -> None:
        self._remaining_count, self._device_count = job_count, device_count
        self._start_times: dict[Hashable, float] = {}
        self._durations: list[float] = []

    def start_job(self, job_id: Hashable) -> None:
        """Record the start of a job."""
        self._start_times[job_id] = time.monotonic()

    def finish_job(self, job_id: Hashable, succeeded: bool) -> None:
        """Record the end of a job, and log the estimate if there is one."""
        now, start_time = time.monotonic(), self._start_times.pop(job_id)
        self._remaining_count -= 1
        if succeeded:
            self._durations.append(now - start_time)
        if not (self._durations and self._remaining_count):
            return
        mean = statistics.fmean(self._durations)
        completed = sum(min(mean, now - start) for start in self._start_times.values())
        parallel_count = min(self._device_count, self._remaining_count)
        seconds = (mean * self._remaining_count - completed) / parallel_count
        log.info(
            "Sweep: about %s left (jobs: %d)", tqdm.format_interval(seconds), self._remaining_count
        )
