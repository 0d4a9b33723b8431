"""The search of directories for scan files, without masks and earlier outputs."""

import logging
import os
import re
from functools import cache
from pathlib import Path

from convformer.data import names
from convformer.data.modalities import KITS_IMAGE_STEM, get_modality, has_mask_name
from convformer.errors import InputError
from convformer.runtime.outputs import list_generated_files

log = logging.getLogger(__name__)

_CHECK_OVERLAY_NAME = re.compile(r".+_[0-9a-f]{8}\.png")
_REPORT_TITLE = b"<title>convformer report</title>"


class InputSearch:
    """Searches directories and resolves paths. It caches what it reads about each directory.

    Args:
        output_directory: Skipped if it is inside a searched directory.
    """

    def __init__(self, output_directory: Path | None = None) -> None:
        self._list_entries = cache(_list_entries)
        self._list_generated_files = cache(list_generated_files)
        self._list_output_subdirectories = cache(_list_output_subdirectories)
        self.resolve_directory = cache(self.resolve_path)
        self._output_directory = output_directory and self.resolve_path(output_directory)

    def resolve_path(self, path: Path) -> Path:
        """Return the absolute path without links or `..`, in the letter case that is stored."""
        resolved = Path(os.path.realpath(path))  # `Path.resolve` raises on a symbolic link loop
        if not resolved.name:
            return resolved
        parent = self.resolve_directory(resolved.parent)
        entries = self._list_entries(parent)
        if resolved.name in entries or not resolved.exists():
            return parent / resolved.name
        key = names.normalize_name(resolved.name)  # the file system ignores letter case
        matches = (entry for entry in entries if names.normalize_name(entry) == key)
        return parent / min(matches, default=resolved.name)

    def list_scan_files(self, directory: Path) -> list[Path]:
        """Return the files under `directory` that have a scan extension or are DICOM.

        Raises:
            InputError: If there are none, apart from masks and outputs.
        """
        output, root = self._output_directory, self.resolve_directory(directory)
        excluded = [output] if output and root in output.parents else []
        files = [
            path
            for path in names.walk_files(directory, excluded, enter_once=True)
            if names.get_extension(path) or is_dicom(path)
        ]
        masks = _find_masks(files)
        scan_files = [path for path in files if not (path in masks or self._is_generated(path))]
        if not scan_files:
            cause = ", only masks and outputs of convformer" if files else ""
            raise InputError(f"There are no scans in {directory}{cause}. Check the path.")
        if skipped_count := len(files) - len(scan_files):
            log.info("Skipping %d masks and earlier outputs in %s.", skipped_count, directory)
        return scan_files

    def _is_generated(self, path: Path) -> bool:
        """Whether a command wrote the file, with any of its ancestors as the output directory."""
        resolved = self.resolve_path(path)
        if resolved.parent.name == "checks" and _CHECK_OVERLAY_NAME.fullmatch(resolved.name):
            return True
        return any(
            resolved in self._list_generated_files(directory)
            or resolved.parts[len(directory.parts)] in self._list_output_subdirectories(directory)
            for directory in resolved.parents
        )


def is_dicom(path: Path) -> bool:
    """Whether a file is DICOM. pydicom is imported on the first call."""
    from convformer.data.formats.dicom import headers

    return headers.is_dicom(path)


def _find_masks(files: list[Path]) -> set[Path]:
    """Return 3D Slicer's segmentations, and the files that are named as the mask of a sibling."""
    stems = {(path.parent, names.get_stem(path)) for path in files}
    case_directories = {
        path.parent
        for path in files
        if get_modality(path) or names.get_stem(path).lower() in (KITS_IMAGE_STEM, "image")
    }
    return {
        path
        for path in filter(has_mask_name, files)
        if path.parent in case_directories
        or names.get_extension(path) == ".seg.nrrd"
        or (
            (match := names.MASK_SUFFIX.search(stem := names.get_stem(path)))
            and (path.parent, stem[: match.start()]) in stems
        )
    }


def _list_entries(directory: Path) -> set[str]:
    try:
        return {path.name for path in directory.iterdir()}
    except OSError:  # absent, or not readable
        return set()


def _list_output_subdirectories(directory: Path) -> list[str]:
    """Name the subdirectories of a run, an evaluation or a report, which may have no manifest."""
    entries = _list_entries(directory)
    subdirectories = ["predictions"] if entries & {"run.json", "scores.csv"} else []
    page_path = directory / "index.html"
    if "figures" in entries and page_path.is_file():
        with page_path.open("rb") as file:
            if _REPORT_TITLE in file.read(1024):
                subdirectories.append("figures")
    return subdirectories
