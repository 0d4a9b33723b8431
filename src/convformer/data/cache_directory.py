"""Versions of a cache. Changed source files get a new version, so no reader's data ever changes."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

# This process holds a lock in each version that it has opened, until it exits.
_reader_locks: dict[Path, BaseFileLock] = {}


@contextmanager
def open_version(parent: Path, version: str) -> Iterator[Path]:
    """Yield the directory of one version, for exclusive validation or building.

    Afterwards it is kept for as long as this process lives, and the other versions that no living
    process has opened are deleted.
    """
    directory = parent / version
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(parent / ".lock"):
        directory.mkdir(exist_ok=True)  # another process may have deleted it in the meantime
        yield directory
        lock = _reader_locks.get(directory)
        if lock is None or not Path(lock.lock_file).exists():
            lock = FileLock(directory / f"reader_{uuid.uuid4().hex}.lock", thread_local=False)
            lock.acquire()
            _reader_locks[directory] = lock
        for other in filter(Path.is_dir, parent.iterdir()):
            if not _count_readers(other):
                shutil.rmtree(other, ignore_errors=True)


def _count_readers(directory: Path) -> int:
    """Count the locks that are held, and delete the lock files of processes that have ended."""
    reader_count = 0
    for path in directory.glob("reader_*.lock"):
        try:
            FileLock(path).acquire(blocking=False).lock.release()
        except (Timeout, PermissionError):
            reader_count += 1
        else:
            path.unlink(missing_ok=True)
    return reader_count
