"""File name conventions: scan extensions, case names, and the matching of masks to images."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

NIFTI_EXTENSIONS = (".nii.gz", ".nii")
NRRD_EXTENSIONS = (".seg.nrrd", ".nrrd", ".nhdr")
ITK_EXTENSIONS = (*NRRD_EXTENSIONS, ".mha", ".mhd")
JPEG_EXTENSIONS = (".jpg", ".jpeg")
RASTER_EXTENSIONS = (".png", *JPEG_EXTENSIONS, ".tif", ".tiff", ".bmp")
_SCAN_EXTENSIONS = NIFTI_EXTENSIONS + ITK_EXTENSIONS + RASTER_EXTENSIONS
MASK_SUFFIX = re.compile(r"[_\-. ](gt|mask|seg|segmentation|label|labels)$", re.IGNORECASE)
CHANNEL_SUFFIX = re.compile(r"_(\d{4})$")  # nnU-Net's convention


def get_extension(path: Path) -> str:
    """Return the scan extension in lower case, or "" for any other file."""
    name = path.name.lower()
    return next((extension for extension in _SCAN_EXTENSIONS if name.endswith(extension)), "")


def get_stem(path: Path) -> str:
    """Return the file name without its scan extension."""
    return path.name[: len(path.name) - len(get_extension(path))]


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores letter case, extra whitespace and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_hidden(name: str) -> bool:
    """Whether a file or directory name starts with a dot or is macOS archive metadata."""
    return name.startswith(".") or name == "__MACOSX"


def walk_files(
    directory: Path, excluded: Iterable[Path] = (), enter_once: bool = False
) -> Iterator[Path]:
    """Yield the non-hidden files in a fixed order, following symbolic links that form no loop.

    Args:
        directory: The directory to search recursively.
        excluded: Resolved directories to skip.
        enter_once: Whether to skip a directory that another path has already led to.
    """
    root = Path(os.path.realpath(directory))
    skipped_by_parent = {directory: {root, *root.parents, *excluded}}
    for parent, subdirectories, files in os.walk(directory, followlinks=True):
        skipped = skipped_by_parent.pop(Path(parent))
        candidates = [Path(parent, name) for name in subdirectories if not is_hidden(name)]
        subdirectories.clear()
        for path in sorted(candidates, key=lambda path: (path.is_symlink(), path)):
            if (resolved := Path(os.path.realpath(path))) not in skipped:
                skipped_by_parent[path] = skipped if enter_once else skipped.copy()
                skipped_by_parent[path].add(resolved)
                subdirectories.append(path.name)
        subdirectories.sort()
        yield from (Path(parent, name) for name in sorted(files) if not is_hidden(name))


def find_scan_files(directory: Path) -> list[Path]:
    """Return the files under `directory` that have a scan extension, which excludes DICOM."""
    return [path for path in walk_files(directory) if get_extension(path)]


def find_subdirectory(directory: Path, *candidates: str) -> Path | None:
    """Return the first of `candidates` that exists in `directory`, in any letter case."""
    children = directory.iterdir() if directory.is_dir() else ()
    by_name = {normalize_name(path.name): path for path in children if path.is_dir()}
    return next((by_name[key] for key in map(normalize_name, candidates) if key in by_name), None)


def get_case_name(path: Path, directory: Path) -> str:
    """Return the stem, prefixed by the subdirectories below `directory`: `a/b.png` gives `a_b`."""
    return "_".join([*path.relative_to(directory).parts[:-1], get_stem(path)])


def select_unique_names(candidates: Sequence[Sequence[str]]) -> Sequence[str]:
    """Return each item's candidate at the first index where all items differ, else at the last."""
    selected: Sequence[str] = ()
    for selected in zip(*candidates, strict=True):
        if len(set(map(normalize_name, selected))) == len(selected):
            break
    return selected


def format_file_stem(text: str) -> str:
    """Replace path separators, control characters and a leading dot by underscores."""
    return re.sub(r"^\.|[/\\\0-\x1f]", "_", text)


class MaskIndex:
    """A lookup from case names to mask files.

    Args:
        named_paths: Pairs of a mask's name and its path.
    """

    def __init__(self, named_paths: Iterable[tuple[str, Path]]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_base_name: dict[str, list[Path]] = defaultdict(list)
        for name, path in named_paths:
            base_name = MASK_SUFFIX.sub("", name).removesuffix("_0000")
            self._by_name[normalize_name(name)].append(path)
            self._by_base_name[normalize_name(base_name)].append(path)

    def find_masks(self, name: str) -> list[Path]:
        """Return the masks called `name`, or else those that add a suffix such as `_gt` to it."""
        key = normalize_name(name)
        return self._by_name.get(key) or self._by_base_name.get(key, [])
