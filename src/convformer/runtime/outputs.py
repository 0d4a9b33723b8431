"""Output directories, in which a command replaces only generated files that were not edited."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from convformer.errors import InputError
from convformer.runtime.files import compute_file_digest
from convformer.runtime.manifest import STATE_DIRECTORY_NAME, Manifest

logger = logging.getLogger(__name__)

MAX_LISTED_CONFLICTS = 5


class OutputDirectory:
    """A locked directory that receives groups of files. See `open_output_directory`.

    Attributes:
        path: The directory.
        state_directory: Its hidden subdirectory, for the manifest, the lock and staged files.
        manifest: The digests of the generated files.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.state_directory = path, path / STATE_DIRECTORY_NAME
        self.manifest = Manifest(path)

    def create_staging_directory(self) -> Path:
        """Create an empty directory for `publish_files`. This method is thread-safe."""
        return Path(tempfile.mkdtemp(dir=self.state_directory / "staging"))

    def check_replaceable(
        self, names: Iterable[str], new_digests: Mapping[str, str] | None = None
    ) -> None:
        """Check that each file is absent, or generated and unedited.

        Args:
            names: Relative POSIX paths.
            new_digests: The digests of the replacements, by name. A file with the same contents
                as its replacement is always replaceable.

        Raises:
            InputError: Naming the files that are not.
        """
        conflicts = [
            conflict
            for name in names
            if (conflict := self._describe_conflict(name, (new_digests or {}).get(name)))
        ]
        if conflicts:
            if (unlisted_count := len(conflicts) - MAX_LISTED_CONFLICTS) > 0:
                conflicts[MAX_LISTED_CONFLICTS:] = [f"{unlisted_count} more files conflict"]
            pronoun = "it" if len(conflicts) == 1 else "them"
            raise InputError(
                f"{'; '.join(conflicts)}. To have {pronoun} overwritten, move or delete {pronoun} "
                "first; or choose another --out."
            )

    def adopt_file(self, name: str) -> None:
        """Record a file's current contents as generated, in a group of its own."""
        self.manifest.append_group({name: [compute_file_digest(self.path / name)]})

    def publish_files(self, staging_directory: Path) -> None:
        """Move the staged files into the directory, as one group.

        An earlier group that shares a file with this one is superseded: its other files are
        removed unless they were edited. Unrelated groups, such as another command's, remain.

        Raises:
            InputError: If a target is not replaceable. Nothing is moved.
        """
        digests = {
            path.relative_to(staging_directory).as_posix(): compute_file_digest(path)
            for path in sorted(staging_directory.rglob("*"))
            if path.is_file()
        }
        self.check_replaceable(digests, digests)
        previous = self.manifest.merge_groups(digests)
        # Both versions are recorded first, so that a killed process leaves no file unlisted.
        self.manifest.append_group(
            previous | {name: [*previous.get(name, []), digest] for name, digest in digests.items()}
        )
        group = {name: [digest] for name, digest in digests.items()}
        for name in sorted(previous.keys() - digests.keys()):
            if self._describe_conflict(name):
                group[name] = previous[name]
            else:
                self._remove_file(name)
        for name in digests:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staging_directory / name, self.path / name)
        self.manifest.append_group(group)
        shutil.rmtree(staging_directory)

    def _describe_conflict(self, name: str, new_digest: str | None = None) -> str | None:
        path, digests = self.path / name, self.manifest.get_digests(name)
        if not os.path.lexists(path):
            parent = next(parent for parent in path.parents if os.path.lexists(parent))
            return None if parent.is_dir() else f"{parent} is not a directory"
        if path.is_file() and compute_file_digest(path) in (new_digest, *(digests or ())):
            return None
        if digests is None:
            return f"{path} exists, and convformer has no record of writing it"
        if not digests:
            return f"{path} may have been edited since an earlier version of convformer wrote it"
        return f"{path} was edited after convformer wrote it"

    def _remove_file(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):  # the first parent that is not empty ends the loop
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()


@contextmanager
def open_output_directory(directory: Path) -> Iterator[OutputDirectory]:
    """Create and lock `directory`, waiting for any other process that holds its lock."""
    state_directory = directory / STATE_DIRECTORY_NAME
    state_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(state_directory / "lock")
    try:
        held_lock = lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another process that is writing to %s", directory)
        held_lock = lock.acquire()
    with held_lock:
        staging_root = state_directory / "staging"
        shutil.rmtree(staging_root, ignore_errors=True)  # left by a killed process
        staging_root.mkdir(exist_ok=True)
        try:
            output = OutputDirectory(directory)
            output.manifest.compact_log()
            yield output
        finally:
            shutil.rmtree(staging_root, ignore_errors=True)


@contextmanager
def stage_outputs(directory: Path, planned: Iterable[str] = ()) -> Iterator[Path]:
    """Lock `directory` and yield a temporary directory, whose files are published on success.

    See `OutputDirectory.publish_files`. If the block raises, no file is replaced.

    Args:
        directory: The output directory, which is created if necessary.
        planned: Relative POSIX paths to check on entry, before the work that produces them.

    Raises:
        InputError: If a target exists that was not generated, or that was edited since.
    """
    with open_output_directory(directory) as output:
        output.check_replaceable(planned)
        staging_directory = output.create_staging_directory()
        yield staging_directory
        output.publish_files(staging_directory)


def list_generated_files(directory: Path) -> set[Path]:
    """Return the files, edited or not, that commands wrote with `directory` as their output."""
    return {directory / name for name in Manifest(directory).groups_by_name}
