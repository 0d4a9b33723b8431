"""The download layout of ISIC 2018, Task 1."""

from pathlib import Path

import numpy as np
from typing_extensions import override

from convformer.data import names
from convformer.data.case import Case, Dataset, DiscoveryResult, pair_directories
from convformer.data.formats.loading import open_file, translate_read_errors
from convformer.data.formats.raster import open_raster
from convformer.data.labels import Classes, convert_to_indices
from convformer.data.scan import Scan, Source, check_same_grid

IMAGE_DIRECTORY = "ISIC2018_Task1-2_Training_Input"
MASK_DIRECTORY = "ISIC2018_Task1_Training_GroundTruth"


class IsicCase(Case):
    """A case whose files are read as stored: ISIC's masks ignore the images' EXIF orientation."""

    @override
    def open(self) -> Source:
        return _open_as_stored(self.images[0], as_mask=False)

    @override
    def load_ground_truth(self, image: Scan, classes: Classes) -> np.ndarray:
        mask = _open_as_stored(self.masks[0], as_mask=True).scan
        check_same_grid(image, mask)
        return convert_to_indices(mask, classes)


class Isic(Dataset):
    """The ISIC 2018 skin lesion data set. Each image is its own patient."""

    # 520 of the 2,594 images are for testing, and a tenth of the remainder for validation.
    test_fraction = 520 / 2594
    validation_fraction = (1 - test_fraction) / 10
    download_instructions = (
        "Download the Task 1 training data and ground truth from "
        f"https://challenge.isic-archive.com/data/#2018 and unpack {IMAGE_DIRECTORY} and "
        f"{MASK_DIRECTORY} there, or set dataset.root to the directory that contains both."
    )

    @override
    def find(self) -> DiscoveryResult:
        images, masks = (
            names.find_subdirectory(self.root, name) for name in (IMAGE_DIRECTORY, MASK_DIRECTORY)
        )
        if not (images and masks):
            return DiscoveryResult([], [])
        # Some archive tools nest each directory inside another of the same name.
        cases, problems = pair_directories(
            names.find_subdirectory(images, IMAGE_DIRECTORY) or images,
            names.find_subdirectory(masks, MASK_DIRECTORY) or masks,
        )
        return DiscoveryResult([IsicCase(**vars(case)) for case in cases], problems)


def _open_as_stored(path: Path, as_mask: bool) -> Source:
    if names.get_extension(path) not in names.RASTER_EXTENSIONS:
        return open_file(path, as_mask)
    with translate_read_errors(path):
        return open_raster(path, as_mask, apply_exif=False)
