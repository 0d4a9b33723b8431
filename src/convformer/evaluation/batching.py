"""Grouping of cases into batches whose memory use is bounded, whatever the number of cores."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import nibabel as nib
from PIL import Image

from convformer.data import names
from convformer.data.case import Case
from convformer.data.formats.loading import translate_read_errors
from convformer.errors import InputError
from convformer.runtime.parallel import map_in_threads, track_progress

Result = TypeVar("Result")

MAX_BATCH_CASE_COUNT = 16
MAX_BATCH_VOXEL_COUNT = 512 * 512 * 256


def generate_case_batches(cases: Sequence[Case], description: str) -> Iterator[list[Case]]:
    """Yield consecutive cases that may be in memory at once, with a progress bar.

    A case above `MAX_BATCH_VOXEL_COUNT`, or of unknown size, is a batch of its own.
    """
    batch: list[Case] = []
    batch_voxel_count = 0.0
    for case in track_progress(cases, description):
        voxel_count = sum(map(_read_voxel_count, case.images))
        batch_voxel_count += voxel_count
        if batch and (
            len(batch) == MAX_BATCH_CASE_COUNT or batch_voxel_count > MAX_BATCH_VOXEL_COUNT
        ):
            yield batch
            batch, batch_voxel_count = [], voxel_count
        batch.append(case)
    if batch:
        yield batch


def map_cases(
    function: Callable[[Case], Result], cases: Sequence[Case], description: str
) -> list[Result]:
    """Return `function(case)` for each case, running the cases of each batch in parallel."""
    batches = generate_case_batches(cases, description)
    return [result for batch in batches for result in map_in_threads(function, batch)]


def _read_voxel_count(path: Path) -> float:
    """Read the size in a file's header; infinity if that fails, which opening the case reports."""
    extension = names.get_extension(path)
    try:
        with translate_read_errors(path):
            if extension in names.NIFTI_EXTENSIONS:
                return math.prod(nib.load(path).shape)  # type: ignore[attr-defined]
            if extension in names.RASTER_EXTENSIONS:
                with Image.open(path) as image:
                    return math.prod(image.size) * getattr(image, "n_frames", 1)
            if extension in names.ITK_EXTENSIONS:
                import SimpleITK as sitk

                reader = sitk.ImageFileReader()
                reader.SetFileName(str(path))
                reader.ReadImageInformation()
                return math.prod(reader.GetSize())
    except InputError:
        pass
    return math.inf
