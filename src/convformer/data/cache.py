"""The on-disk cache of validated and resampled cases: two flat files and an index."""

import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from convformer.data.cache_directory import open_version
from convformer.data.cache_entry import Entry, describe_case
from convformer.data.case import Case
from convformer.data.label_scheme import LabelScheme
from convformer.data.labels import (
    Classes,
    clear_ignored_voxels,
    infer_classes,
    parse_classes,
)
from convformer.data.masks import check_masks_agree
from convformer.data.preprocess import Preprocessing, resize_labels
from convformer.errors import DataErrors, InputError, catch_input_error
from convformer.runtime.files import compute_digest, write_atomically, write_text
from convformer.runtime.parallel import map_in_threads, track_progress

log = logging.getLogger(__name__)
Result = TypeVar("Result")

CACHE_VERSION = 3  # increment it whenever the same source files would be cached differently
_INDEX_FILE, _IMAGES_FILE, _MASKS_FILE = "index.json", "images.bin", "masks.bin"
_IMAGE_DTYPE, _MASK_DTYPE = np.dtype("<f2"), np.dtype("u1")


class _CacheIndex(BaseModel):
    """The schema of `index.json`."""

    preprocessing: Preprocessing
    classes: Classes
    entries: dict[str, Entry]
    file_stamps: list[list[int]]  # of the images and the masks, to detect damage


@dataclass(frozen=True)
class Cache:
    """Read access to preprocessed slices.

    Attributes:
        directory: The location of the cache files.
        preprocessing: The preprocessing that was applied, with the detected channels.
        classes: Class names by label.
        entries: The entry of each case, by case name.
    """

    directory: Path
    preprocessing: Preprocessing
    classes: Classes
    entries: dict[str, Entry]

    def read_slices(self, slices: range) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 images (N, size, size, C) and uint8 class indices (N, size, size).

        With `preprocessing.patches`, slices differ in size, so use `map_case`.
        """
        mask_shape = (self.preprocessing.size,) * 2
        image_shape = (*mask_shape, self.preprocessing.channels)
        images = self._read_array(_IMAGES_FILE, _IMAGE_DTYPE, image_shape, slices)
        masks = self._read_array(_MASKS_FILE, _MASK_DTYPE, mask_shape, slices)
        return images.astype(np.float32), masks

    def map_case(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Map one case read-only: float16 (slices, rows, columns, C), and uint8 class indices."""
        entry, channel_count = self.entries[name], self.preprocessing.channels
        shape = (entry.shape[0], *entry.plane_shape)
        image_offset = entry.offset * channel_count * _IMAGE_DTYPE.itemsize
        images_path, masks_path = self.directory / _IMAGES_FILE, self.directory / _MASKS_FILE
        return (
            np.memmap(images_path, _IMAGE_DTYPE, "r", image_offset, (*shape, channel_count)),
            np.memmap(masks_path, _MASK_DTYPE, "r", entry.offset, shape),
        )

    def _read_array(
        self, file_name: str, dtype: np.dtype, slice_shape: tuple[int, ...], slices: range
    ) -> np.ndarray:
        # Not memory-mapped: every page that was read would count towards resident memory.
        slice_size = int(np.prod(slice_shape))
        offset = slices.start * slice_size * dtype.itemsize
        path = self.directory / file_name
        values = np.fromfile(path, dtype, slice_size * len(slices), offset=offset)
        return values.reshape(len(slices), *slice_shape)


def open_cache(
    parent_directory: Path,
    cases: Sequence[Case],
    preprocessing: Preprocessing,
    classes: Classes | None,
    problems: Sequence[str] = (),
) -> Cache:
    """Return the cache of `cases`, building it if it is missing, damaged or out of date.

    Args:
        parent_directory: Holds one subdirectory for each combination of the other arguments.
        cases: The cases to cache.
        preprocessing: Its `channels` and `colour` are replaced by those detected in the files.
        classes: Class names by label; None infers them from the masks.
        problems: Messages from file discovery, to be raised together with decoding errors.

    Raises:
        DataErrors: If `problems` is not empty or any case is invalid.
    """
    preprocessing = replace(preprocessing, channels=1, colour=False)
    case_names = [case.name for case in cases]
    case_paths = [[path.absolute() for path in case.images + case.masks] for case in cases]
    key_parts = [CACHE_VERSION, case_names, case_paths, asdict(preprocessing), classes]
    extra_labels = [case.label_scheme.find_extra_labels(classes or {}) for case in cases]
    key = compute_digest([*key_parts, extra_labels] if any(extra_labels) else key_parts)
    stamp = compute_digest([_read_source_stamps(path) for paths in case_paths for path in paths])
    with open_version(parent_directory / key[:16], stamp[:16]) as directory:
        index = None if problems else _read_intact_index(directory)
        if index is None:
            log.info("Checking and resampling %d cases into %s", len(cases), directory.parent)
            index = _build_cache(directory, cases, preprocessing, classes, list(problems))
    return Cache(directory, index.preprocessing, parse_classes(index.classes), index.entries)


def _read_intact_index(directory: Path) -> _CacheIndex | None:
    try:
        index = _CacheIndex.model_validate_json((directory / _INDEX_FILE).read_bytes())
        return index if index.file_stamps == _read_cache_stamps(directory) else None
    except (FileNotFoundError, ValidationError):
        return None


def _read_cache_stamps(directory: Path) -> list[list[int]]:
    statuses = ((directory / name).stat() for name in (_IMAGES_FILE, _MASKS_FILE))
    return [[status.st_size, status.st_mtime_ns] for status in statuses]


def _read_source_stamps(path: Path) -> list[tuple[int, ...]]:
    """The size and timestamps of a file, and of the data file of a detached header."""
    is_header = path.suffix.lower() in (".nhdr", ".mhd")
    paths = sorted(path.parent.glob(f"{glob.escape(path.stem)}.*")) if is_header else [path]
    statuses = (item.stat() for item in paths if item.exists())
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def _map_cases(
    function: Callable[[Case], Result], cases: Sequence[Case], description: str, problems: list[str]
) -> Iterator[tuple[Case, Result]]:
    """Yield each case with its result, or append its `InputError` message to `problems`."""
    results = map_in_threads(lambda case: catch_input_error(function, case), cases)
    for case, result in zip(cases, track_progress(results, description, len(cases)), strict=True):
        if not isinstance(result, InputError):
            yield case, result
        elif str(result) not in problems:
            problems.append(str(result))


def _detect_channels(preprocessing: Preprocessing, cases: Sequence[Case]) -> Preprocessing:
    """Set `channels` and `colour`. An RGB image with three equal channels counts as grayscale."""

    def inspect_channels(case: Case) -> tuple[int, bool, bool]:
        scan = case.open().scan
        is_rgb = scan.is_raster and len(case.images) == 1 and scan.pixels.shape[3] == 3
        has_colour = is_rgb and bool(np.ptp(scan.pixels[:, ::4, ::4], axis=3).any())
        channel_count = 1 if is_rgb and not has_colour else scan.pixels.shape[3]
        return channel_count, has_colour, scan.is_raster

    results = _map_cases(inspect_channels, cases, "channels", [])
    for _, (channel_count, has_colour, is_raster) in results:
        if channel_count > 1 or not is_raster or preprocessing.window:
            return replace(preprocessing, channels=channel_count, colour=has_colour)
    return preprocessing


def _build_cache(
    directory: Path,
    cases: Sequence[Case],
    preprocessing: Preprocessing,
    configured_classes: Classes | None,
    problems: list[str],
) -> _CacheIndex:
    """Write the images and masks, then the index, whose presence marks the cache as complete."""
    (directory / _INDEX_FILE).unlink(missing_ok=True)
    preprocessing = _detect_channels(preprocessing, cases)
    if configured_classes:
        scheme = cases[0].label_scheme if cases else LabelScheme()
        mask_paths = (path for case in cases for path in case.masks)
        check_masks_agree(mask_paths, scheme.extend_classes(configured_classes))
    classes = configured_classes or infer_classes(
        values
        for _, values in _map_cases(
            lambda case: case.inspect_ground_truth(), cases, "labels", problems
        )
    )
    entries, slice_count, pixel_count = {}, 0, 0
    with (
        write_atomically(directory / _IMAGES_FILE) as images_path,
        write_atomically(directory / _MASKS_FILE) as masks_path,
        images_path.open("wb") as images_file,
        masks_path.open("wb") as masks_file,
    ):
        results = _map_cases(
            lambda case: _preprocess_case(case, preprocessing, classes), cases, "cases", problems
        )
        for case, (entry, image, mask) in results:
            images_file.writelines(plane.tobytes() for plane in image)
            masks_file.write(mask.tobytes())
            entries[case.name] = entry._replace(start=slice_count, offset=pixel_count)
            slice_count, pixel_count = slice_count + len(mask), pixel_count + mask.size
        if problems:
            raise DataErrors(problems)
    stamps = _read_cache_stamps(directory)
    index = _CacheIndex(
        preprocessing=preprocessing, classes=classes, entries=entries, file_stamps=stamps
    )
    text = index.model_dump_json()
    write_text(directory / _INDEX_FILE, text)
    return _CacheIndex.model_validate_json(text)  # with the types that a later call reads


def _preprocess_case(
    case: Case, preprocessing: Preprocessing, classes: Classes
) -> tuple[Entry, np.ndarray, np.ndarray]:
    """Return the case's entry, as if it were the first, and its cached image and mask."""
    scan = case.open().scan
    ground_truth = case.load_ground_truth(scan, classes)
    shape = preprocessing.compute_resampled_shape(scan)
    plane_dtype = (_IMAGE_DTYPE, (*shape, preprocessing.channels))
    image = np.fromiter(preprocessing.resample_slices(scan), plane_dtype, scan.shape[0])
    labels = resize_labels(ground_truth, shape)
    image, mask = map(preprocessing.find_transform(scan).apply_forward, (image, labels))
    if not preprocessing.patches:
        corner = preprocessing.find_covering_corner(clear_ignored_voxels(mask))
        image, mask = preprocessing.crop(image, corner), preprocessing.crop(mask, corner)
    cached_count, total_count = (np.count_nonzero(clear_ignored_voxels(x)) for x in (mask, labels))
    if cached_count < total_count:
        raise InputError(
            f"The labels of {case.masks[0]} do not fit in a crop of {preprocessing.size} pixels at "
            f"{preprocessing.spacing_mm} mm. Increase dataset.spacing_mm, set it to null, or set "
            "dataset.patches=true."
        )
    return describe_case(scan, ground_truth, mask, labels.size, len(classes)), image, mask
