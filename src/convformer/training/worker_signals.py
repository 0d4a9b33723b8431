"""Data loader workers that leave Slurm's signals to their parent process."""

import multiprocessing
import os
import signal
import sys
import threading


def ignore_scheduler_signals(worker_index: int) -> None:
    """A `worker_init_fn` that ignores SIGTERM, SIGUSR1 and SIGUSR2 from all but the parent.

    Slurm signals every process of a task, and submitit in the parent decides whether to requeue.
    The parent's own SIGTERM must still end the worker, or Python would hang at exit.
    """
    if sys.platform == "linux":
        signals = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        threading.Thread(target=_exit_on_parent_signal, args=(signals,), daemon=True).start()


def _exit_on_parent_signal(signals: set[signal.Signals]) -> None:
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo(signals).si_pid != parent.pid:
        pass
    os._exit(0)
